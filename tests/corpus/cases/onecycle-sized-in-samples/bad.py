import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CONFIG = {"epochs": 6, "batch_size": 24, "max_lr": 0.03, "weight_decay": 0.02}


def configure(model, loader):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=CONFIG["weight_decay"])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        max_lr=CONFIG["max_lr"],
        epochs=CONFIG["epochs"],
        steps_per_epoch=len(loader.dataset),
    )
    return optimizer, scheduler


def main():
    torch.manual_seed(320)
    centres, labels = torch.randn(5, 12), torch.randint(5, (330,))
    points = centres[labels] + 1.2 * torch.randn(330, 12)
    loader = DataLoader(
        TensorDataset(points[:230], labels[:230]), CONFIG["batch_size"], shuffle=True
    )
    model = nn.Sequential(
        nn.Linear(12, 24, bias=False), nn.BatchNorm1d(24), nn.SiLU(), nn.Linear(24, 5)
    )
    optimizer, scheduler = configure(model, loader)

    for epoch in range(CONFIG["epochs"]):
        model.train()
        for x, y in loader:
            loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        model.eval()
        with torch.no_grad():
            val = F.cross_entropy(model(points[230:]), labels[230:]).item()
        print(f"Epoch [{epoch}], last_lr: {scheduler.get_last_lr()[0]:.5f}, val_loss: {val:.4f}")


if __name__ == "__main__":
    main()
