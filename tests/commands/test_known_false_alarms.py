"""Correct scripts whose run is the same as a mistake's. docs/limits.md lists each of them."""

import pytest
from edits import replaced

import buglab

SCRIPT = """
import copy, torch, torch.nn.functional as F
from torch import nn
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
"""
# The answer ends where the model emits its first padding token.
EMITS_PADDING = """
import torch, torch.nn.functional as F
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20))
opt = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(8):
    ids = torch.randint(1, 20, (16, 14)) * (torch.arange(14) < torch.randint(3, 12, (16, 1)))
    F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
    opt.step(); opt.zero_grad()
"""
# By rule, the edits to SCRIPT.
FALSE_ALARMS = {
    "validation-in-training": {"(x[128:]), y[128:]": "(x[:48]), y[:48]"},
    "validation-prepared-differently": {"(x[128:]), y[128:]": "(20 * x[128:]), 20 * y[128:]"},
    "padding-in-loss": {SCRIPT: EMITS_PADDING},
    "layer-never-called": {"# more layers": "self.next_tasks_head = nn.Linear(8, 3)"},
    "rows-mixed": {
        "# more layers": "self.across_rows = nn.TransformerEncoderLayer(4, 1, 8)",
        "self.body(x)": "self.body(self.across_rows(x))",
    },
    "loss-broadcast": {
        "F.mse_loss(model(x[rows]), y[rows])": "(y[rows, None] - model(x[rows])).abs().mean()"
    },
    "schedule-underrun": {
        "kept = []": "kept, cosine = [], torch.optim.lr_scheduler.CosineAnnealingLR(opt, 32)",
        "if True:": "if index % 2:",
        "opt.step();": "opt.step(); cosine.step();",
    },
    "best-checkpoint-is-worst": {
        "state_dict())))": "state_dict())))\n"
        "model.load_state_dict(max(kept, key=lambda pair: pair[0])[1])\n"
        "with torch.no_grad(): print(model(x[128:]).std().item())"
    },
}


@pytest.mark.parametrize("rule", FALSE_ALARMS)
def test_the_script_trips_that_rule_alone(write_script, rule):
    source = replaced(SCRIPT, FALSE_ALARMS[rule].items(), count=1)
    assert [finding.rule for finding in buglab.check(write_script(source)).findings] == [rule]
