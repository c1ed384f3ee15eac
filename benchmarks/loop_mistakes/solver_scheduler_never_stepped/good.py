from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(15)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)


class Solver:
    def __init__(self, hp):
        self.hp = hp
        self.model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 3))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=hp.lr)
        self.lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.optimizer, T_max=hp.epochs
        )

    def train_epoch(self):
        for x, y in train_loader:
            loss = F.cross_entropy(self.model(x), y)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss.item()

    def run(self):
        for epoch in range(1, self.hp.epochs + 1):
            loss = self.train_epoch()
            self.lr_scheduler.step()
            print(f"epoch {epoch}/{self.hp.epochs} loss {loss:.4f}")


Solver(SimpleNamespace(lr=0.3, epochs=4)).run()
