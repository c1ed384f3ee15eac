import torch
from torch import nn


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 12, batch_first=True)
        self.top = nn.Linear(12, 1)

    def forward(self, series):
        states, _ = self.lstm(series)
        return self.top(states[:, -1])


class Updater:
    def __init__(self, module, lr, max_norm):
        self.inner = torch.optim.SGD(module.parameters(), lr=lr)
        self.weights = list(module.parameters())
        self.max_norm = max_norm

    def __call__(self, loss):
        self.inner.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, self.max_norm)
        self.inner.step()


def squared_error(adder, count):
    series = torch.randn(count, 6, 1)
    return nn.functional.mse_loss(adder(series), series.sum(1))


if __name__ == "__main__":
    torch.manual_seed(48)
    adder = Adder()
    update = Updater(adder, lr=0.15, max_norm=0.5)
    for _ in range(35):
        update(squared_error(adder, 16))
    with torch.no_grad():
        print(f"test MSE {squared_error(adder, 200).item():.4f}")
