"""`loss-broadcast` on the tape: every spelling, in a loss or a metric, and its look-alikes."""

import pytest

from buglab.commands.check import check_target
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.commands.record import record_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

pytestmark = pytest.mark.slow

SCRIPT = """\
import torch
from torch import nn
torch.manual_seed(0)
x = torch.linspace(-1, 1, 32)
y, groups = x.sin(), torch.randint(3, (32,))
test_x, test_y = torch.randn(12, 1), torch.randn(12)
model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr={rate})
for step in range(6):
    optimizer.zero_grad()
    column = model(x[:, None])
    flat = column[:, 0]
    loss = {loss}
    loss.backward()
    optimizer.step()
with torch.{guard}():
    column, y = model(test_x), test_y
    flat = column[:, 0]
    print(float({metric}))
"""
LOSS, METRIC = 13, 19
ERROR = "(flat - y).abs().mean()"
MISTAKES = [
    {"loss": "torch.sub(column, y).pow(2).mean()"},
    {"loss": "(flat - y.unsqueeze(1)).abs().sum(1).mean()"},
    {"loss": "-(y * column.sigmoid().log() + (1 - y) * (1 - column.sigmoid()).log()).mean()"},
    {"loss": "-torch.distributions.Normal(column, 1.0).log_prob(y).mean()"},
    {"loss": "(column + flat).sub(y)[groups > 0].norm()"},
    {"metric": "(column - y).abs().mean()"},
    {"metric": "((column > 0) == (y > 0)).sum().item() / 12", "guard": "inference_mode"},
]
LOOK_ALIKES = {
    "nearest target": {
        "loss": "(column - y).abs().min(1).values.mean()",
        "metric": "(column - y).abs().amin(1).mean()",
    },
    "a mean over all pairs": dict.fromkeys(("loss", "metric"), "(flat[:, None] - y).abs().mean()"),
    "energy distance": dict.fromkeys(
        ("loss", "metric"), "2 * (flat[:, None] - y).abs().mean() - (column - flat).abs().mean()"
    ),
    "contrastive, and ranks": {
        "loss": "((flat[:, None] - y) ** 2 * (groups[:, None] == groups)).mean()",
        "metric": "(column - y).sign().sum(1).max()",
    },
    "softmax over pairs, and a grid": {
        "loss": "nn.functional.cross_entropy(-((column - y) ** 2), torch.arange(32))",
        "metric": "(column - torch.linspace(0, 1, 12)).abs().mean()",
    },
    "agreement by chance": {
        "metric": "(lambda p, t: (p == t).sum() / (p[:, None] == t).sum())(flat > 0, y > 0)"
    },
}


def script(loss=ERROR, metric=ERROR, guard="no_grad", rate=0.01):
    return SCRIPT.format(loss=loss, metric=metric, guard=guard, rate=rate)


def places(result):
    return [(each.rule, each.location.line) for each in result.findings]


@pytest.fixture
def check(runner, write_script):
    return lambda text: check_target(script_target(write_script(text)), RunOptions(), runner=runner)


@pytest.mark.parametrize("parts", MISTAKES, ids=lambda parts: next(iter(parts.values())))
def test_a_broadcast_is_found_on_its_line(check, parts):
    line = LOSS if "loss" in parts else METRIC
    assert places(check(script(**parts))) == [("loss-broadcast", line)]


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_table_of_pairs_that_is_meant_is_no_finding(check, name):
    assert places(check(script(**LOOK_ALIKES[name]))) == []


class Counting:
    def __init__(self, runner):
        self.runner, self.gpus, self.inspected = runner, runner.gpus, []

    def submit(self, job):
        if job.watch.inspection:
            self.inspected.append(job.target.file.name)
        return self.runner.submit(job)


@pytest.mark.parametrize(
    ("old", "new", "inspected", "found"),
    [
        (MISTAKES[0], MISTAKES[0], [], []),
        ({}, {"rate": 0.02}, ["new.py"], []),
        ({}, MISTAKES[0], ["new.py", "old.py"], [("loss-broadcast", LOSS)]),
        (MISTAKES[0], MISTAKES[0] | {"rate": 0.02}, ["new.py", "old.py"], []),
    ],
)
def test_diff_inspects_only_what_it_must(runner, write_script, old, new, inspected, found):
    paths = write_script(script(**old), "old.py"), write_script(script(**new), "new.py")
    counting = Counting(runner)
    result = diff_sides(*resolve_sides(*paths, RunOptions()), runner=counting)
    assert (counting.inspected, places(result)) == (inspected, found)


def test_diff_says_that_a_baseline_may_have_had_the_finding(runner, write_script, tmp_path):
    old = script_target(write_script(script(), "old.py"))
    record_target(old, tmp_path / "old.trace", RunOptions(), runner=runner)
    paths = tmp_path / "old.trace", write_script(script(**MISTAKES[0]), "new.py")
    result = diff_sides(*resolve_sides(*paths, RunOptions()), runner=runner)
    assert places(result) == [("loss-broadcast", LOSS)]
    assert any("may also have loss-broadcast" in note for note in result.notes)
