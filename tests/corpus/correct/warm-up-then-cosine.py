"""SequentialLR steps its two parts itself, and each is sized for its own share of the updates."""

import torch
from torch import nn
from torch.optim import lr_scheduler

EPOCHS, BATCHES, WARM_UP = 5, 8, 6

torch.manual_seed(212)
x = torch.randn(EPOCHS, BATCHES, 20, 6)
y = x[..., :3].argmax(-1)
body, head = nn.Sequential(nn.Linear(6, 16), nn.GELU()), nn.Linear(16, 3)
optimizer = torch.optim.AdamW(
    [{"params": body.parameters(), "lr": 0.01}, {"params": head.parameters(), "lr": 0.03}]
)
rise = lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=WARM_UP)
fall = lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS * BATCHES - WARM_UP)
schedule = lr_scheduler.SequentialLR(optimizer, [rise, fall], milestones=[WARM_UP])

for epoch in range(EPOCHS):
    total = torch.zeros(())
    for xb, yb in zip(x[epoch], y[epoch], strict=True):
        loss = nn.functional.cross_entropy(head(body(xb)), yb)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total / BATCHES:.4f}, next rates {schedule.get_last_lr()}")
