"""Stop-gradients, duplicate patches, and rates and clips that a script writes out itself."""

import textwrap

import pytest

from buglab.lab.results import Results, Row
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.generate import generate
from buglab.trace.events import Update

pytestmark = pytest.mark.slow

HELPERS = """\
def size(weights):
    return sum((w.grad ** 2).sum() for w in weights) ** 0.5
def limit(weights, most):
    factor = min(1.0, most / size(weights))
    for w in weights:
        w.grad *= factor
def score(x, y):
    each = criterion(model(x), y)
    return each, each.item()
weights, kept, total, baseline = list(model.parameters()), [], 0.0, 0.0
"""


def loop(before="loss = criterion(model(x), y)", between="", after=""):
    lines = ["optimizer.zero_grad()", before, "loss.backward()", between, "optimizer.step()", after]
    body = textwrap.indent("\n".join(filter(None, lines)), "    ")
    return f"{HELPERS}for step, (x, y) in enumerate(loader * 2):\n{body}\n"


def largest(run, name):
    return max(getattr(update, name) for update in run.of(Update))


@pytest.mark.parametrize(
    "parts",
    [
        {
            "before": "out = model(x)\ngap = 1 - out.mean().item()\nterms = []\n"
            "terms.append(gap * out.sum())\nloss = torch.stack(terms).sum()"
        },
        {
            "before": "raw = criterion(model(x), y)\nloss = (raw - baseline) ** 2",
            "after": "baseline = 0.9 * baseline + 0.1 * raw.item()",
        },
    ],
)
def test_a_number_that_goes_on_into_the_loss_is_no_logged_loss(subject, parts):
    assert "keeps no sum" in subject(loop(**parts)).refusal("loss-accumulated")


@pytest.mark.parametrize(
    "parts",
    [
        {"after": "loss = loss.item()\ntotal += loss"},
        {"before": "loss, number = score(x, y)", "after": "kept.append(number)"},
    ],
)
def test_a_number_that_only_travels_beside_the_loss_is_still_a_site(subject, parts):
    assert ".item()" in subject(loop(**parts)).changes("loss-accumulated")[0]


@pytest.mark.parametrize(
    "clip",
    [
        "for w in weights:\n    w.grad.data.clamp_(-0.001, 0.001)",
        "limit(weights, 0.01)",
        "grads = [w.grad for w in weights]\nnorm = torch.stack([g.norm() for g in grads]).norm()\n"
        "if norm > 0.01:\n    for g in grads:\n        g.mul_(0.01 / norm)",
    ],
)
def test_a_hand_written_clip_is_a_site(subject, clip):
    script = subject(loop(between=clip))
    assert largest(script.run, "grad_norm") < 0.011
    assert CATALOGUE["clip-missing"].dormant(script.run) is None
    for name in ("clip-missing", "clip-after-step"):
        assert largest(script.checked(name)[1], "grad_norm") > 0.1
    (early,) = script.mutants("clip-before-backward")
    assert not early.not_applicable
    text = early.files["train.py"].decode()
    assert text.index(clip.splitlines()[0]) < text.index("loss.backward()")


def test_a_hand_written_clip_that_never_binds_is_dormant(subject):
    run = subject(loop(between="limit(weights, 1e3)")).run
    assert "never takes effect" in CATALOGUE["clip-missing"].dormant(run)


def test_averaging_and_measuring_gradients_is_no_clip(subject):
    script = subject(loop(between="print(size(weights))\nfor w in weights:\n    w.grad /= 4"))
    assert "no statement clips" in script.refusal("clip-missing")


@pytest.mark.parametrize(
    "write",
    [
        'for group in optimizer.param_groups:\n    group["lr"] = 0.1 / (step + 2)',
        'optimizer.param_groups[0]["lr"] *= 0.5',
        'group = optimizer.param_groups[0]\nold = group["lr"]\ngroup["lr"] = old / 2',
    ],
)
def test_a_rate_that_is_set_by_hand_is_a_site(subject, write):
    script = subject(loop(after=write))

    def rates(run):
        return [update.lrs[0] for update in run.of(Update)]

    raised = [1e6 * rate for rate in rates(script.run)]
    assert rates(script.checked("lr-too-high")[1]) == pytest.approx(raised)
    assert set(rates(script.checked("scheduler-never-stepped")[1])) == {0.1}


def test_a_patch_that_two_entries_make_keeps_both_rows_and_counts_once(subject):
    script = subject(loop(after="model.eval()\nwith torch.no_grad():\n    model(x)\nmodel.train()"))
    mutants = {mutant.name: mutant for mutant in generate(script.reference)}
    pair = mutants["train-mode-missing"], mutants["eval-mode-left-on"]
    assert [mutant.same_as for mutant in pair] == ["", "train-mode-missing"]
    rows = [Row("train.py", mutant.name, same_as=mutant.same_as) for mutant in pair]
    assert Results(results=rows).counted == rows[:1]
    assert Results(results=rows[1:]).counted == rows[1:]


SCHEDULES = """\
class Decay:
    def step(self, epoch, field="lr"):
        lrs = [group["lr"] for group in optimizer.param_groups]
        lrs[0] = 0.0
        {}
class Unused(Decay):
    def step(self, epoch):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (1 + epoch)
"""


@pytest.mark.parametrize(
    "write",
    [
        "for group in optimizer.param_groups: group[field] = 0.1 * 0.5**epoch",
        "optimizer.param_groups[0][field] *= 0.5",
        "for i, each in enumerate(optimizer.param_groups): each['lr'] = 0.1 * 0.5**epoch",
    ],
)
def test_the_rate_is_mutated_where_it_was_set_and_not_in_an_unused_class(subject, write):
    script = subject(SCHEDULES.format(write) + loop(after="Decay().step(step + 1)"))
    assert [m.name for m in script.mutants("scheduler-never-stepped")] == [
        "scheduler-never-stepped"
    ]
    assert {u.lrs for u in script.checked("scheduler-never-stepped")[1].of(Update)} == {(0.1,)}
    assert "1 + epoch" not in "".join(script.changes("lr-too-high"))


@pytest.mark.parametrize(
    ("entry", "unused"),
    [
        ("best-state-reversed", "if loss < best: best, state = loss, model.state_dict()"),
        (
            "statistic-updated-in-eval",
            "self.register_buffer('mean', x)\n        if self.training: self.mean.add_(x)",
        ),
    ],
)
def test_an_unused_class_has_no_sites(subject, entry, unused):
    source = f"class Unused(nn.Module):\n    def forward(self, x, loss, best):\n        {unused}\n"
    assert "no `if" in subject(source + loop()).refusal(entry)
