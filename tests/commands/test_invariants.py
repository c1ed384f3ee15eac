"""Mistakes that touch only a part of a run, each beside the correct code that resembles it."""

import pytest
from edits import replaced

import buglab

pytestmark = pytest.mark.slow

SCRIPT = """
import copy, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
inputs = torch.randn(104, 4)
classes = (inputs[:, 0] > 0).long()
train = DataLoader(TensorDataset(inputs[:80], classes[:80]), 8, shuffle=True)
valid = DataLoader(TensorDataset(inputs[80:], classes[80:]), 8)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), 0.1)
seen = 0
# before training
for epoch in range(4):
    model.train()
    # before the epoch
    for index, (x, y) in enumerate(train):
        seen += 1
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if True:
            opt.step()
            opt.zero_grad()
    model.eval()
    with torch.no_grad():
        score = 0.0
        for x, y in valid:
            score += (model(x).argmax(1) == y).sum().item()
    # after the epoch
# after training
"""
STEP = "opt.step()"
CLEAR_EACH_EPOCH = {"# before the epoch": "opt.zero_grad()"}
KEEP_BEST = {
    "# after the epoch": "if score > best:\n"
    "        best, kept = score, copy.deepcopy(model.state_dict())",
    "# after training": "model.load_state_dict(kept)\ntorch.save(model.state_dict(), 'best.pt')",
}
HEAD_ONLY = {"SGD(model.parameters()": "SGD(model[2].parameters()"}


def start_best_at(score):
    return {"# before training": f"best, kept = {score}, copy.deepcopy(model.state_dict())"}


def warm_up(steps):
    rise = f"torch.optim.lr_scheduler.LambdaLR(opt, lambda step: min(1, (step + 1) / {steps}))"
    return {"# before training": f"schedule = {rise}", "# after the epoch": "schedule.step()"}


def on_plateau(mode):
    scheduler = f"torch.optim.lr_scheduler.ReduceLROnPlateau(opt, {mode!r}, 0.8, patience=1)"
    return {
        "range(4)": "range(6)",
        "# before training": f"schedule = {scheduler}",
        "# after the epoch": "schedule.step(score / 24)",
    }


def save_layers_in(container):
    return {
        "# before training": f"outer = nn.Module(); outer.layers = {container}(model)",
        "# after training": "torch.save(outer.state_dict(), 'last.pt')",
    }


def before_step(*lines):
    return {"if True:": "\n        ".join([*lines, "if True:"])}


