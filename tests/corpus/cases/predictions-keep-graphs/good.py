import numpy as np
import torch
from torch import nn

WINDOW = 12


def windows(series):
    frames = np.lib.stride_tricks.sliding_window_view(series, WINDOW + 1).astype(np.float32)
    return torch.tensor(frames[:, :-1]), torch.tensor(frames[:, -1:])


def forecast(net, past):
    net.eval()
    collected = []
    with torch.set_grad_enabled(net.training):
        for block in past.split(10):
            collected.append(net(block))
    return torch.cat(collected).detach().numpy()


def main():
    torch.manual_seed(16)
    noise = np.random.default_rng(16).normal(0, 0.1, 384)
    series = np.sin(np.arange(384) / 4) + noise
    past, future = windows(series[:252])
    val_past, val_future = windows(series[252:])
    net = nn.Sequential(nn.Linear(WINDOW, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.005)
    for _ in range(4):
        net.train()
        for rows in torch.randperm(len(past)).split(30):
            optimizer.zero_grad()
            nn.functional.huber_loss(net(past[rows]), future[rows]).backward()
            optimizer.step()
        print(f"validation MAE {np.abs(forecast(net, val_past) - val_future.numpy()).mean():.4f}")


if __name__ == "__main__":
    main()
