import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(3)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
config = {"accumulate": 3, "lr": 0.2, "epochs": 4}
optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])

for epoch in range(config["epochs"]):
    for i, (x, y) in enumerate(train_loader, 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) / config["accumulate"]
        loss.backward()
        if i % config["accumulate"] != 0:
            continue
        optimizer.step()
    print(f"epoch {epoch} loss {loss.item():.4f}")
