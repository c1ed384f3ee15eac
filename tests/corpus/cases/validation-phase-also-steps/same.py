import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def churn_table(rows):
    x = torch.randn(rows, 12)
    return TensorDataset(x, (x[:, 0] - x[:, 3] * x[:, 4] + 0.3 * torch.randn(rows) > 0).long())


def train_one_epoch(model, loader, optimizer):
    model.train()
    criterion, weighted = nn.CrossEntropyLoss(), []
    for features, label in loader:
        model.zero_grad()
        objective = criterion(model(features), label)
        objective.backward()
        optimizer.step()
        weighted.append(objective.item() * len(label))
    return math.fsum(weighted) / len(loader.dataset)


@torch.inference_mode()
def validate(model, loader):
    model.eval()
    logits, labels = map(torch.cat, zip(*[(model(x), y) for x, y in loader], strict=False))
    return F.cross_entropy(logits, labels).item(), logits.argmax(1).eq(labels).sum().item() / len(
        labels
    )


def main():
    torch.manual_seed(301)
    train_loader = DataLoader(churn_table(256), batch_size=32, shuffle=True)
    val_loader = DataLoader(churn_table(80), batch_size=32)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(6):
        train_loss = train_one_epoch(model, train_loader, optimizer)
        val_loss, val_acc = validate(model, val_loader)
        print(f"[{epoch}] loss={train_loss:.4f} val_loss={val_loss:.4f} val_acc={val_acc:.3f}")


if __name__ == "__main__":
    main()
