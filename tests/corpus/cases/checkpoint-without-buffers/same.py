import pathlib
import tempfile

import torch
from torch import nn


def write_weights(model, target):
    tensors = {name: t.detach().clone() for name, t in model.state_dict().items()}
    with open(target, "wb") as handle:
        torch.save({"version": 2, "tensors": tensors}, handle)


def main(folder):
    torch.manual_seed(29)
    lab = 50 + 10 * torch.randn(192, 6)
    risk = (lab[:, :1] > lab[:, 1:2]).float()
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 1))
    optimizer = torch.optim.Adamax(model.parameters(), lr=0.03)
    criterion = nn.BCEWithLogitsLoss()
    for _ in range(5):
        for rows in torch.randperm(192).view(-1, 24):
            loss = criterion(model(lab[rows]), risk[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"last batch loss {loss.item():.4f}")
    write_weights(model, folder / "risk.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(pathlib.Path(name))
