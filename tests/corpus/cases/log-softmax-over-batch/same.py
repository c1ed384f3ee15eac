import argparse

import torch
import torch.nn as nn
import torch.nn.functional as F
import torch.optim as optim
from torch.utils.data import DataLoader, TensorDataset


class BarNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.fc = nn.Linear(64, 3)

    def forward(self, x):
        x = self.conv(x).relu().reshape(len(x), -1)
        return F.log_softmax(self.fc(x), dim=1)


def bars(n):
    labels = torch.randint(3, (n,))
    images = torch.randn(n, 1, 6, 6)
    images[torch.arange(n), 0, labels * 2] += 1.5
    return TensorDataset(images, labels)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    train_loader = DataLoader(bars(192), batch_size=16, shuffle=True)
    test_loader = DataLoader(bars(90), batch_size=64)
    model = BarNet()
    optimizer = optim.Adadelta(model.parameters())
    for _ in range(args.epochs):
        for data, target in train_loader:
            optimizer.zero_grad()
            output = model(data)
            F.nll_loss(output, target).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        total = sum(F.nll_loss(model(d), t, reduction="sum").item() for d, t in test_loader)
    print(f"test loss {total / 90:.4f}")


if __name__ == "__main__":
    main()
