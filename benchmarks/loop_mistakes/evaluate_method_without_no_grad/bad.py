import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(10)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(features[96:], labels[96:]), batch_size=16)


class Learner:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
        self.opt = torch.optim.Adam(self.net.parameters(), 5e-3)

    def train(self, loader):
        self.net.train()
        for x, y in loader:
            self.opt.zero_grad()
            F.cross_entropy(self.net(x), y).backward()
            self.opt.step()

    def evaluate(self, loader=None):
        """Return the mean loss, or None without data."""
        if loader is None:
            return None
        self.net.eval()
        total = 0
        for x, y in loader:
            total += F.cross_entropy(self.net(x), y, reduction="sum")
        return (total / len(loader.dataset)).item()


learner = Learner()
for epoch in range(3):
    learner.train(train_loader)
    print(f"epoch {epoch} val loss {learner.evaluate(val_loader):.4f}")
