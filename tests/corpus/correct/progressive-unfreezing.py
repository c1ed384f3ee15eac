"""Frozen blocks stay in eval mode and join the optimizer one by one, when they are thawed."""

import torch
from torch import nn


def block(width_in):
    return nn.Sequential(nn.Linear(width_in, 12, bias=False), nn.BatchNorm1d(12), nn.ReLU())


torch.manual_seed(214)
x = torch.randn(220, 6)
y = (x[:, 0] > x[:, 1]).long()
model = nn.Sequential(block(6), block(12), nn.Linear(12, 2))
frozen = [model[0].requires_grad_(False), model[1].requires_grad_(False)]
optimizer = torch.optim.Adam(model[2].parameters(), lr=0.02)

for epoch in range(6):
    if epoch in (2, 4):
        thawed = frozen.pop().requires_grad_(True)
        optimizer.add_param_group({"params": thawed.parameters(), "lr": 0.02 / epoch})
    model.train()
    for part in frozen:
        part.eval()
    for rows in torch.randperm(160).split(20):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(f"epoch {epoch}: {nn.functional.cross_entropy(model(x[160:]), y[160:]):.4f}")
