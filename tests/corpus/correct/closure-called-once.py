"""SGD calls its closure once, so the gradients may be cleared outside it."""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(48, 4)
targets = inputs.sin().sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def closure():
    total = 0.0
    for x, y in zip(inputs.chunk(3), targets.chunk(3), strict=True):
        loss = nn.functional.mse_loss(model(x), y) / 3
        loss.backward()
        total += loss.item()
    return total


for _ in range(6):
    optimizer.zero_grad()
    print(f"loss {optimizer.step(closure):.4f}")
