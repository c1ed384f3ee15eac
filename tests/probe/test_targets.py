"""The rules for targets, on real runs: each mistake beside the correct scripts that are like it."""

import pytest
from findings import rules_found

TOKENS = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
embed, rnn, head = nn.Embedding(20, 8, 0), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 20)
both_ways = nn.GRU(8, 4, batch_first=True, bidirectional=True)
class Model(nn.ModuleList):
    def forward(self, ids, mask=None, layer=rnn, late=False):
        hidden = embed(ids)
        return head(layer(F.pad(hidden, (0, 0, 1, -1)) if late else hidden)[0]).transpose(1, 2)
model = Model([embed, rnn, both_ways, head])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(7):
    ids = torch.randint(2, 20, (16, 14))
    lengths = torch.randint(4, 15, (16, 1))
    real = torch.arange(14) < lengths
    padded, chosen = ids * real, torch.rand(16, 14) < 0.2
    ended = padded * (torch.arange(14) < lengths - 1)  # the last real token has the pad's id
    loss = {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item(), head.weight.sum().item())
"""
NEXT = "F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])"
TWO_AHEAD = "F.cross_entropy(model(ids[:, :-1])[..., :-1], ids[:, 2:])"
UNSHIFTED = "F.cross_entropy(model(ids), ids)"
MASKED = "F.cross_entropy(model({}, layer=both_ways), ids.masked_fill(~chosen, -100))"
PADDED = "F.cross_entropy(model({0}[:, :-1]), {0}[:, 1:]{1})"
TOKEN_CASES = {
    "next token": (NEXT, None),
    "two ahead": (TWO_AHEAD, "targets-shifted-twice"),
    "two ahead as well": (f"{NEXT} + {TWO_AHEAD}", None),
    "first prediction skipped": ("F.cross_entropy(model(ids[:, :-1])[..., 1:], ids[:, 2:])", None),
    "unshifted": (UNSHIFTED, "targets-in-inputs"),
    "shifted backwards": ("F.cross_entropy(model(ids[:, 1:]), ids[:, :-1])", "targets-in-inputs"),
    "shifted inside": ("F.cross_entropy(model(ids, late=True), ids)", None),
    "autoencoder": ("F.cross_entropy(model(ids, layer=both_ways), ids)", None),
    "masked": (MASKED.format("ids.masked_fill(chosen, 1)"), None),
    "mask not applied": (MASKED.format("ids"), "targets-in-inputs"),
    "padding counted": (PADDED.format("padded", ""), "padding-in-loss"),
    "left padding counted": (PADDED.format("padded.flip(1)", ""), "padding-in-loss"),
    "padding counted in the first rows": (
        "F.cross_entropy(model(padded)[:8, :, :-1], padded[:8, 1:])",
        "padding-in-loss",
    ),
    "padding ignored in the last rows": (
        "F.cross_entropy(model(padded)[8:, :, :-1], padded[8:, 1:], ignore_index=0)",
        None,
    ),
    "last rows unshifted": ("F.cross_entropy(model(ids)[8:], ids[8:])", "targets-in-inputs"),
    "padding ignored": (PADDED.format("padded", ", ignore_index=0"), None),
    "padding weighs nothing": (PADDED.format("padded", ", torch.arange(20.0).sign()"), None),
    "padding masked later": (
        PADDED.format("padded", ", reduction='none'") + "[real[:, 1:]].mean()",
        None,
    ),
    "sorted sequences": (PADDED.format("(ids // 5).sort().values", ""), None),
    "tags of padding": ("F.cross_entropy(model(padded), padded % 3)", "padding-in-loss"),
    "pad's id in the text": (
        PADDED.format("(padded * ~chosen)", ", ignore_index=0"),
        "real-tokens-ignored",
    ),
    "end masked by id": (
        "F.cross_entropy(model(ended, real)[..., :-1], ended.masked_fill(ended == 0, -100)[:, 1:])",
        "real-tokens-ignored",
    ),
    "end kept": (
        "F.cross_entropy(model(ended, real)[..., :-1], ended.masked_fill(~real, -100)[:, 1:])",
        None,
    ),
    "all masked": ("F.cross_entropy(model(ids), ids * 0 - 100, reduction='sum')", "no-targets"),
}

TABLE = """
import torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x = torch.randn(96, 6)
y = (x[:, 0] + x[:, 1] > 0).long()
{prepare}
model = nn.Linear(x.shape[1], 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(4):
    for rows, others in zip(torch.randperm(96).split(16), torch.randperm(96).split(16)):
        loss = {loss}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
PAIRED = "F.cross_entropy(model(x[rows]), y[rows])"
APART = "targets-shuffled-apart"
TABLE_CASES = {
    "apart": ("", "F.cross_entropy(model(x[rows]), y[others])", APART),
    "numbers apart": ("y = x.sum(1)", "F.mse_loss(model(x[rows])[:, 0], y[others])", APART),
    "random labels": ("y = torch.randint(4, (96,))", PAIRED, None),
    "in-batch negatives": ("", "F.cross_entropy(model(x[rows]), torch.arange(16))", None),
    "labels that each episode renames": (
        "y = x[:, :4].argmax(1); names = lambda: torch.randperm(4)",
        "F.cross_entropy(model(x[rows])[:, (n := names()).argsort()], n[y[rows]])",
        None,
    ),
    "few kinds of row": ("x = (x[:, :3] > 0).float(); y = torch.randint(2, (96,))", PAIRED, None),
    "fresh noise": ("", "F.mse_loss(model(x[rows]), torch.randn(16, 16))", None),
    "label column": ("x[:, 5] = (y - 0.4) / 0.5", PAIRED, "targets-in-inputs"),
    "autoencoder": ("", "F.mse_loss(model(x[rows])[:, :6], x[rows])", None),
}


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "rule"), TOKEN_CASES.values(), ids=TOKEN_CASES)
def test_targets_are_held_against_the_tokens(inspected_trace_of, loss, rule):
    assert rules_found(inspected_trace_of(TOKENS.format(loss=loss))) == ([rule] if rule else [])


@pytest.mark.slow
@pytest.mark.parametrize(("prepare", "loss", "rule"), TABLE_CASES.values(), ids=TABLE_CASES)
def test_targets_are_held_against_the_rows(inspected_trace_of, prepare, loss, rule):
    trace = inspected_trace_of(TABLE.format(prepare=prepare, loss=loss))
    assert rules_found(trace) == ([rule] if rule else [])


@pytest.mark.parametrize("hook", ["", "out.register_hook(lambda _: print('hook'))"])
def test_tracing_a_prediction_leaves_the_run_and_its_hooks_alone(
    inspected_trace_of, run_plainly, tmp_path, hook
):
    loss = f"F.cross_entropy(out := model(ids), ids); {hook}"
    trace = inspected_trace_of(TOKENS.format(loss=loss), device="cpu")
    assert trace.output == run_plainly(tmp_path / "train.py", ())
    assert rules_found(trace) == ["targets-in-inputs"]
