"""Two optimizers split the parameters, and rows that no batch looks up are meant to stay put."""

import torch
from torch import nn


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5000, 6, sparse=True)
        self.tower = nn.Sequential(nn.Flatten(), nn.Linear(12, 10), nn.ReLU(), nn.Linear(10, 1))

    def forward(self, ids):
        return self.tower(self.table(ids)).squeeze(1)


torch.manual_seed(221)
model = ClickModel()
optimizers = [
    torch.optim.SparseAdam(model.table.parameters(), lr=0.05),
    torch.optim.AdamW(model.tower.parameters(), lr=0.02),
]
for _ in range(35):
    ids = torch.randint(20, (32, 2))
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), (ids[:, 0] % 2).float())
    loss.backward()
    nn.utils.clip_grad_norm_(model.tower.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
print(f"log loss {loss.item():.4f}")
