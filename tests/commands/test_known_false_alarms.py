"""Correct scripts that resemble a mistake, each beside that mistake.

Most get a note or nothing. Those in docs/limits.md make the same run as a mistake here.
"""

import pytest
from edits import replaced

import buglab

pytestmark = pytest.mark.slow

SCRIPT = """
import copy, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
x = torch.randn(192, 5, 4)
y = x[:, :, 0].mean(1)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        # more layers
    def forward(self, x):
        return self.head(self.body(x).tanh().mean(1))[:, 0]
model = Net()
opt = torch.optim.Adam(model.parameters(), 0.01)
kept = []
for epoch in range(4):
    model.train()
    for index, rows in enumerate(torch.randperm(128).split(16)):
        F.mse_loss(model(x[rows]), y[rows]).backward()
        if True:
            opt.step(); opt.zero_grad()
    model.eval()
    with torch.no_grad():
        loss = F.mse_loss(model(x[128:]), y[128:]).item()
    kept.append((loss, copy.deepcopy(model.state_dict())))
# after training
"""
# The answer ends where the model emits its first padding token.
EMITS_PADDING = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20))
opt = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(8):
    lengths = torch.randint(3, 12, (16, 1))
    ids = torch.randint(2, 20, (16, 14)) * (torch.arange(14) < lengths)
    F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
    opt.step(); opt.zero_grad()
"""
VALIDATION, LOSS = "(x[128:]), y[128:]", "F.mse_loss(model(x[rows]), y[rows])"
ATTENTION = {"# more layers": "self.attend = nn.TransformerEncoderLayer(4, 1, 8)"}
ALL_PAIRS = "(y[rows, None] - (guess := model(x[rows]))).abs().mean()"
LOAD_WORST = "model.load_state_dict(max(kept, key=lambda pair: pair[0])[1])\n"


def scoring(inputs, targets):
    return {VALIDATION: f"({inputs}), {targets}"}


def cosine_over(updates):
    """Accumulate two of a loader's eight batches, under a schedule of this length."""
    schedule = f"torch.optim.lr_scheduler.CosineAnnealingLR(opt, {updates})"
    return {
        "kept = []": f"kept, cosine = [], {schedule}",
        "torch.randperm(128).split(16)": "DataLoader(range(128), 16, shuffle=True)",
        "if True:": "if index % 2:",
        "opt.step();": "opt.step(); cosine.step();",
    }


def keeping(start, *after):
    """Keep the weights while the loss is under `bar`. The last epoch makes them worse."""
    return {
        "kept = []": f"bar, kept = {start}, copy.deepcopy(model.state_dict())",
        "model.train()": "model.train(); opt.param_groups[0]['maximize'] = epoch == 3",
        "0.01)": "0.05)",
        "kept.append((loss, copy.deepcopy(model.state_dict())))": "if loss < bar:\n"
        "        kept = copy.deepcopy(model.state_dict())",
        "# after training": "\n".join([*after, "torch.save(model.state_dict(), 'model.pt')"]),
    }


# By rule: the edits for correct code, a part of its note, and the edits for the mistake.
TOLD_APART = {
    "validation-in-training": (
        scoring("x[:48]", "y[:48]"),
        "48 of the 48 rows evaluated after update 32 had been trained on",
        {"randperm(128)": "randperm(192)"},
    ),
    "validation-prepared-differently": (
        scoring("20 * x[128:]", "20 * y[128:]"),
        "the evaluation is out of distribution",
        {"class Net": "x = 20 * x\nclass Net", "model(x[rows])": "model(x[rows] / 20)"},
    ),
    "padding-in-loss": (
        {SCRIPT: EMITS_PADDING},
        "token 0 fills the end of the rows",
        {SCRIPT: EMITS_PADDING, "    F.cross": "    ids.scatter_(1, lengths, 1)\n    F.cross"},
    ),
    "layer-never-called": (
        {"# more layers": "self.next_tasks_head = nn.Linear(8, 3)"},
        "no method of Net uses `self.next_tasks_head`",
        {"# more layers": "self.hidden = nn.Linear(8, 8)"},
    ),
    "rows-mixed": (
        ATTENTION | {"self.body(x).tanh().mean(1)": "self.body(self.attend(x.mean(1))).tanh()"},
        None,
        ATTENTION | {"self.body(x)": "self.body(self.attend(x))"},
    ),
    "loss-broadcast": (
        {LOSS: f"(2 * {ALL_PAIRS} - torch.pdist(guess[:, None]).mean())"},  # an energy distance
        None,
        {LOSS: ALL_PAIRS},
    ),
    "schedule-underrun": (
        cosine_over(32)  # eight epochs are planned, and the time runs out in the fifth
        | {
            "range(4)": "range(8)",
            "opt.zero_grad()": "opt.zero_grad()\n        if (epoch, index) == (4, 1): exit()",
        },
        None,
        cosine_over(32),
    ),
    "best-checkpoint-is-worst": (
        {"# after training": f"{LOAD_WORST}with torch.no_grad(): print(model(x[128:]).std())"},
        "the run ends with the worst of 4",
        {"# after training": f"{LOAD_WORST}torch.save(model.state_dict(), 'model.pt')"},
    ),
    "best-score-never-updated": (
        keeping(0.0),  # saving is switched off, and the trained weights stay
        None,
        keeping(0.0, "model.load_state_dict(kept)", "with torch.no_grad(): model(x[128:])"),
    ),
}
SAME_RUN = {
    "validation-in-training": scoring("x[80:128]", "y[80:128]"),
    "validation-prepared-differently": scoring("x[128:] / 20", "y[128:] / 20"),
    "best-score-never-updated": keeping("torch.inf", "model.load_state_dict(kept)"),
}


@pytest.fixture
def check(write_script):
    return lambda edits: buglab.check(write_script(replaced(SCRIPT, edits.items(), count=1)))


@pytest.mark.parametrize("rule", TOLD_APART)
def test_the_correct_script_passes(check, rule):
    edits, note, _ = TOLD_APART[rule]
    result = check(edits)
    assert result.findings == ()
    assert [note in each for each in result.summary.noted] == ([True] if note else [])


@pytest.mark.parametrize("rule", TOLD_APART)
def test_the_mistake_is_found(check, rule):
    assert [finding.rule for finding in check(TOLD_APART[rule][2]).findings] == [rule]


@pytest.mark.parametrize("rule", SAME_RUN)
def test_a_listed_false_alarm_trips_that_rule_alone(check, rule):
    assert [finding.rule for finding in check(SAME_RUN[rule]).findings] == [rule]
