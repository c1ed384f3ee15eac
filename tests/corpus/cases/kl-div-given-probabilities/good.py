import torch
import torch.nn as nn

TEMPERATURE = 2.0


def mlp(width):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 5))


def distil(teacher, pupil, pool):
    divergence = nn.KLDivLoss(reduction="batchmean")
    solver = torch.optim.Adam(pupil.parameters(), lr=0.02)
    for _ in range(4):
        for chunk in pool[torch.randperm(len(pool))].chunk(10):
            with torch.no_grad():
                soft = (teacher(chunk) * 6 / TEMPERATURE).softmax(-1)
            guess = (pupil(chunk) / TEMPERATURE).log_softmax(-1)
            loss = divergence(guess, soft) * TEMPERATURE**2
            solver.zero_grad()
            loss.backward()
            solver.step()


@torch.no_grad()
def gap(teacher, pupil, probe):
    return ((teacher(probe) * 6).softmax(-1) - pupil(probe).softmax(-1)).abs().mean().item()


torch.manual_seed(19)
big = mlp(48).eval().requires_grad_(False)
small = mlp(12)
distil(big, small, torch.randn(320, 8))
print(f"mean probability gap {gap(big, small, torch.randn(100, 8)):.4f}")
