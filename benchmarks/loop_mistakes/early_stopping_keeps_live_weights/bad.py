import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(13)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(features[96:], labels[96:]), batch_size=16)


class EarlyStopping:
    def __init__(self, patience):
        self.patience, self.bad_epochs = patience, 0
        self.best_loss, self.best_state = float("inf"), None

    def should_stop(self, loss, model):
        if loss < self.best_loss:
            self.best_loss, self.bad_epochs = loss, 0
            self.best_state = model.state_dict()
            return False
        self.bad_epochs += 1
        return self.bad_epochs >= self.patience


@torch.no_grad()
def validate(model):
    return sum(F.cross_entropy(model(x), y).item() for x, y in val_loader) / len(val_loader)


model = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
stopper = EarlyStopping(patience=2)
for epoch in range(10):
    for x, y in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    val_loss = validate(model)
    print(f"epoch {epoch} val loss {val_loss:.4f}")
    if stopper.should_stop(val_loss, model):
        break
model.load_state_dict(stopper.best_state)
print(f"best val loss {validate(model):.4f}")
