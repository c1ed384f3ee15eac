import copy

import torch
from torch import nn

DECAY = 0.9


def noising_loss(eps_model, count):
    clean = torch.randn(count, 2).sign()
    t = torch.rand(count, 1)
    noise = torch.randn_like(clean)
    mixed = (1 - t).sqrt() * clean + t.sqrt() * noise
    return nn.functional.mse_loss(eps_model(torch.cat([mixed, t], dim=1)), noise)


@torch.no_grad()
def track(shadow, live):
    for old, new in zip(shadow.parameters(), live.parameters(), strict=True):
        old.lerp_(new, 1 - DECAY)


def main():
    torch.manual_seed(66)
    live = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))
    shadow = copy.deepcopy(live).requires_grad_(False).eval()
    optimizer = torch.optim.Adam(live.parameters(), lr=0.05)
    for _ in range(50):
        optimizer.zero_grad()
        noising_loss(live, 16).backward()
        optimizer.step()
        track(shadow, live)
    print(f"loss of the averaged model {noising_loss(shadow, 500).item():.4f}")


if __name__ == "__main__":
    main()
