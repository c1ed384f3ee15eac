import torch
from engine import train_one_epoch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(9)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
EPOCHS = 4
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 0.03, epochs=EPOCHS, steps_per_epoch=len(train_loader)
)

for epoch in range(EPOCHS):
    loss = train_one_epoch(model, train_loader, optimizer)
    scheduler.step()
    print(f"epoch {epoch} loss {loss:.4f}")
