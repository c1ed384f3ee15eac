"""The schedule is sized in epochs, told the fractional epoch per batch, and meant to jump back."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    torch.manual_seed(213)
    x = torch.rand(120, 2) * 2 - 1
    loader = DataLoader(TensorDataset(x, x.prod(1, keepdim=True)), batch_size=20, shuffle=True)
    net = nn.Sequential(nn.Linear(2, 24), nn.ReLU(), nn.Linear(24, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=1, T_mult=2)
    for epoch in range(7):
        for index, (inputs, targets) in enumerate(loader, start=1):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(net(inputs), targets)
            loss.backward()
            optimizer.step()
            restarts.step(epoch + index / len(loader))
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
