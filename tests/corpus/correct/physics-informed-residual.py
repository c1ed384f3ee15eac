"""The residual differentiates the network, so validation needs a graph and the grid is fixed."""

import torch
from torch import nn


def derivative(y, t, keep):
    return torch.autograd.grad(y, t, torch.ones_like(y), create_graph=keep)[0]


def residual(u, t, keep=True):
    t = t.clone().requires_grad_()
    y = u(t)
    return (derivative(derivative(y, t, True), t, keep) + y).square().mean()


torch.set_default_dtype(torch.float64)
torch.manual_seed(207)
u = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
grid = torch.linspace(0, 1.5, 30).unsqueeze(1)
ends = grid[[0, -1]]
adam = torch.optim.Adam(u.parameters(), lr=0.02)

for iteration in range(1, 46):
    adam.zero_grad()
    (residual(u, grid) + 10 * (u(ends) - ends.sin()).square().mean()).backward()
    adam.step()
    if iteration % 15 == 0:
        u.eval()
        print(f"off-grid residual {residual(u, grid + 0.025, keep=False).item():.5f}")
        u.train()
