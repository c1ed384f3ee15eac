"""The second model, optimizer and schedule are new objects that take over the saved state."""

import tempfile
from pathlib import Path

import torch
from torch import nn


def train(path, x, y, until):
    torch.manual_seed(215)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=6)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    first = 0
    if path.exists():
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["rng"])
        first = saved["epoch"] + 1
    for epoch in range(first, until):
        for rows in torch.randperm(len(x)).split(20):
            loss = nn.functional.mse_loss(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "epoch": epoch, "rng": torch.get_rng_state()}, path)
        print(f"epoch {epoch}: {loss.item():.4f}")


if __name__ == "__main__":
    inputs = torch.randn(120, 4, generator=torch.Generator().manual_seed(1))
    with tempfile.TemporaryDirectory() as folder:
        for stop in (3, 6):
            train(Path(folder, "last.pt"), inputs, inputs.amax(1, keepdim=True), stop)
