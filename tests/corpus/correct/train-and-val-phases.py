"""One body serves both phases, so the zero_grad calls made during validation are harmless."""

import copy
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def split(n):
    x = torch.randn(n, 1, 5, 5)
    return TensorDataset(x, (x.mean((1, 2, 3)) > 0).long())


torch.manual_seed(216)
loaders = {"train": DataLoader(split(128), 16, shuffle=True), "val": DataLoader(split(50), 16)}
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.3)
since, lowest, kept = time.time(), float("inf"), copy.deepcopy(model.state_dict())

for epoch in range(5):
    for phase in ("train", "val"):
        model.train(phase == "train")
        total = 0.0
        for inputs, labels in loaders[phase]:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = nn.functional.cross_entropy(model(inputs), labels)
                if phase == "train":
                    loss.backward()
                    optimizer.step()
            total += loss.item() * len(inputs) / len(loaders[phase].dataset)
        if phase == "train":
            schedule.step()
        elif total < lowest:
            lowest, kept = total, copy.deepcopy(model.state_dict())
        print(f"{epoch} {phase} loss {total:.4f}")
model.load_state_dict(kept)
print(f"finished in {time.time() - since:.2f}s")
