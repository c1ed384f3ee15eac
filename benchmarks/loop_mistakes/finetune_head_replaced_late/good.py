import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(14)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.ReLU())
        self.fc = nn.Linear(16, 10)

    def forward(self, x):
        return self.fc(self.body(x))


def build(num_classes):
    model = Backbone()
    in_features = model.fc.in_features
    model.fc = nn.Linear(in_features, num_classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    return model, optimizer, scheduler


model, optimizer, scheduler = build(3)
for epoch in range(4):
    for x, y in train_loader:
        model.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    scheduler.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
