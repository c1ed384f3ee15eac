"""Classify three interleaved spirals with a plain MLP: the smallest complete training loop."""

import argparse
import math

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 30


def spirals(points_per_arm: int, generator: torch.Generator) -> TensorDataset:
    arm = torch.arange(3).repeat_interleave(points_per_arm)
    radius = 0.1 + 1.9 * torch.rand(len(arm), generator=generator)
    wobble = 0.35 * torch.randn(len(arm), generator=generator)
    angle = arm * 2 * math.pi / 3 + 2.5 * radius + wobble
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--optimizer", choices=["adam", "sgd"], default="adam")
    parser.add_argument("--max-norm", type=float, default=1.0, help="inf turns the clip off")
    args = parser.parse_args()
    device = torch.device(args.device)

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    data_generator = torch.Generator().manual_seed(3)
    train_loader = DataLoader(spirals(200, data_generator), batch_size=64, shuffle=True)
    val_points, val_labels = (column.to(device) for column in spirals(100, data_generator).tensors)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
    )
    model.to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer: torch.optim.Optimizer
    if args.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for points, labels in train_loader:
            points, labels = points.to(device), labels.to(device)
            optimizer.zero_grad()
            loss = criterion(model(points), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=args.max_norm)
            optimizer.step()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            logits = model(val_points)
            val_loss = criterion(logits, val_labels).item()
        accuracy = (logits.argmax(dim=1) == val_labels).float().mean().item()
        print(f"epoch {epoch:2d}  loss {loss.item():.4f}  val {val_loss:.4f}  acc {accuracy:.3f}")


if __name__ == "__main__":
    main()
