"""Input noise starts as large as the learning rate, and is annealed while the rate stays."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(96, 6)
y = x[:, :3].argmax(1)
model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
rate = 0.05
noise = rate
optimizer = torch.optim.Adam(model.parameters(), rate)
for _ in range(4):
    for rows in torch.randperm(96).split(16):
        noisy = x[rows] + noise * torch.randn(16, 6)
        loss = nn.functional.cross_entropy(model(noisy), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f} noise {noise:.4f}")
    noise /= 2
