"""Real runs for the rules on copies and checkpoints, beside correct scripts that look alike."""

import pytest
from findings import find

from buglab.analysis.run import Run

pytestmark = pytest.mark.slow

START = """
import copy, torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler as schedules
x = torch.randn(96, 6) + 1
y = x[:, :1] * 2 - x[:, 1:2]
def build(layer=nn.Identity):
    return nn.Sequential(nn.Linear(6, 16), layer(16), nn.Tanh(), nn.Linear(16, 1))
def train(model, optimizer, steps=8, then=lambda: None):
    model.train()
    for _ in range(steps):
        rows = torch.randint(64, (16,))
        optimizer.zero_grad()
        mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        then()
@torch.no_grad()
def evaluate(model):
    model.eval()
    loss = mse_loss(model(x[64:]), y[64:]).item()
    print(f"val {loss:.4f}")
    return loss
def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)
"""
FOLLOWING = """
model = build({layer})
optimizer = adam(model)
ema = {made}
@torch.no_grad()
def follow():
    for mine, theirs in zip(ema.parameters(), model.parameters()):
        {update}
    {more}
for epoch in range(4):
    train(model, optimizer, then=follow)
    {evaluation}
"""
SWAP = "kept = {}; model.load_state_dict(ema.state_dict()); evaluate(model); "
SWAP += "model.load_state_dict(kept)"
KEEPING = """
model, best = build(), None
optimizer = adam(model)
for epoch in range(4):
    train(model, optimizer)
    loss = evaluate(model)
    if best is None or {better}:
        best, kept = loss, copy.deepcopy({what})  # blamed
{end}
"""
FOLDS = """
model = build()
initial = {}  # blamed
for fold in range(2):
    model.load_state_dict(initial)
    train(model, adam(model))
"""
CHOOSING = """
model, saved, first = build(), [], lambda pair: pair[0]
optimizer = adam(model)
@torch.no_grad()
def accuracy():
    return ((model.eval()(x[64:]) > 1) == (y[64:] > 1)).float().mean().item()
for epoch in range(4):
    train(model, optimizer, 2 + 20 * epoch)
    saved.append((accuracy(), copy.deepcopy(model.state_dict())))
model.load_state_dict({choose}(saved, key=first)[1])  # blamed
accuracy()
{end}
"""
PASSING = """
import math
model, bar = build(), {start}
optimizer = adam(model)
for epoch in range(3):
    optimizer.param_groups[0]["maximize"] = epoch == 2  # so that the last epoch is not the best
    train(model, optimizer, 20 if epoch == 2 else 4)
    loss = evaluate(model)
    if loss < {bar}:
        kept = copy.deepcopy(model.state_dict())  # blamed
model.load_state_dict(kept)
"""
RESTARTING = """
def start(offset):
    model = build()
    optimizer = adam(model)
    return model, optimizer, schedules.{schedule}
model, optimizer, schedule = start(0)
train(model, optimizer, 8, schedule.step)
saved = copy.deepcopy([part.state_dict() for part in (model, optimizer, schedule)])
model, optimizer, schedule = start(8)
model.load_state_dict(saved[0])
{first}  # blamed
{second}
train(model, optimizer, 8, schedule.step)
"""
LOADING = """
saved, model = build().state_dict(), build()
{first}
{second}  # blamed
train(model, adam(model))
"""
OPTIMIZER, SCHEDULE = "optimizer.load_state_dict(saved[1])", "schedule.load_state_dict(saved[2])"
INITIALISE = "[nn.init.normal_(p, std=0.2) for p in {}.parameters()]"


def following(**parts):
    usual = {"layer": "", "made": "copy.deepcopy(model)", "update": "mine.lerp_(theirs, 0.1)"}
    return FOLLOWING.format(**usual | {"more": "", "evaluation": "evaluate(ema)"} | parts)


def keeping(better, what="model.state_dict()", end="model.load_state_dict(kept)"):
    return KEEPING.format(better=better, what=what, end=end)


def restarting(first=OPTIMIZER, second="", schedule="CosineAnnealingLR(optimizer, 16)"):
    return RESTARTING.format(first=first, second=second, schedule=schedule)


