import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(17)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(features[96:], labels[96:]), batch_size=16)


class Classifier(nn.Module):
    def __init__(self, p=0.4):
        super().__init__()
        self.p = p
        self.layers = nn.ModuleList([nn.Linear(8, 24), nn.Linear(24, 24)])
        self.head = nn.Linear(24, 3)

    def forward(self, x):
        for layer in self.layers:
            x = F.dropout(F.relu(layer(x)), self.p, training=self.training)
        return F.log_softmax(self.head(x), dim=1)


def train(model, optimizer):
    model.train()
    for data, target in train_loader:
        optimizer.zero_grad()
        F.nll_loss(model(data), target).backward()
        optimizer.step()


def test(model):
    model.eval()
    with torch.no_grad():
        total = sum(
            F.nll_loss(model(data), target, reduction="sum").item() for data, target in val_loader
        )
    print(f"Test loss: {total / len(val_loader.dataset):.4f}")


model = Classifier()
optimizer = torch.optim.Adadelta(model.parameters())
for _ in range(3):
    train(model, optimizer)
    test(model)
