import copy
import math
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class KeepBest:
    def __init__(self):
        self.score, self.epoch, self.model = math.inf, -1, None

    def __call__(self, model, epoch, score):
        if score < self.score:
            self.score, self.epoch = score, epoch
            self.model = copy.deepcopy(model)

    def export(self, path):
        torch.save(
            {"epoch": self.epoch, "val": self.score, "state_dict": self.model.state_dict()}, path
        )


def assay(rows):
    x = torch.randn(rows, 14)
    return x, x[:, :1] + torch.randn(rows, 1)


def main():
    torch.manual_seed(316)
    loader = DataLoader(TensorDataset(*assay(50)), batch_size=10, shuffle=True)
    val_x, val_y = assay(150)
    model = nn.Sequential(nn.Linear(14, 48), nn.ReLU(), nn.Linear(48, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    best = KeepBest()
    for epoch in range(14):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            val = F.mse_loss(model(val_x), val_y).item()
        best(model, epoch, val)
        print(f"epoch {epoch} val {val:.4f}")
    with tempfile.TemporaryDirectory() as folder:
        best.export(Path(folder) / "best.pt")
    print(f"best epoch {best.epoch}: {best.score:.4f}")


if __name__ == "__main__":
    main()
