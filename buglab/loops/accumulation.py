"""Accumulate gradients over micro-batches, validate within each epoch, and keep the best state."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 8
MICRO_BATCHES = 3  # for each update; the loader's length is a multiple of it
VALIDATE_EVERY = 4  # updates
FEATURES, WIDTH, CLASSES = 32, 128, 4


class Network(nn.Module):
    """Stands for a model from a library, which comes with a head for some other task."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU())
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        hidden = F.dropout(self.body(features), p=0.1, training=self.training)
        logits: torch.Tensor = self.head(hidden)
        return logits


def blobs(rows: int, centres: torch.Tensor, generator: torch.Generator) -> TensorDataset:
    """The classes overlap, so a model that trains for long enough overfits."""
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    noise = torch.randn(rows, FEATURES, generator=generator)
    return TensorDataset(centres[labels] + noise, labels)


@torch.no_grad()
def evaluate(model: nn.Module, features: torch.Tensor, labels: torch.Tensor) -> float:
    model.eval()
    return F.cross_entropy(model(features), labels).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    data_generator = torch.Generator().manual_seed(2)
    centres = 0.35 * torch.randn(CLASSES, FEATURES, generator=data_generator)
    train_loader = DataLoader(blobs(240, centres, data_generator), batch_size=16, shuffle=True)
    validation = [column.to(device) for column in blobs(400, centres, data_generator).tensors]

    torch.manual_seed(0)
    model = Network()
    model.head = nn.Linear(WIDTH, CLASSES)
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2, weight_decay=0.01)
    planned_updates = EPOCHS * len(train_loader) // MICRO_BATCHES
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, planned_updates)

    updates, best_loss = 0, float("inf")
    best_state = copy.deepcopy(model.state_dict())
    for epoch in range(1, EPOCHS + 1):
        train_sum = torch.zeros((), device=device)
        for batch, (features, labels) in enumerate(train_loader, start=1):
            features, labels = features.to(device), labels.to(device)
            logits = model(features)
            z_loss = logits.logsumexp(dim=1).square().mean()  # keeps the logits from drifting
            loss = F.cross_entropy(logits, labels) + 0.01 * z_loss
            # Gradients add up, so dividing makes their sum the mean over the whole batch.
            (loss / MICRO_BATCHES).backward()
            train_sum += loss.detach()

            if batch % MICRO_BATCHES == 0:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
                optimizer.step()
                optimizer.zero_grad()
                lr = scheduler.get_last_lr()[0]  # the rate that this update used
                scheduler.step()
                updates += 1

                if updates % VALIDATE_EVERY == 0:
                    val_loss = evaluate(model, *validation)
                    model.train()
                    print(f"update {updates:2d}  lr {lr:.5f}  val {val_loss:.4f}")
                    if val_loss < best_loss:
                        best_loss = val_loss
                        best_state = copy.deepcopy(model.state_dict())
        print(f"epoch {epoch}  train {train_sum.item() / len(train_loader):.4f}")

    model.load_state_dict(best_state)
    print(f"best state: val {evaluate(model, *validation):.4f}")


if __name__ == "__main__":
    main()
