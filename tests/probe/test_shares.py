"""Each batch and each rank moves a printed mean by its share: mistakes, and their look-alikes."""

import pytest
from findings import find

from buglab.analysis.run import Run
from buglab.trace.experiments import Attempt, Experiment, Obstacle

# The training passes are long enough to be shortened, and end in a short batch.
LOOP = """
import math, torch, torch.nn.functional as F
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.manual_seed(0)
x = torch.randn(150, 6)
y = x[:, :3].argmax(1)
data, rest = TensorDataset(x[:96], y[:96]), TensorDataset(x[96:], y[96:])
train, held = DataLoader(data, 10, shuffle=True), DataLoader(rest, 10)
model, criterion, total = nn.Linear(6, 3), F.cross_entropy, 0
{setup}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def fit():
    global total
    {reset}
    for i, (xb, yb) in enumerate(train):
        loss = criterion(model(xb), yb)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {add}  # trained
    return {mean}
for epoch in range(3):
    getattr(getattr(train, "sampler", None), "set_epoch", int)(epoch)
    mean, scored, right = fit(), 0, 0
    with torch.no_grad():
        for xb, yb in held:
            scored += criterion(out := model(xb), yb).item()
            right += (out.argmax(1) == yb).sum().item()
    {report}  # reported
"""
RANKS = """
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
train, held = (DataLoader(each, 9, sampler=DistributedSampler(each)) for each in (data, rest))
def summed(number):
    dist.all_reduce(number := torch.tensor(float(number)))
    return number.item()
def show(*parts):
    dist.get_rank() or print(*(f"{each:.4f}" if type(each) is float else each for each in parts))
"""
BY_ROWS = "total += loss.item() * len(xb)"


def loop(shown="mean", **parts):
    usual = {"setup": "", "reset": "total = 0", "add": "total += loss.item()"}
    usual |= {"mean": "total / len(train)", "report": f'print(f"{{epoch}} {{{shown}:.4f}}")'}
    return LOOP.format(**usual | parts)


def on_ranks(shown, **parts):
    return loop(setup=RANKS, report=f"show({shown})", **parts)


# The words that the finding must have, the mark on its line, and the script.
MISTAKES = {
    "means over rows": ("by 96, a number of rows", "trained", loop(mean="total / len(data)")),
    "never reset": ("still holds", "trained", loop(reset="")),
    "the last index": ("one less", "trained", loop(mean="total / i")),
    "the last batch": ("alone is divided by 10", "trained", loop(add="total = loss.item()")),
    "never reset, at a long interval": (
        "still holds",
        "trained",
        loop(
            setup="train = list(zip(x[:70].split(1), y.split(1)))",
            add="total += loss.item()  # trained\n"
            "        if i % 70 == 69: print(f'{total / 70:.4f}')",
            mean=0,
        ),
    ),
    "another loader": ("by 10, which is not", "reported", loop("scored / len(train)")),
    "another set": ("by 96, which is not", "reported", loop("100 * right / len(data)")),
    "a sampler, and a loss by hand": (
        "by 96, which is not",
        "trained",
        loop(
            setup="train = DataLoader(data, 10, sampler=range(70))\n"
            "criterion = lambda out, yb: -out.log_softmax(1)[range(len(yb)), yb].mean()",
            add=BY_ROWS,
            mean="total / len(data)",
        ),
    ),
}
CORRECT = {
    "rows over the dataset": loop(add=BY_ROWS, mean="total / 96"),
    "rows that drop_last leaves out": loop(
        setup="train = DataLoader(data, 10, drop_last=True)", add=BY_ROWS, mean="total / len(data)"
    ),
    "sums over the dataset": loop(
        "mean:.4f} {scored / len(rest)",
        setup="criterion = nn.CrossEntropyLoss(reduction='sum')",
        mean="total / len(data)",
    ),
    "bits, a percentage and a perplexity": loop(
        "mean / math.log(2):.4f} {100 * right / 54:.2f} {math.exp(scored / 6)"
    ),
    "the mean since the start": loop(reset="", mean="total / (epoch + 1) / (i + 1)"),
    "a cumulative loss": loop(reset="", add="total += loss.item(); print(f'{total:.4f}')", mean=0),
    "a moving average": loop(add="total = 0.9 * total + 0.1 * loss.item()", mean="total"),
    "a weight that is one over the batch size": loop(
        "scored / 6",
        setup="criterion = lambda out, yb: 0.1 * F.cross_entropy(out, yb)",
    ),
    "an interval that is shortened": loop(
        setup="train = DataLoader(data, 2)",
        add="total += loss.item()\n        if i % 6 == 5: print(f'{total / 6:.4f}'); total = 0",
        mean=0,
    ),
    "a shortened interval that is as long as a loader": loop(
        setup="train = list(zip(x[:96].split(2), y.split(2))); next(iter(held))",
        add="total += loss.item()\n        if i % 6 == 5: print(f'{total / 6:.4f}'); total = 0",
        mean=0,
    ),
}
ON_RANKS = {
    "a sum of means": (["metric-misscaled"], on_ranks("summed(mean)")),
    "one rank's rows over the dataset": (
        ["metric-misscaled"],
        on_ranks("mean", add=BY_ROWS, mean="total / len(data)"),
    ),
    "all ranks' hits over one's rows": (["metric-misscaled"], on_ranks("summed(right) / 27")),
    "beside one that is reduced": (
        ["metric-from-one-rank"],
        on_ranks("summed(scored) / 6, right / 27"),
    ),
    "reduced, and a part beside its whole": (
        [],
        on_ranks("mean, summed(mean) / 2, summed(right) / len(rest), right / 27"),
    ),
    "a line that names its rank": ([], on_ranks("'rank 0', right / 27")),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_divisor_is_measured(inspected_trace_of, name):
    words, mark, source = MISTAKES[name]
    [found] = find(Run(inspected_trace_of(source)))
    assert found.rule == "printed-loss-miscounted" and words in found.seen
    assert found.site.text.endswith(mark)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_right_mean_is_quiet(inspected_trace_of, name):
    trace = inspected_trace_of(CORRECT[name])
    assert Attempt(Experiment.SHARES) in trace.attempts and find(Run(trace)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_RANKS)
def test_each_rank_moves_a_mean_by_its_share(inspected_trace_of, name):
    rules, source = ON_RANKS[name]
    trace = inspected_trace_of(source, nproc=2)
    assert Attempt(Experiment.SHARES) in trace.attempts
    assert [each.rule for each in find(Run(trace))] == rules


def test_a_first_report_that_comes_too_late_is_said(inspected_trace_of):
    trace = inspected_trace_of(loop(setup="train = list(zip(x.split(2), y.split(2)))"))
    assert Attempt(Experiment.SHARES, Obstacle.REPORT_TOO_LATE) in trace.attempts
