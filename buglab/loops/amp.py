"""Train a small classifier with BatchNorm and Dropout under automatic mixed precision."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 12
FEATURES, CLASSES = 16, 6
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def clusters(rows: int, centres: torch.Tensor, generator: torch.Generator) -> TensorDataset:
    """Each class owns several clusters, so no straight line separates the classes."""
    cluster = torch.randint(len(centres), (rows,), generator=generator)
    features = centres[cluster] + 0.8 * torch.randn(rows, FEATURES, generator=generator)
    return TensorDataset(features, cluster % CLASSES)


def block(inputs: int, outputs: int) -> nn.Module:
    linear = nn.Linear(inputs, outputs, bias=False)
    return nn.Sequential(linear, nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=list(DTYPES), default="fp16")
    parser.add_argument("--width", type=int, default=48)
    parser.add_argument("--validation-rows", type=int, default=280)
    args = parser.parse_args()
    device, dtype, width = torch.device(args.device), DTYPES[args.precision], args.width
    mixed = dtype != torch.float32

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    data_generator = torch.Generator().manual_seed(5)
    centres = torch.randn(4 * CLASSES, FEATURES, generator=data_generator)
    train_set = clusters(384, centres, data_generator)
    val_set = clusters(args.validation_rows, centres, data_generator)
    train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
    val_loader = DataLoader(val_set, batch_size=64)

    torch.manual_seed(0)
    model = nn.Sequential(block(FEATURES, width), block(width, width), nn.Linear(width, CLASSES))
    model.to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    # Only fp16 needs loss scaling. The scale grows until a step overflows and is skipped; the
    # default interval of 2,000 steps would never get there in a run this short.
    scaler = torch.amp.GradScaler(device.type, growth_interval=20, enabled=dtype == torch.float16)

    best_loss = float("inf")
    for epoch in range(1, EPOCHS + 1):
        model.train()
        train_sum = 0.0
        for features, labels in train_loader:
            features, labels = features.to(device), labels.to(device)
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype=dtype, enabled=mixed):
                loss = criterion(model(features), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)  # the clip's limit is meant for the true gradients
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            scaler.step(optimizer)
            scaler.update()
            train_sum += loss.item() * len(labels)
        scheduler.step()

        model.eval()
        val_sum = 0.0
        with torch.no_grad():
            for features, labels in val_loader:
                features, labels = features.to(device), labels.to(device)
                with torch.autocast(device.type, dtype=dtype, enabled=mixed):
                    batch_loss = criterion(model(features), labels)
                val_sum += batch_loss.item() * len(labels)  # the last batch is short

        train_loss, val_loss = train_sum / len(train_set), val_sum / len(val_set)
        print(f"epoch {epoch}  train {train_loss:.4f}  last {loss.item():.4f}  val {val_loss:.4f}")
        if val_loss < best_loss:
            best_loss = val_loss
            torch.save(model.state_dict(), "best.pt")


if __name__ == "__main__":
    main()
