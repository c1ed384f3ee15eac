"""The trained teacher stays in eval mode, and its probabilities are targets, never logits."""

import torch
import torch.nn.functional as F
from torch import nn


def fit(model, objective, steps=20):
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        x = torch.randn(32, 6)
        optimizer.zero_grad()
        objective(model(x), x, x[:, :4].argmax(1)).backward()
        optimizer.step()
    return model.eval()


def imitation(logits, x, y):
    with torch.no_grad():
        soft = F.softmax(teacher(x) / 3, dim=1)
    matching = F.kl_div(F.log_softmax(logits / 3, dim=1), soft, reduction="batchmean")
    return 9 * matching + 0.3 * F.cross_entropy(logits, 0.9 * F.one_hot(y, 4) + 0.1 * soft)


torch.manual_seed(205)
teacher = nn.Sequential(
    nn.Linear(6, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
)
fit(teacher, lambda logits, x, y: F.cross_entropy(logits, y))
student = fit(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)), imitation)
probe = torch.randn(200, 6)
with torch.no_grad():
    print(f"agreement {(student(probe).argmax(1) == teacher(probe).argmax(1)).float().mean():.3f}")
