import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(2)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(features[96:], labels[96:]), batch_size=16)
model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Dropout(0.2), nn.Linear(24, 3))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.stack([F.cross_entropy(model(x), y) for x, y in val_loader])
    model.train()
    return losses.mean().item()


def batches():
    while True:
        yield from train_loader


stream = batches()
step = 0
while True:
    if step % 6 == 0:
        print(f"step {step}: val loss {estimate_loss():.4f}")
    if step == 18:
        break
    x, y = next(stream)
    F.cross_entropy(model(x), y).backward()
    opt.step()
    opt.zero_grad(set_to_none=True)
    step += 1
