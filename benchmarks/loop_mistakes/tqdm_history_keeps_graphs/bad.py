import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

torch.manual_seed(7)
features = torch.randn(144, 8)
labels = features[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(features[:96], labels[:96]), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)
history = {"loss": [], "accuracy": []}

for epoch in range(4):
    with tqdm(train_loader, desc=f"epoch {epoch}", disable=None) as bar:
        for x, y in bar:
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history["loss"].append(loss)
            history["accuracy"].append((logits.argmax(1) == y).float().mean().item())
            bar.set_postfix(accuracy=history["accuracy"][-1])
    print(f"epoch {epoch} loss {sum(history['loss'][-6:]) / 6:.4f}")