# The rule, the edits that break it, and edits that resemble those and are correct.
PAIRS = {
    "a window that spans two epochs is wiped": (
        "gradient-wiped",
        CLEAR_EACH_EPOCH | {"if True:": "if seen % 3 == 0:"},
        CLEAR_EACH_EPOCH | {"if True:": "if index % 3 == 2:"},
    ),
    "a fifth of the updates get no gradient": (
        "gradient-wiped",
        before_step("if seen % 5 == 0: opt.zero_grad()"),
        {"model(x), y)": "model(x), y) * (50 if seen % 5 == 0 else 1)"}
        | before_step("if loss > 3: opt.zero_grad()"),
    ),
    "the model freezes after one epoch": (
        "update-without-gradient",
        {
            "entropy(model(x)": "entropy(model(x.requires_grad_())",
            "# after the epoch": "model.requires_grad_(False)",
        },
        {"# after the epoch": "model[0].requires_grad_(False)"},
    ),
    "an edit of the gradients beside a late clip": (
        "clip-after-step",
        before_step("model[0].weight.grad.div_(2)")
        | {STEP: f"{STEP}; nn.utils.clip_grad_norm_(model.parameters(), 0.1)"},
        before_step(
            "nn.utils.clip_grad_norm_(model.parameters(), 0.1)", "model[0].weight.grad.div_(2)"
        ),
    ),
    "an edit of the gradients beside a step without the scaler": (
        "step-bypasses-scaler",
        {
            "# before training": "scaler = torch.amp.GradScaler('cpu', init_scale=256.0)",
            "loss.backward()": "scaler.scale(loss).backward()",
            "(), 0.1)": "(), 1e-4)",
        }
        | before_step("for p in model.parameters(): p.grad.div_(2)"),
        {
            "# before training": "scaler = torch.amp.GradScaler('cpu', init_scale=256.0)",
            "loss.backward()": "scaler.scale(loss).backward()",
        }
        | before_step("for p in model.parameters(): p.grad.div_(256)"),
    ),
    "a best score that nothing can beat": (
        "best-score-never-updated",
        KEEP_BEST | start_best_at("torch.inf"),
        KEEP_BEST | start_best_at("-torch.inf"),
    ),
    "updates stop, unless the gradients are only looked at": (
        "updates-stop",
        {"if True:": "if epoch < 3:"},
        {"if True:": "if epoch == 3: print(model[0].weight.grad.norm().item())\n        else:"},
    ),
    "a part is left out of the optimizer, unless it is pretrained": (
        "parameter-not-optimized",
        HEAD_ONLY,
        HEAD_ONLY | {"opt = ": "model.load_state_dict(copy.deepcopy(model.state_dict()))\nopt = "},
    ),
    "dropout is on in evaluation, unless it was switched on": (
        "evaluation-in-train-mode",
        {"model.eval()": "pass"},
        {"model.eval()": "model.eval(); model[1].train()"},
    ),
    "a copy of the training step runs on the validation data": (
        "evaluation-updates-weights",
        {
            "# after the epoch": "for x, y in valid:\n"
            "        F.cross_entropy(model(x), y).backward(); opt.step(); opt.zero_grad()"
        },
        {},
    ),
    "a warm-up in updates is stepped once an epoch": (
        "schedule-underrun",
        warm_up(20),
        warm_up(6),
    ),
    "a clip is given an exhausted generator, unless its head is only idle": (
        "clip-without-parameters",
        {"# before the epoch": "clipped = model.parameters()"}
        | before_step("nn.utils.clip_grad_norm_(clipped, 0.1)"),
        {"model(x), y)": "model[0](x) if seen % 4 else model(x), y)"}
        | before_step(
            "clipped = [p for p in model[2].parameters() if p.grad is not None]",
            "nn.utils.clip_grad_norm_(clipped, 0.1)",
        ),
    ),
    "dropout is on in evaluation, unless a loop samples it": (
        "evaluation-in-train-mode",
        {"model.eval()": "pass", "(model(x).argmax": "((model(x) + model(x)).argmax"},
        {"model.eval()": "pass", "(model(x).argmax": "(sum(map(model, (x, x))).argmax"},
    ),
    "a rate is written to a copy of the optimizer's settings": (
        "optimizer-write-lost",
        {"# after the epoch": "opt.state_dict()['param_groups'][0]['lr'] *= 0.5"},
        {"# after the epoch": "opt.param_groups[0]['lr'] *= 0.5"},
    ),
    "a plateau scheduler waits for the accuracy to fall": (
        "plateau-wrong-direction",
        on_plateau("min"),
        on_plateau("max"),
    ),
    "a checkpoint is taken of layers in a plain list": (
        "checkpoint-empty",
        save_layers_in("list"),
        save_layers_in("nn.ModuleList"),
    ),
    "folds share one model": (
        "validation-in-training",
        {
            "# before the epoch": "opt = torch.optim.SGD(model.parameters(), 0.1)\n"
            "    rows = list(zip(inputs.roll(24 * epoch, 0), classes.roll(24 * epoch, 0)))\n"
            "    train, valid = DataLoader(rows[:80], 8), DataLoader(rows[80:], 8)"
        },
        {
            "# before the epoch": "opt = torch.optim.SGD(model.parameters(), 0.1)\n"
            "    model[0].reset_parameters(), model[2].reset_parameters()\n"
            "    rows = list(zip(inputs.roll(24 * epoch, 0), classes.roll(24 * epoch, 0)))\n"
            "    train, valid = DataLoader(rows[:80], 8), DataLoader(rows[80:], 8)"
        },
    ),
}


@pytest.fixture
def check(write_script):
    return lambda edits: buglab.check(write_script(replaced(SCRIPT, edits.items(), count=1)))


