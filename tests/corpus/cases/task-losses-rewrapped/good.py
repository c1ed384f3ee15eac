import torch
import torch.nn.functional as F
from torch import nn


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(7, 20), nn.ReLU())
        self.heads = nn.ModuleDict({"age": nn.Linear(20, 1), "group": nn.Linear(20, 2)})

    def forward(self, x):
        shared = self.trunk(x)
        return {name: head(shared) for name, head in self.heads.items()}


def combined(out, x):
    parts = [
        F.mse_loss(out["age"], x[:, :3].sum(1, keepdim=True)),
        F.cross_entropy(out["group"], (x[:, 4] > x[:, 5]).long()),
    ]
    return torch.stack(parts).mean()


torch.manual_seed(12)
table = torch.randn(6, 40, 7)
model = TwoTasks()
opt = torch.optim.NAdam(model.parameters(), lr=0.01)
for _ in range(6):
    losses = []
    for page in table:
        opt.zero_grad()
        total = combined(model(page), page)
        total.backward()
        opt.step()
        losses.append(total.item())
    print(f"epoch loss {sum(losses) / len(losses):.4f}")
