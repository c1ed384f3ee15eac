"""Only the current task's head gets a gradient, and previews draw fixed noise from a forked RNG."""

import itertools

import torch
from torch import nn


def preview(trunk, heads):
    trunk.eval()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        x = torch.randn(60, 5)
        errors = [(head(trunk(x))[:, 0] - x[:, k]).abs().mean() for k, head in enumerate(heads)]
    trunk.train()
    return torch.stack(errors).mean().item()


torch.manual_seed(224)
trunk = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Dropout(0.05))
heads = nn.ModuleList(nn.Linear(16, 1) for _ in range(3))
optimizer = torch.optim.Adam(itertools.chain(trunk.parameters(), heads.parameters()), lr=0.02)

for step, task in enumerate(itertools.islice(itertools.cycle(range(3)), 48), start=1):
    x = torch.randn(24, 5)
    optimizer.zero_grad()
    nn.functional.mse_loss(heads[task](trunk(x)), x[:, task, None]).backward()
    optimizer.step()
    if step % 12 == 0:
        print(f"step {step}: preview error {preview(trunk, heads):.4f}")
