"""The model also returns a pooled output, which this task has no use for."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooler = nn.Linear(6, 6)
        self.body = nn.Linear(6, 12)
        self.tags = nn.Linear(12, 3)

    def forward(self, x):
        pooled = self.pooler(x).tanh()
        return self.tags(self.body(x).relu()), pooled


torch.manual_seed(0)
x = torch.randn(96, 6)
y = x[:, :3].argmax(1)
model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(4):
    for rows in torch.randperm(96).split(16):
        loss = nn.functional.cross_entropy(model(x[rows])[0], y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")
