"""Each task's gradient is copied out and cleared, then projected and written back for the step."""

import torch
from torch import nn


def flat_gradient(loss, model):
    model.zero_grad()
    loss.backward(retain_graph=True)
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def without_conflict(own, other):
    return own - own.dot(other).clamp(max=0) / other.dot(other) * other


torch.manual_seed(217)
model = nn.Sequential(nn.Linear(5, 14), nn.Tanh(), nn.Linear(14, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
sizes = [p.numel() for p in model.parameters()]

for _ in range(30):
    x = torch.randn(24, 5)
    out = model(x)
    first = nn.functional.mse_loss(out[:, 0], x[:, 0] + x[:, 1])
    second = nn.functional.l1_loss(out[:, 1], x[:, 2] - x[:, 0])
    a, b = flat_gradient(first, model), flat_gradient(second, model)
    merged = without_conflict(a, b) + without_conflict(b, a)
    for p, piece in zip(model.parameters(), merged.split(sizes), strict=True):
        p.grad = piece.view_as(p).clone()
    optimizer.step()
print(f"task losses {first.item():.4f} and {second.item():.4f}")
