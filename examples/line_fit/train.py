"""Fit a line to noisy points."""

import torch


def train(steps=8):
    torch.manual_seed(0)
    inputs = torch.randn(32, 3)
    targets = inputs @ torch.tensor([[2.0], [-1.0], [0.5]])
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"final loss {train()[-1]:.4f}")
