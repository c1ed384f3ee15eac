"""Every fold rightly gets a new model, optimizer and schedule, all from the same seed."""

import statistics

import torch
from torch import nn

FOLDS, EPOCHS = 3, 4


def run_fold(x, y, held):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    x_fit, y_fit = x[~held], y[~held]
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x_fit)).split(25):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x_fit[rows]), y_fit[rows]).backward()
            optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return nn.functional.mse_loss(model(x[held]), y[held]).item()


torch.manual_seed(209)
features = torch.randn(150, 5)
outcome = features[:, :2].sum(1, keepdim=True)
scores = [run_fold(features, outcome, torch.arange(150) % FOLDS == k) for k in range(FOLDS)]
print(f"MSE {statistics.mean(scores):.3f} +- {statistics.stdev(scores):.3f}")
