"""Keep a moving average of a model that has running statistics, and validate both."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4
FEATURES, WIDTH, CLASSES = 12, 32, 4
DECAY = 0.9


class Centre(nn.Module):
    """Subtracts a running mean of the training inputs."""

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(FEATURES))

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            self.mean.lerp_(features.mean(dim=0), 0.2)
        return features - self.mean


def blobs(rows: int, centres: Tensor, generator: torch.Generator) -> TensorDataset:
    labels = torch.randint(CLASSES, (rows,), generator=generator)
    noise = torch.randn(rows, FEATURES, generator=generator)
    return TensorDataset(centres[labels] + noise, labels)


@torch.no_grad()
def follow(average: nn.Module, model: nn.Module) -> None:
    for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
        slow.lerp_(fast, 1 - DECAY)
    # Running statistics are averages already, so they are copied.
    for own, current in zip(average.buffers(), model.buffers(), strict=True):
        own.copy_(current)


@torch.no_grad()
def evaluate(model: nn.Module, features: Tensor, labels: Tensor) -> float:
    model.eval()
    return F.cross_entropy(model(features), labels).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    data_generator = torch.Generator().manual_seed(8)
    centres = 3 + 0.6 * torch.randn(CLASSES, FEATURES, generator=data_generator)
    train_loader = DataLoader(blobs(192, centres, data_generator), batch_size=16, shuffle=True)
    validation = [column.to(device) for column in blobs(200, centres, data_generator).tensors]

    torch.manual_seed(0)
    model = nn.Sequential(
        Centre(), nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES)
    )
    model.to(device)
    average = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for features, labels in train_loader:
            features, labels = features.to(device), labels.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(features), labels)
            loss.backward()
            optimizer.step()
            follow(average, model)

        val_loss = evaluate(model, *validation)
        average_loss = evaluate(average, *validation)
        print(f"epoch {epoch}  val {val_loss:.4f}  averaged {average_loss:.4f}")


if __name__ == "__main__":
    main()
