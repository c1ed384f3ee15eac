import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def churn_table(rows):
    x = torch.randn(rows, 12)
    return TensorDataset(x, (x[:, 0] - x[:, 3] * x[:, 4] + 0.3 * torch.randn(rows) > 0).long())


def run_epoch(model, loader, training, optimizer=None):
    model.train(training)
    total, hits = 0.0, 0
    for x, y in loader:
        with torch.set_grad_enabled(optimizer is not None):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        total += loss.item() * len(y)
        hits += (logits.argmax(1) == y).sum().item()
    return total / len(loader.dataset), hits / len(loader.dataset)


def main():
    torch.manual_seed(301)
    train_loader = DataLoader(churn_table(256), batch_size=32, shuffle=True)
    val_loader = DataLoader(churn_table(80), batch_size=32)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(6):
        train_loss, _ = run_epoch(model, train_loader, True, optimizer)
        val_loss, val_acc = run_epoch(model, val_loader, False)
        print(f"epoch {epoch} train {train_loss:.4f} val {val_loss:.4f} acc {val_acc:.3f}")


if __name__ == "__main__":
    main()
