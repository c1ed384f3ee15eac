"""The (N, 1) against (N,) broadcasts build pair matrices on purpose, and cosines are logits."""

import torch
import torch.nn.functional as F
from torch import nn


def pair_losses(encode, x, groups, log_scale):
    left, right = (F.normalize(encode(x + 0.1 * torch.randn_like(x)), dim=1) for _ in range(2))
    cosines = left @ right.T
    matching = F.cross_entropy(cosines * log_scale.exp(), torch.arange(len(x)))
    related = (groups[:, None] == groups).float()
    pulling = (related * (1 - cosines) + (1 - related) * F.relu(cosines - 0.2)).mean()
    position = left[:, 0]
    gaps = position[:, None] - position
    ranking = F.softplus(-gaps)[groups[:, None] > groups].mean()
    return matching + pulling + 0.1 * ranking


torch.manual_seed(218)
prototypes = torch.randn(4, 8)
encoder = nn.Sequential(nn.Linear(8, 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 6))
log_scale = nn.Parameter(torch.tensor(1.0))
optimizer = torch.optim.Adam([*encoder.parameters(), log_scale], lr=0.01)
for _ in range(30):
    groups = torch.randint(4, (24,))
    loss = pair_losses(encoder, prototypes[groups] + 0.5 * torch.randn(24, 8), groups, log_scale)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        log_scale.clamp_(0, 4)
print(f"loss {loss.item():.4f}")
