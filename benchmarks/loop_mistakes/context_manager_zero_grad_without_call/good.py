from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(19)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
use_bf16 = False
context = torch.autocast("cpu", dtype=torch.bfloat16) if use_bf16 else nullcontext()

try:
    for epoch in range(3):
        for x, y in train_loader:
            optimizer.zero_grad()
            with context:
                loss = F.cross_entropy(model(x), y)
            if not torch.isfinite(loss):
                continue
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch} loss {loss.item():.4f}")
except KeyboardInterrupt:
    print("Exiting from training early")
