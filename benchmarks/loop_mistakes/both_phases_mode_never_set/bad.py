import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(features[96:], labels[96:]), batch_size=16)
model = nn.Sequential(
    nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, 3)
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)


def run_epoch(loader, is_train):
    total = 0.0
    with torch.set_grad_enabled(is_train):
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            if is_train:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            total += loss.item() * len(x)
    return total / len(loader.dataset)


for epoch in range(3):
    print(
        f"train loss {run_epoch(train_loader, True):.4f} val loss {run_epoch(val_loader, False):.4f}"
    )
