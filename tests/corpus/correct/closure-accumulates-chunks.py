"""Full-batch L-BFGS in chunks: the closure clears once, and adds up several passes."""

import torch
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(48, 4)
targets = inputs.sin().sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    total = 0.0
    for x, y in zip(inputs.chunk(3), targets.chunk(3), strict=True):
        loss = nn.functional.mse_loss(model(x), y) / 3
        loss.backward()
        total += loss.item()
    return total


for _ in range(6):
    print(f"loss {optimizer.step(closure):.4f}")
