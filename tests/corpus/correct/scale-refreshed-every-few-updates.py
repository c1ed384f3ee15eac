"""A layer normalises by its weights' norms, which it measures again on every fifth update."""

import torch
from torch import nn


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 12), nn.Linear(12, 3)
        self.norms = None

    def forward(self, x):
        if self.norms is None:
            self.norms = self.body.weight.norm(dim=1).detach()
        return self.head((self.body(x) / self.norms).relu())


torch.manual_seed(0)
x = torch.randn(320, 6)
y = x[:, :3].argmax(1)
model = Normalised()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for step, rows in enumerate(torch.randperm(320).split(16), 1):
    loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        model.norms = None
        print(f"loss {loss.item():.3f}")