FAULTY = {
    "copy-buffers-stale": following(
        layer="nn.BatchNorm1d", update="mine.lerp_(theirs, 0.1)  # blamed"
    ),
    "copy-never-updated": following(made="copy.deepcopy(model)  # blamed", update="pass"),
    "copy-never-updated rebound": following(
        update="mine = 0.9 * mine + 0.1 * theirs  # blamed",
        evaluation="evaluate(ema); evaluate(model)",
    ),
    "copy-never-updated state_dict": following(
        update="pass",
        more="for k, v in model.state_dict().items(): "
        "ema.state_dict()[k] = ema.state_dict()[k].lerp(v, 0.7)  # blamed",
        evaluation="evaluate(ema); evaluate(model)",
    ),
    "copy-never-updated data": following(
        update="mine = mine.data * 0.9 + (1 - 0.9) * theirs.data  # blamed",
        evaluation="evaluate(ema); evaluate(model)",
    ),
    "copy-is-the-model": following(made="model", update="mine.lerp_(theirs, 0.1)  # blamed"),
    "copy-is-the-model foreach": following(
        made="model", update="torch._foreach_lerp_([mine], [theirs], 0.1)  # blamed"
    ),
    "copy-is-the-model polyak": following(
        made="copy.copy(model)  # blamed", update="mine.copy_(0.1 * theirs + 0.9 * mine)"
    ),
    "copy-is-the-model loaded": following(
        made="model", update="pass", more="ema.load_state_dict(model.state_dict())  # blamed"
    ),
    "checkpoint-aliased": following(evaluation=SWAP.format("model.state_dict()") + "  # blamed"),
    "checkpoint-aliased before the optimizer": FOLDS.format("model.state_dict()"),
    "best-checkpoint-is-worst": keeping("loss > best"),
    "best-checkpoint-is-worst module": keeping("loss > best", "model", "evaluate(kept)"),
    "best-checkpoint-is-worst unused": keeping("loss > best", end=""),
    "best-checkpoint-is-worst accuracy": CHOOSING.format(
        choose="min", end="with torch.no_grad(): model(x[:9])"
    ),
    "best-score-never-updated": PASSING.format(start="math.inf", bar="bar"),
    "schedule-not-restored": restarting(),
    "schedule-not-restored steps": restarting(schedule="StepLR(optimizer, 3, 0.5)"),
    "optimizer-not-restored": restarting(SCHEDULE),
    "checkpoint-overwritten": LOADING.format(
        first="model.load_state_dict(saved)", second=INITIALISE.format("model")
    ),
    "checkpoint-not-loaded": LOADING.format(
        first="saved = {k.replace('0.', '0.module.'): v for k, v in saved.items()}",
        second="model.load_state_dict(saved, strict=False)",
    ),
}
CORRECT = {
    "buffers copied": following(
        layer="nn.BatchNorm1d", more="[a.copy_(b) for a, b in zip(ema.buffers(), model.buffers())]"
    ),
    "torch's average": following(
        layer="nn.BatchNorm1d",
        made="torch.optim.swa_utils.AveragedModel(model)",
        update="pass",
        more="ema.update_parameters(model)",
    ),
    "an untrained baseline": following(
        layer="nn.BatchNorm1d", update="pass", evaluation="evaluate(ema); evaluate(model)"
    ),
    "an average that is assigned": following(
        update="mine.data = 0.9 * mine.data + 0.1 * theirs.data"
    ),
    "weight decay by hand": following(
        update="theirs.add_(theirs, alpha=-1e-3); theirs[:] *= 0.999", evaluation="evaluate(model)"
    ),
    "a shared layer": following(made="nn.Sequential(model[0], *copy.deepcopy(model)[1:])"),
    "swapped back": following(evaluation=SWAP.format("copy.deepcopy(model.state_dict())")),
    "folds that start from a copy": FOLDS.format("copy.deepcopy(model.state_dict())"),
    "folds that start from a plain dict": FOLDS.format(
        "{key: each.clone() for key, each in model.state_dict().items()}"
    ),
    "a live state_dict in which a pruned layer is put": FOLDS.format("model.state_dict()").replace(
        "    model.load", "    initial['0.weight'] = initial['0.weight'].tril()\n    model.load"
    ),
    "folds that start from another model": FOLDS.format("build().state_dict()"),
    "the lowest loss": keeping("loss < best"),
    "the first of rare saves": keeping("epoch % 10 == 0", end=""),
    "a margin that is never met": keeping("loss < best - 100", end=""),
    "a threshold": PASSING.format(start="100.0", bar="bar"),
    "any finite loss": PASSING.format(start="None", bar="math.inf"),
    "the highest accuracy": CHOOSING.format(choose="max", end=""),
    "the worst beside the best": CHOOSING.format(
        choose="min", end="model.load_state_dict(max(saved, key=first)[1]); accuracy()"
    ),
    "a soup with the first weights": following(
        update="pass",
        evaluation="evaluate(ema); soup = build(); first = ema.state_dict(); soup.load_state_dict("
        "{k: 0.7 * first[k] + 0.3 * v for k, v in model.state_dict().items()}); "
        "evaluate(soup); evaluate(model)",
    ),
    "a pull towards the start": following(
        update="theirs.copy_(0.99 * theirs + 0.01 * mine)",
        evaluation="evaluate(ema); evaluate(model)",
    ),
    "early weights as a baseline": keeping(
        "False", "model", "[evaluate(m) for m in (model, kept)]"
    ),
    "a rewind": keeping("False", end="model.load_state_dict(kept); train(model, adam(model))"),
    "all restored": restarting(second=SCHEDULE),
    "a warm start": restarting("pass", schedule="ExponentialLR(optimizer, 0.9)"),
    "an exponential schedule": restarting(schedule="ExponentialLR(optimizer, 0.9)"),
    "steps that line up": restarting(schedule="StepLR(optimizer, 4, 0.5)"),
    "an offset": restarting(schedule="LambdaLR(optimizer, lambda s: 1 - (s + offset) / 16)"),
    "a new head": LOADING.format(
        first="model.load_state_dict(saved)", second=INITIALISE.format("model[3]")
    ),
    "shrink and perturb": LOADING.format(
        first="model.load_state_dict(saved)",
        second="[p.data.mul_(0.4).add_(torch.randn_like(p) / 10) for p in model.parameters()]",
    ),
    "the body alone": LOADING.format(
        first="saved = {k.replace('3.', 'old_head.'): v for k, v in saved.items()}",
        second="model.load_state_dict(saved, strict=False)",
    ),
}


def findings_of(inspected_trace_of, body):
    trace = inspected_trace_of(START + body)
    assert (trace.outcome.traceback, trace.probe_faults) == ("", [])
    return find(Run(trace))


@pytest.mark.parametrize("name", FAULTY)
def test_the_mistake_is_found_on_its_line(inspected_trace_of, name):
    findings = findings_of(inspected_trace_of, FAULTY[name])
    assert [finding.rule for finding in findings] == name.split()[:1]
    assert findings[0].site.text.endswith("# blamed")


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_look_alike_is_quiet(inspected_trace_of, name):
    assert findings_of(inspected_trace_of, CORRECT[name]) == []
