from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Config:
    lr: float = 0.05
    epochs: int = 3
    batch_size: int = 16


class Trainer:
    def __init__(self, model, loader, cfg):
        self.model, self.loader, self.cfg = model, loader, cfg
        self.criterion = nn.CrossEntropyLoss()
        self.optim = torch.optim.SGD(model.parameters(), lr=cfg.lr, momentum=0.9)

    def _run_batch(self, source, targets):
        loss = self.criterion(self.model(source), targets)
        loss.backward()
        self.optim.step()
        return loss.item()

    def fit(self):
        for epoch in range(self.cfg.epochs):
            losses = [self._run_batch(x, y) for x, y in self.loader]
            print(f"epoch {epoch} loss {sum(losses) / len(losses):.4f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    cfg = Config()
    x = torch.randn(96, 6)
    data = TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())
    net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))
    Trainer(net, DataLoader(data, cfg.batch_size, shuffle=True), cfg).fit()
