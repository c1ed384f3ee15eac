import torch
from torch import nn


class Callback:
    def on_epoch_end(self, logs):
        pass


class Decay(Callback):
    def __init__(self, optimizer):
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6], gamma=0.2)

    def on_epoch_ended(self, logs):
        self.schedule.step()


class Progress(Callback):
    def on_epoch_end(self, logs):
        print(f"last batch loss {logs['loss']:.4f}")


def fire(callbacks, logs):
    for callback in callbacks:
        callback.on_epoch_end(logs)


def fit(model, optimizer, x, y, callbacks):
    for _ in range(9):
        for xb, yb in zip(x.split(20), y.split(20), strict=True):
            loss = nn.functional.l1_loss(model(xb), yb)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        fire(callbacks, {"loss": loss.item()})


torch.manual_seed(2)
features = torch.randn(120, 5)
prices = features @ torch.randn(5, 1) + 0.05 * torch.randn(120, 1)
regressor = nn.Sequential(nn.Linear(5, 16), nn.ELU(), nn.Linear(16, 1))
sgd = torch.optim.SGD(regressor.parameters(), lr=0.15, momentum=0.5)
fit(regressor, sgd, features, prices, [Decay(sgd), Progress()])
