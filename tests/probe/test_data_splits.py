"""The rules for validation data and for workers, on real runs, with their correct look-alikes."""

import pytest
from findings import rules_found

SPLIT = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
x = torch.randn(250, 12)
train, val, augment = x[:160], x[160:], lambda batch: batch
def loader(rows, **options):
    return (batch["rows"] for batch in DataLoader([{{"rows": row}} for row in rows], 32, **options))
def score(batches):
    with torch.no_grad():
        print(sum(F.mse_loss(model(batch), batch).item() for batch in batches))
{prepare}
model = nn.Linear(12, 12)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    {each_epoch}
    for batch in train[torch.randperm(len(train))].split(32):
        optimizer.zero_grad()
        F.mse_loss(model(augment(batch)), batch).backward()
        optimizer.step()
    {evaluate}
"""
VALIDATE = "score(val.split(32))"
SEEN, UNLIKE = "validation-in-training", "validation-prepared-differently"
DROPS = "evaluation-drops-rows"
BITS = "x = (x > 0.8).float(); train, val = x[:160], x[160:]"
PIXELS = "x = torch.rand(250, 12); train, val = x[:160], x[160:]"
DRAWN = "train, val = x[{}].split(160)"
RESPLIT = "train, val = x[torch.randperm(250)].split(160)"
WINDOWS = "score(val[start : start + 30] for start in range({}))"
SPLIT_CASES = {
    "held out": ("", "", VALIDATE, None),
    "trained on all": ("train = x", "", VALIDATE, SEEN),
    "trained on all, with a loader": ("train = x", "", "score(loader(val))", SEEN),
    "slices overlap": ("val = x[140:]", "", VALIDATE, SEEN),
    "oversampled first": (DRAWN.format("(torch.randperm(250) - 75).abs()"), "", VALIDATE, SEEN),
    "a codebook": (DRAWN.format("torch.randint(50, (250,))"), "", "score([val[:40]])", None),
    "split anew": ("", RESPLIT, VALIDATE, SEEN),
    "rows coincide": (BITS, "", VALIDATE, None),
    "discrete, trained on all": ("train = x = (x > 0).float(); val = x[160:]", "", VALIDATE, SEEN),
    "training set scored": ("", "", "score(loader(train))", None),
    "everything scored": ("", "", "score([x])", None),
    "a part beside the validation": ("", "", f"score([train[:50]]); {VALIDATE}", None),
    "both from one place": ("", "", "score([train[:50], val])", None),
    "a sample": ("", "", "score([train[torch.randperm(160)[:50]]])", None),
    "the last batch again": ("", "", "score([batch])", None),
    "raw values": ("val = val * 60 + 120", "", VALIDATE, UNLIKE),
    "pixels not centred": (PIXELS + "; train = train * 2 - 1", "", VALIDATE, UNLIKE),
    "shifted beside ordinary": ("", "", f"{VALIDATE}; score([val * 60])", None),
    "augmented": (PIXELS + "; augment = lambda b: b + torch.randn_like(b) / 2", "", VALIDATE, None),
    "a trend": ("x += torch.arange(250.0)[:, None] / 50", "", VALIDATE, None),
    "drop_last": ("", "", "score(loader(val, drop_last=True))", DROPS),
    "nothing to drop": ("", "", "score(loader(val[:64], drop_last=True))", None),
    "a sampled batch": ("", "", "score([next(loader(val, drop_last=True))])", None),
    "slices start at the batch's number": ("", "", WINDOWS.format(3), DROPS),
    "windows slide to the end": ("", "", WINDOWS.format(61), None),
    "whole batches only": ("", "", "score(val.split(32)[: len(val) // 32])", DROPS),
}

WORKERS = """
import random, numpy as np, torch
from torch.utils.data import DataLoader, get_worker_info
shared = random.Random(0)
class Rows:
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __len__(self):
        return 16
    def __getitem__(self, index):
        return torch.tensor([index / 16, {draw}], dtype=torch.float32)
def start(worker):
    {start}
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(Rows(), 4, shuffle=True, num_workers=1, worker_init_fn=start)
for epoch in range(2):
    for batch in loader:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
"""
RESEED = "get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed)"
WORKER_CASES = {
    "held": ("self.rng.random()", "pass", True),
    "held and reseeded": ("self.rng.random()", RESEED, False),
    "of the module": ("shared.random()", "pass", True),
    "global": ("np.random.random()", "pass", False),
    "global, seeded by the worker's number": ("np.random.random()", "np.random.seed(worker)", True),
    "seeded by each row": ("shared.seed(index) or shared.random()", "pass", False),
}


@pytest.mark.parametrize("case", SPLIT_CASES)
def test_validation_rows_are_held_against_training_rows(trace_of, case):
    prepare, each_epoch, evaluate, rule = SPLIT_CASES[case]
    trace = trace_of(
        SPLIT.format(prepare=prepare, each_epoch=each_epoch, evaluate=evaluate), experiments=True
    )
    assert rules_found(trace) == ([rule] if rule else [])


@pytest.mark.parametrize(("draw", "start", "repeats"), WORKER_CASES.values(), ids=WORKER_CASES)
def test_workers_draw_new_numbers(trace_of, draw, start, repeats):
    trace = trace_of(WORKERS.format(draw=draw, start=start), experiments=True)
    assert rules_found(trace) == (["worker-draws-repeat"] if repeats else [])