@pytest.mark.parametrize("name", PAIRS)
def test_the_mistake_is_found_and_its_look_alike_is_not(check, name):
    rule, faulty, correct = PAIRS[name]
    assert rule in [finding.rule for finding in check(faulty).findings[:1]]
    assert check(correct).findings == ()


def test_an_epochs_leftover_that_is_dropped_is_noted(check):
    result = check(CLEAR_EACH_EPOCH | {"if True:": "if index % 3 == 2:"})
    assert "  noted: train.py:16: 3 of 40 gradients from line 20 reached no update" in str(result)


@pytest.mark.parametrize("batches", ["valid", "zip(inputs[80:].split(8), classes[80:].split(8))"])
def test_a_progress_line_does_not_end_an_evaluation(check, batches):
    progress = {".item()": ".item(); model.eval(); print(score)"}
    result = check({"in valid:": f"in {batches}:"} | progress)
    assert result.evaluations == 4
    assert "rows evaluated: 24 in each evaluation" in str(result)


def test_a_row_that_goes_through_the_model_twice_counts_once(check):
    result = check({"(model(x).argmax": "(sum(map(model, (x, -x))).argmax"})
    assert "rows evaluated: 24 in each evaluation" in str(result)


PAIR = "[model(view) for view in (x, -x)]"


@pytest.mark.parametrize(
    ("trained", "batches", "scored"),
    [
        ("model(x)", "zip(inputs[80:].split(8), classes[80:].split(8))", f"sum({PAIR})"),
        (f"sum({PAIR})", "[(inputs[80:], classes[80:])]", f"sum({PAIR})"),
        ("model(x)", "[(inputs[80:], classes[80:])]", "(model(x) + model(-x))"),
        ("model(x)", "[(inputs[80:], classes[80:])]", "torch.cat([*map(model, x.split(12))])"),
    ],
)
def test_with_no_loader_each_row_still_counts_once(check, trained, batches, scored):
    edits = {"in valid:": f"in {batches}:", "(model(x).argmax": f"({scored}.argmax"}
    result = check(edits | {"model(x), y)": f"{trained}, y)"})
    assert "rows evaluated: 24 in each evaluation" in str(result)


def test_a_progress_line_hides_no_leak(check):
    result = check({"[:80], classes[:80]": ", classes", ".item()": ".item(); print(score)"})
    assert [finding.rule for finding in result.findings] == ["validation-in-training"]


def test_training_in_another_thread_is_no_pass(check):
    thread = "import threading\n(t := threading.Thread(target=opt.step)).start()\nt.join()"
    with pytest.raises(buglab.CannotJudge, match="thread other than the main one"):
        check({"# after training": thread})


def test_an_observer_that_failed_is_no_pass(check):
    unsized = "class Loader(DataLoader):\n    __len__ = lambda self: 1 / 0\niter(Loader([1]))"
    with pytest.raises(buglab.CannotJudge, match=r"(?s)probe failed.*ZeroDivisionError"):
        check({"# after training": unsized})


@pytest.mark.parametrize(
    ("mix", "rules"), [("cumsum(1)", []), ("flip(1).cumsum(1).flip(1)", ["future-tokens-seen"])]
)
def test_a_model_that_returns_log_probabilities_is_replayed(check, write_script, mix, rules):
    script = write_script(f"""
        import torch
        class Model(torch.nn.ModuleList):
            def forward(self, ids, mask):
                logits = self[1]((self[0](ids) * mask[..., None]).{mix} / 4)[:, :-1]
                return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * mask[:, 1:]
        model = Model([torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)])
        opt = torch.optim.SGD(model.parameters(), 0.01)
        mask = (torch.arange(12) < torch.tensor([12, 9, 7, 5])[:, None]).long()
        for _ in range(6):
            opt.zero_grad()
            (-model(torch.randint(1, 20, (4, 12)) * mask, mask).mean()).backward()
            opt.step()
    """)
    result = buglab.check(script)
    assert [finding.rule for finding in result.findings] == rules
    ran = next(line for line in str(result).splitlines() if "experiments run" in line)
    assert "later tokens" in ran and "padding" in ran
