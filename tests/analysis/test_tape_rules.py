"""The rules that read the tape, through `check` itself: each mistake, and what resembles it."""

import math

import pytest
from small_loop import edited

from buglab.commands.check import check_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

pytestmark = pytest.mark.slow

LOOP = """\
import copy, random, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
labels = torch.arange(192) // 64
rows = torch.randn(3, 8)[labels] + torch.randn(192, 8)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 16)
        self.head = nn.Linear(16, 3)
    def forward(self, x):
        h = self.body(x).tanh()
        return self.head(h)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(TensorDataset(rows, labels), 16, shuffle=True)
for epoch in range(2):
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
LOSS = "loss = F.cross_entropy(model(x), y)"
HIDDEN = "h = self.body(x).tanh()"


def lines(old, *new, indent=8):
    return old, ("\n" + " " * indent).join(new)


def loss(*new):
    return lines(LOSS, *new)


def hidden(*new):
    return lines(HIDDEN, *new)


def output(expression):
    return "return self.head(h)", f"return {expression}"


def built(*new):
    return lines("self.head = nn.Linear(16, 3)", "self.head = nn.Linear(16, 3)", *new)


def before(*new):
    return lines("optimizer = ", *new, "optimizer = ", indent=0)


def after_step(*new):
    return lines("optimizer.step()", "optimizer.step()", *new)


def preferring(reference):
    return [
        before(f"reference = {reference}"),
        loss(
            "with torch.no_grad(): anchor = reference(x)[:, 0]",
            "loss = -F.logsigmoid(model(x)[:, 0] - anchor).mean()",
        ),
    ]


def distilling(teacher, distance):
    return [
        before(f"teacher = {teacher}"),
        loss(
            "with torch.no_grad(): taught = teacher(x).log_softmax(1)",
            "own = model(x).log_softmax(1)",
            f"term = {distance}",
            "loss = F.nll_loss(own, y) + term",
        ),
    ]


def binary(*scoring):
    """One logit for each row, and lines that score it after each epoch."""
    last = "optimizer.step()\n    with torch.no_grad():"
    return [
        ("nn.Linear(16, 3)", "nn.Linear(16, 1)"),
        loss("loss = F.binary_cross_entropy_with_logits(model(x)[:, 0], y.gt(0).float())"),
        lines(
            "optimizer.step()",
            last,
            "out = model(rows + 0.1)",
            *scoring,
            "print((guess.view(-1) == labels.gt(0)).float().mean())",
        ),
    ]


def pooling(axis, items=4):
    return [
        built(f"self.score = nn.Linear({16 // items}, 1)"),
        hidden(
            f"h = self.body(x).tanh().view(len(x), {items}, -1)",
            f"h = (h * self.score(h).softmax({axis})).flatten(1)",
        ),
    ]


def slicing(start, epochs=2):
    return [
        ("range(2)", f"range({epochs})"),
        (
            "x, y in loader",
            f"x, y in ((rows[{start}:][:16], labels[{start}:][:16]) for i in range(9))",
        ),
        ("arange(192) // 64", "randint(3, (192,))"),
    ]


def mixing(second):
    return loss(
        "order = torch.randperm(16)",
        "out = model(0.7 * x + 0.3 * x[order])",
        f"loss = 0.7 * F.cross_entropy(out, y) + 0.3 * F.cross_entropy(out, y[{second}])",
    )


def flipping(coin):
    return [
        before("coin = lambda: random.random() < 0.5", "random.seed(1)"),
        loss(
            "coins = [coin() for _ in x]",
            "maps = [r[:3].flip(0) if " + coin + " else r[:3] for r, c in zip(x, coins)]",
            "x = torch.stack([r.flip(0) if c else r for r, c in zip(x, coins)])",
            "loss = F.mse_loss(model(x), torch.stack(maps))",
        ),
    ]


def averaging(dtype):
    return [
        before(f"average = model.head.weight.detach().to(torch.{dtype}, copy=True)"),
        after_step("average.mul_(0.999).add_(model.head.weight.detach(), alpha=0.001)"),
    ]


def trailing(share, step="average -= {share} * (average - weights)"):
    return [
        ("range(2)", "range(12)"),
        before("average = model.head.weight.detach().bfloat16()"),
        after_step("weights = model.head.weight.detach().bfloat16()", step.format(share=share)),
    ]


def metering(reset, also="", scored="rows + 0.1"):
    return [
        before("hits = seen = 0"),
        lines(
            "optimizer.step()",
            f"optimizer.step()\n    {reset}\n    with torch.no_grad():",
            f"own = (model({scored}).argmax(1) == labels).sum().item()",
            "hits, seen = hits + own, seen + len(labels)",
            f"print(f'{{hits / seen:.4f}}{also}')",
        ),
    ]


def totalling(restart):
    return [
        ("range(2)", "range(30)"),
        before("total = torch.zeros((), dtype=torch.bfloat16)"),
        ("    for x, y in", f"    {restart}\n    for x, y in"),
        after_step("total += loss.detach() + 1"),
    ]


def ctc(scores):
    return loss(
        f"scores = {scores}",
        "loss = F.ctc_loss(scores[:, None], y[None, :2] % 2 + 1, [16], [2]) / 8",
    )


def tied(initialise):
    return [
        built("self.table = nn.Embedding(50, 48)", initialise),
        hidden("h = F.layer_norm(self.table(x[:, :3].argmax(1)), (48,))"),
        output("F.linear(h, self.table.weight) + self.head(self.body(x)).mean()"),
    ]


DIVERGENCE = "F.kl_div(own, taught, log_target=True, reduction='batchmean')"
POSITIONS = built("self.register_buffer('positions', torch.randn(16))")
UNSHUFFLED = (", shuffle=True", "")
SLOW = ("lr=0.1", "lr=1e-6")
# By rule and case: text on the line to blame, and the edits.
MISTAKES = {
    "targets-out-of-reach scaled": (
        "return",
        [output("2 * self.head(h).sigmoid()"), loss("loss = F.l1_loss(model(x), x[:, :3] * 3)")],
    ),
    "targets-out-of-reach by hand": (
        "return",
        [output("self.head(h).relu()"), loss("loss = ((x[:, :3] - model(x)) ** 2).mean()")],
    ),
    "wrong-loss-input relu": (
        "return",
        [output("self.head(h).relu().log_softmax(1)"), loss("loss = F.nll_loss(model(x), y)")],
    ),
    "wrong-loss-input ctc": ("ctc_loss", [ctc("model(x)")]),
    "initial-loss-too-high": (
        "randn(3, 16)",
        [before("model.head.weight.data = torch.randn(3, 16) * 9")],
    ),
    "initial-loss-too-high inputs": (
        "rows = 200",
        [("loader = ", "rows = 200 * rows\nloader = "), (".tanh()", ".relu()"), ("0.1)", "1e-5)")],
    ),
    "results-all-alike softmax": ("softmax", pooling(-1)),
    "results-all-alike strided": ("softmax", [*pooling(-1), ("4, -1)", "4, -1).transpose(1, 2)")]),
    "results-all-alike argmax": ("argmax", binary("guess = out.sigmoid().argmax(1)")),
    "results-all-alike max": ("torch.max", binary("_, guess = torch.max(out, 1)")),
    "results-all-alike probabilities": ("long", binary("guess = out.sigmoid().long()")),
    "results-all-alike threshold": ("> 0", binary("guess = out.sigmoid() > 0")),
    "results-all-alike two sigmoids": ("> 0.5", binary("guess = out.sigmoid().sigmoid() > 0.5")),
    "threshold-on-logits": ("> 0.5", binary("guess = out > 0.5")),
    "batches-repeat sliding": ("loss = ", slicing("i")),
    "loss-term-constant divergence": ("term = ", distilling("model", DIVERGENCE)),
    "loss-term-constant distance": (
        "term = ",
        distilling("copy.copy(model)", "F.mse_loss(own, taught)"),
    ),
    "result-unused buffer": (
        "placed = ",
        [POSITIONS, hidden(HIDDEN, "placed = h + self.positions")],
    ),
    "initial-loss-too-high tied": ("self.table = ", tied("pass")),
    "units-all-alike constant": (
        "constant_",
        [before("for p in model.parameters(): nn.init.constant_(p, 0.1)")],
    ),
    "units-all-alike zeros": ("zeros_", [before("for p in model.parameters(): nn.init.zeros_(p)")]),
    "rate-too-small": ("SGD", [SLOW]),
    "batches-sorted-by-class loader": ("loader = ", [UNSHUFFLED, ("range(2)", "range(1)")]),
    "batches-sorted-by-class slices": (
        "loss = ",
        [("in loader", "in zip(rows.split(16), (2 - labels).split(16))")],
    ),
    "loss-term-constant reference": ("logsigmoid", preferring("model")),
    "loss-term-constant softmax": (
        "softmax",
        [loss(LOSS, "loss += 0.1 * model(x).softmax(1).mean()")],
    ),
    "result-unused features": (
        "left, right",
        [hidden("left, right = x[:, :4], x[:, 4:]", "h = self.body(torch.cat([left, left], 1))")],
    ),
    "result-unused layer": (
        "g = self.norm",
        [built("self.norm = nn.LayerNorm(16)"), hidden(HIDDEN, "g = self.norm(h)")],
    ),
    "result-unused layer under an activation": (
        "h = F.relu",
        [
            built("self.first = nn.Linear(8, 16)"),
            hidden("h = F.relu(self.first(x))", HIDDEN),
        ],
    ),
    "result-unused discarded": ("F.relu(h)", [hidden("h = self.body(x)", "F.relu(h)")]),
    "result-unused term": ("total = ", [loss(LOSS, "total = loss + model.head.weight.norm()")]),
    "layer-never-called": ("self.extra", [built("self.extra = nn.Linear(16, 16)")]),
    "separate-draws mixup": ("0.3 * F", [mixing("torch.randperm(16)")]),
    "separate-draws flips": ("maps = ", flipping("coin()")),
    "running-value-stalls average": ("mul_", averaging("bfloat16")),
    "running-value-stalls difference": ("average -=", trailing(0.004)),
    "running-value-stalls lerp": (
        "lerp",
        trailing(0.004, "average = average.lerp(weights, {share})"),
    ),
    "running-value-stalls cells": (
        "counts[",
        [
            ("range(2)", "range(9)"),
            before("counts = torch.zeros(3, dtype=torch.bfloat16)"),
            after_step("for label in y.tolist(): counts[label] += 1"),
        ],
    ),
    "printed-loss-miscounted never reset": ("print", metering("pass")),
    "units-saturated": ("rows = 200", [("loader = ", "rows = 200 * rows\nloader = ")]),
    "gradient-always-zero": ("round", [hidden("h = (4 * self.body(x)).round() / 4")]),
    "running-value-stalls total": ("total +=", totalling("pass")),
}
LOOK_ALIKES = {
    "noise just outside the range": [
        output("self.head(h).sigmoid()"),
        loss("loss = F.mse_loss(model(x), x[:, :3].sigmoid() + 0.05 * torch.randn(16, 3))"),
    ],
    "a range that is scaled to fit": [
        output("self.head(h).tanh() * 9"),
        loss("loss = F.mse_loss(model(x), x[:, :3])"),
    ],
    "soft-capped logits": [output("30 * (self.head(h) / 30).tanh()")],
    "a penalty on the blank": [ctc("model(x).log_softmax(1) - torch.tensor([0.5, 0, 0])")],
    "a confident model that was loaded": [
        before("model.head.weight.data.copy_(torch.tensor((torch.randn(3, 16) * 9).tolist()))")
    ],
    "a tied head with small weights": tied("nn.init.normal_(self.table.weight, std=0.02)"),
    "a spare view of an output that is used": [
        hidden("spare = (h := self.body(x)).sigmoid()", "h = h.tanh()")
    ],
    "a head of zeros under a warm-up": [
        before("nn.init.zeros_(model.head.weight)"),
        loss(LOSS, "optimizer.param_groups[0]['lr'] = 0.1 * epoch"),
    ],
    "a tiny rate on noise": [SLOW, ("torch.randn(3, 8)[labels] + ", "")],
    "unshuffled rows in no order": [UNSHUFFLED, ("arange(192) // 64", "randint(3, (192,))")],
    "a sampler of one class at a time": [
        ("16, shuffle=True", "batch_sampler=Picks()"),
        before(
            "class Picks:",
            "    def __iter__(self):",
            "        return (torch.arange(16) + 64 * random.randrange(3) for _ in range(12))",
        ),
    ],
    "a frozen reference under a warm-up": [
        *preferring("copy.deepcopy(model).requires_grad_(False)"),
        (
            "optimizer.zero_grad()",
            "optimizer.zero_grad(); optimizer.param_groups[0]['lr'] = epoch / 9",
        ),
    ],
    "free bits, and a normalised term": [
        loss(
            LOSS,
            "size = model(x).square().mean()",
            "loss = loss + size.clamp(min=50) + (size[None] / size[None].detach()).sum() / 9",
        )
    ],
    "a pooler, an optional head and outputs that are not needed": [
        built(
            "self.pool, self.spare = nn.Linear(16, 4), nn.Linear(16, 3)",
            "self.rnn = nn.LSTM(16, 16)",
        ),
        hidden(
            HIDDEN,
            "h, state = self.rnn(h[None])",
            "h, where = h.max(0)",
            "first, extra = x[:, 0], x[:, 1:].mean(1)",
            "if len(x) > 99: h = self.spare(h + extra)",
        ),
        output("self.head(h), self.pool(h)"),
        loss("logits, pooled = model(x)", "loss = F.cross_entropy(logits, y)"),
    ],
    "values for a log, and labels that are ignored": [
        loss(
            "label = y.float() + 1",
            "loss = F.mse_loss(model(x), x[:, :3])",
            "size = model.head.weight.norm()",
            "if epoch: print(size.item(), x.mean(0).numpy())",
            "y.mul_(1)",
        )
    ],
    "a layer that the loop calls later": [
        built("self.late = nn.Linear(3, 3)"),
        loss("loss = F.cross_entropy(model.late(model(x)) if epoch else model(x), y)"),
    ],
    "attention over the items": pooling(1),
    "attention over a bag of one item": pooling(1, items=1),
    "the value of a single output's maximum": binary("guess = out.max(1).values > 0"),
    "probabilities that are cut at a half": binary("guess = out.sigmoid() > 0.5"),
    "logits that are turned into probabilities in place": binary(
        "out.sigmoid_()", "guess = out > 0.5"
    ),
    "an assertion and a guard on probabilities": binary(
        "p = out.sigmoid()",
        "assert (p >= 0).all() and not (p > 1).any()",
        "guess = torch.where(p > 0, p.log(), -9) > -0.7",
    ),
    "a fraction that is small at first": [
        loss(
            "shift = (torch.rand(16) * (epoch + 1)).long()",
            "loss = F.cross_entropy(model(x), y) + shift.sum()",
        )
    ],
    "a sigmoid that starts at a half": binary("guess = out.relu().sigmoid() > 0.5"),
    "a score beside a logit": [
        loss(
            "out = model(x)",
            "loss = F.binary_cross_entropy_with_logits(out[:, 0], y.gt(0).float())",
            "loss = loss + F.mse_loss(out[:, 1], y / 2)",
            "print((out[:, 1] > 0.5).sum())",
        )
    ],
    "one sequence for each update": [
        *slicing("i"),
        ("loader = ", "# loader = "),
        built("self.rnn = nn.GRU(8, 16)"),
        hidden("h = self.rnn(x)[0] + self.body(x)"),
    ],
    "a faint consistency term": [
        *distilling("model", "F.mse_loss(own, taught)"),
        ("teacher(x)", "teacher(x + 0.003 * torch.randn_like(x))"),
    ],
    "a divergence from the policy of a few updates ago": [
        *distilling("model", DIVERGENCE),
        (
            "for x, y in loader",
            "for step, (x, y) in enumerate(b for b in loader for _ in range(4))",
        ),
        (
            "taught = teacher(x).log_softmax(1)",
            "taught = taught if step % 4 else teacher(x).log_softmax(1)",
        ),
        ("lr=0.1", "lr=2e-3"),
    ],
    "a straight-through estimator that is switched off": [
        built("self.side = nn.Linear(8, 16)"),
        hidden(HIDDEN, "z = self.side(x)", "h = h + 0.0 * (z + (z.sign() - z).detach())"),
    ],
    "a compensated average in bfloat16": [
        *trailing(
            0.004,
            "error.add_(weights - average, alpha={share}); old = average.clone(); "
            "average.add_(error); error.add_(old.float().sub_(average).bfloat16())",
        ),
        before("error = torch.zeros_like(average)"),
    ],
    "a mean of the last three evaluations": [
        *metering("pass"),
        ("range(2)", "range(6)"),
        ("hits = seen = 0", "hits = seen = 0; last = []"),
        (
            "hits, seen = hits + own, seen + len(labels)",
            "last = [*last[-2:], own]; hits, seen = sum(last), 192 * len(last)",
        ),
    ],
    "slices that follow each other": slicing("16 * i"),
    "a window that slides over a stream": slicing("9 * epoch + i"),
    "a teacher that starts as a copy": distilling("copy.deepcopy(model)", DIVERGENCE),
    "an on-policy surrogate": distilling(
        "model", "((own - taught).exp()[:, 0] * (x[:, 0] - x[:, 0].mean())).mean()"
    ),
    "pseudo-labels that are not yet confident": distilling(
        "model",
        "(F.nll_loss(own, taught.argmax(1), reduction='none') * (taught.amax(1) > -1e-3)).mean()",
    ),
    "a buffer that another line uses": [
        POSITIONS,
        hidden(HIDDEN, "spare = h * self.positions", "h = h + self.positions"),
    ],
    "large inputs under a norm": [
        ("loader = ", "rows = 200 * rows\nloader = "),
        hidden("h = F.layer_norm(self.body(x), (16,))"),
    ],
    "mixup": [mixing("order")],
    "flips with one coin": flipping("c"),
    "a quick average in bfloat16": trailing(0.25),
    "a compensated total in bfloat16": [
        ("range(2)", "range(40)"),
        before("total, error = torch.zeros(2, dtype=torch.bfloat16)"),
        after_step(
            "term = (loss.detach() + 1).bfloat16() - error",
            "new = total + term",
            "error, total = (new - total) - term, new",
        ),
    ],
    "a meter that is reset": metering("hits = seen = 0"),
    "a mean of all evaluations beside the last": metering("pass", " {own / 192:.4f}"),
    "a running score on new rows": metering("pass", scored="rows + torch.randn(192, 8)"),
    "a steep gate": [hidden("h = (999 * self.body(x)).sigmoid()")],
    "a straight-through estimator": [
        hidden("h = self.body(x)", "h = h + (h.round() - h).detach()")
    ],
    "a rounded value beside a smooth one": [
        hidden("h = self.body(x)", "h = h.abs().sqrt() * h.sign()")
    ],
    "an average in float32": averaging("float32"),
    "a total that restarts in each epoch": totalling("total.zero_()"),
}


@pytest.fixture
def checked(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(*edits):
        source = edited(*edits, source=LOOP)
        result = check_target(script_target(write_script(source)), RunOptions(), runner=runner)
        assert not [note for note in result.notes if "could not observe" in note]
        assert not [each.detail for each in result.summary.experiments if each.detail]
        return result, source.splitlines()

    return check


@pytest.mark.parametrize("case", MISTAKES)
def test_a_mistake_is_found_on_its_line(checked, case):
    blamed, edits = MISTAKES[case]
    result, source = checked(*edits)
    assert [each.rule for each in result.findings] == [case.split()[0]]
    assert blamed in source[result.findings[0].location.line - 1]


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_has_no_finding(checked, case):
    assert checked(*LOOK_ALIKES[case])[0].findings == ()


@pytest.mark.parametrize(
    ("expression", "guess"),
    [
        ("F.cross_entropy(model(x), y)", math.log(3)),
        ("F.mse_loss(model(x)[:, 0], y.float())", 2 / 3),
        ("F.huber_loss(model(x)[:, 0], y.float(), delta=0.5)", 0.25),
        ("F.binary_cross_entropy_with_logits(model(x), F.one_hot(y, 3).float())", 0.6365),
        ("model(x).square().mean()", None),
    ],
)
def test_the_summary_holds_the_loss_against_a_constant_guess(checked, expression, guess):
    result, _ = checked(loss(f"loss = {expression}"))
    path = result.summary.loss
    assert path.constant_guess == pytest.approx(guess, abs=1e-3) and path.last < path.first
    assert f"loss: {path.first:.3g} at first, {path.last:.3g} at last; " in str(result)
