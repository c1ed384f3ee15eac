"""A small correct training script, and a way to derive variants of it."""

LOOP = """\
import copy
import time

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
x = torch.randn(96, 4)
y = (x[:, 0] * x[:, 1] > 0).long()
model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
for epoch in range(4):
    model.train()
    total = 0.0
    for rows in torch.randperm(80).split(16):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x[rows]), y[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        total += loss.item()
    scheduler.step()
    model.eval()
    with torch.no_grad():
        validation = F.cross_entropy(model(x[80:]), y[80:]).item()
    print(f"epoch {epoch} train {total / 5:.4f} validation {validation:.4f}")
torch.save(model.state_dict(), "model.pt")
"""

ZERO = "        optimizer.zero_grad()\n"
FORWARD = "        loss = F.cross_entropy(model(x[rows]), y[rows])\n"
BACKWARD = "        loss.backward()\n"
CLIP = "        nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n"
STEP = "        optimizer.step()\n"
SCHEDULE = "    scheduler.step()\n"


def edited(*replacements, source=LOOP):
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def line_of(source, text):
    [number] = [n for n, line in enumerate(source.split("\n"), 1) if text.strip() in line]
    return number
