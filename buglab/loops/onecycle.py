"""Train with a one-cycle schedule, split into functions, and restore the best checkpoint."""

import argparse

import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 3
FEATURES, CLASSES = 784, 10
CHECKPOINT = "best.pt"
Batches = DataLoader[tuple[torch.Tensor, ...]]


def blobs(rows: int, centres: torch.Tensor, generator: torch.Generator) -> TensorDataset:
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    noise = 0.5 * torch.randn(rows, FEATURES, generator=generator)
    return TensorDataset(centres[labels] + noise, labels)


def train(
    model: nn.Module,
    loader: Batches,
    optimizer: torch.optim.Optimizer,
    scheduler: OneCycleLR,
    device: torch.device,
) -> float:
    model.train()
    # Summing on the device avoids a host sync on every step.
    total, rows = torch.zeros((), device=device), 0
    for features, labels in loader:
        features, labels = features.to(device), labels.to(device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0, error_if_nonfinite=True)
        optimizer.step()
        scheduler.step()
        total += loss.detach() * len(labels)
        rows += len(labels)
    return total.item() / rows


@torch.no_grad()
def evaluate(model: nn.Module, loader: Batches, device: torch.device) -> float:
    model.eval()
    total, rows = torch.zeros((), device=device), 0
    for features, labels in loader:
        features, labels = features.to(device), labels.to(device)
        loss = nn.functional.cross_entropy(model(features), labels)
        total += loss.detach() * len(labels)
        rows += len(labels)
    return total.item() / rows


def fit(model: nn.Module, train_loader: Batches, val_loader: Batches, device: torch.device) -> None:
    # Decay shrinks the matrices only: biases and normalisation gains set offsets and scales.
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    others = [p for p in model.parameters() if p.ndim < 2]
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.01}, {"params": others, "weight_decay": 0.0}]
    )
    scheduler = OneCycleLR(optimizer, max_lr=3e-4, total_steps=EPOCHS * len(train_loader))

    best_loss = float("inf")
    for epoch in range(1, EPOCHS + 1):
        train_loss = train(model, train_loader, optimizer, scheduler, device)
        val_loss = evaluate(model, val_loader, device)
        print(f"epoch {epoch}  train {train_loss:.4f}  val {val_loss:.4f}")
        if val_loss < best_loss:
            best_loss = val_loss
            torch.save(model.state_dict(), CHECKPOINT)
    model.load_state_dict(torch.load(CHECKPOINT, map_location=device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    data_generator = torch.Generator().manual_seed(11)
    centres = torch.randn(CLASSES, FEATURES, generator=data_generator)
    train_loader = DataLoader(blobs(256, centres, data_generator), batch_size=64, shuffle=True)
    val_loader = DataLoader(blobs(80, centres, data_generator), batch_size=64)

    torch.manual_seed(7)
    model = nn.Sequential(
        nn.Linear(FEATURES, 256),
        nn.LayerNorm(256),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(256, CLASSES),
    )
    model.to(device)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")

    fit(model, train_loader, val_loader, device)
    print(f"best checkpoint: val {evaluate(model, val_loader, device):.4f}")


if __name__ == "__main__":
    main()
