"""Rules that need the script's variables or a second run, through `check` itself."""

import pytest
from small_loop import BACKWARD, FORWARD, SCHEDULE, STEP, ZERO, edited, line_of

from buglab.commands.check import check_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

COSINE = "torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)"
EACH_UPDATE = (SCHEDULE, "    " + SCHEDULE)
WRITE = "    optimizer.param_groups[0]['lr'] = rate\n"
LOADER = ("torch.randperm(80).split(16)", "torch.utils.data.DataLoader(range(80), 8, True)")


def rate(start, given, each_epoch):
    return [
        ("optimizer = ", f"{start}\noptimizer = "),
        ("lr=0.05", f"lr={given}"),
        (f"scheduler = {COSINE}\n", ""),
        (SCHEDULE, each_epoch),
    ]


def term(expression, *before):
    lines = "".join(f"        {line}\n" for line in (*before, f"loss = loss + {expression}"))
    return [(FORWARD, FORWARD + lines)]


def accumulating(logged):
    return [
        (ZERO, ""),
        ("for rows in torch.randperm(80).split(16)", "for i, rows in enumerate(batches())"),
        ("for epoch in", "batches = lambda: torch.randperm(80).split(20)\nfor epoch in"),
        (BACKWARD, "        loss = loss / 2\n" + BACKWARD),
        ("        nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n", "        if i % 2:\n"),
        (STEP, f"    {STEP}    {ZERO}"),
        ("total += loss.item()", f"total += {logged}"),
        ("total / 5", "total / 4"),
    ]


# By rule and case: the text of the line to blame, and the edits.
MISTAKES = {
    "logged-rate-not-used never printed": ("/= 2", rate("rate = 0.05", "rate", "    rate /= 2\n")),
    "logged-rate-not-used computed": (
        "rate = config",
        rate("config = {'a': 0.05}", "config['a']", "    rate = config['a'] / (epoch + 1)\n"),
    ),
    "loss-term-detached data": ("loss + model", term("model[0].weight.data.norm()")),
    "loss-term-detached numpy": (
        "hidden = ",
        term("float(abs(hidden).mean())", "hidden = model[0](x[rows]).detach().numpy()"),
    ),
    "loss-term-detached rewrapped": (
        "requires_grad=True",
        term("0.1 * torch.tensor(model[0].bias.norm().item(), requires_grad=True)"),
    ),
    "schedule-overrun decay": (
        SCHEDULE,
        [LOADER, EACH_UPDATE, (COSINE, "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)")],
    ),
    "loss-not-finite value": (
        "floor = ",
        term("floor.mean()", "floor = (model[0].bias * 0 + 2 - epoch).log()"),
    ),
    "loss-not-finite gradient": (
        "root = ",
        term("root.mean()", "root = (model[0].bias * 0 + (epoch < 2)).sqrt()"),
    ),
    "loss-not-finite data": ("x = x / ", [("model = ", "x = x / (x - x).std()\nmodel = ")]),
    "schedule-overrun one epoch": (
        "decay(10)",
        [
            LOADER,
            EACH_UPDATE,
            (COSINE, "decay(10)"),
            ("model = ", f"def decay(n):\n    return {COSINE.replace('=4', '=n')}\nmodel = "),
        ],
    ),
    "schedule-overrun milestones": (
        SCHEDULE,
        [LOADER, EACH_UPDATE, (COSINE, "torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])")],
    ),
    "printed-loss-miscounted share": ("print(", accumulating("loss.item()")),
}
CORRECT = {
    "a rate that is written": rate("rate = 0.05", "rate", "    rate /= 2\n" + WRITE),
    "noise that starts at the rate": rate(
        "rate = 0.05\nnoise = 0.05", "rate", "    noise /= 2\n    print(f'{noise:.4f}')\n"
    ),
    "a term of the data beside a logged loss": term("x[rows].abs().mean()", "seen = loss.item()"),
    "a frozen teacher's entropy": [
        ("optimizer = ", "teacher = nn.Linear(4, 2)\noptimizer = "),
        *term("(p * p.log()).sum()", "with torch.no_grad(): p = teacher(x[rows]).softmax(1)"),
    ],
    "a term that does not repeat": term("time.time() % 1"),
    "a gradient without its value": term("(size - size.detach())", "size = model[0].bias.norm()"),
    "milestones in updates": [
        LOADER,
        EACH_UPDATE,
        (COSINE, "torch.optim.lr_scheduler.MultiStepLR(optimizer, [20, 30])"),
    ],
    "a share that is multiplied back": accumulating("2 * loss.item()"),
}


@pytest.fixture
def findings_in(runner, write_script):
    def check(source):
        result = check_target(script_target(write_script(source)), RunOptions(), runner=runner)
        assert not result.notes
        return [(each.rule, each.location.line) for each in result.findings]

    return check


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gives_one_finding_on_its_line(findings_in, name):
    blamed, edits = MISTAKES[name]
    source = edited(*edits)
    assert findings_in(source) == [(name.split()[0], line_of(source, blamed))]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_look_alike_is_no_finding(findings_in, name):
    assert findings_in(edited(*CORRECT[name])) == []


@pytest.mark.parametrize("kept", ["locals()", "{}"])
def test_reading_variables_neither_keeps_them_alive_nor_changes_locals(trace_of, kept):
    source = f"""
import torch, weakref
def main(rate):
    settings = {kept}
    known = list(settings)
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], rate)
    for _ in range(3):
        batch = torch.ones(2)
        (weight - batch).sum().backward()
        optimizer.step()
        reference = weakref.ref(batch)
        del batch
        rate *= 1
        assert reference() is None and list(settings) == known
main(0.1)
"""
    trace = trace_of(source, experiments=True)
    assert (trace.outcome.traceback, trace.probe_faults, trace.steps) == ("", [], 3)
