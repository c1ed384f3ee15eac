"""Stopping early is the plan, and the live state_dict is written to disk as soon as it is best."""

import itertools
import tempfile

import torch
from torch import nn

torch.manual_seed(220)
x = torch.randn(200, 8)
y = (x[:, 0] + 0.8 * torch.randn(200) > 0).long()
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=1)
best, stale = 0.0, 0

with tempfile.TemporaryDirectory() as folder:
    for epoch in itertools.count():
        model.train()
        for rows in torch.randperm(80).split(20):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(x[80:]).argmax(1) == y[80:]).float().mean().item()
        plateau.step(accuracy)
        stale += 1
        if accuracy > best:
            best, stale = accuracy, 0
            torch.save(model.state_dict(), f"{folder}/best.pt")
        if stale == 5:
            print(f"stopped after epoch {epoch} with best accuracy {best:.3f}")
            break
    model.load_state_dict(torch.load(f"{folder}/best.pt"))
