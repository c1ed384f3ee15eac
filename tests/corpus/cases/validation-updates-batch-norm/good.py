import torch
from torch import nn


class System(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.encoder(x))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    @torch.no_grad()
    def validate(self, batches):
        self.eval()
        hits = [self(x).argmax(1) == y for x, y in batches]
        self.train()
        return torch.cat(hits).float().mean().item()


def batched(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


torch.manual_seed(37)
inputs = torch.randn(336, 10)
labels = inputs[:, :3].argmax(1)
by_class = labels[240:].argsort(stable=True) + 240
train_batches = batched(inputs[:240], labels[:240], 24)
val_batches = batched(inputs[by_class], labels[by_class], 16)

system = System()
adam = torch.optim.Adam(system.parameters(), lr=0.02)
for _ in range(4):
    for batch in train_batches:
        adam.zero_grad()
        system.training_step(batch).backward()
        adam.step()
    print(f"validation accuracy {system.validate(val_batches):.4f}")
