"""Predict a number from a table of sensor readings, with a model and a dataset of one's own."""

import argparse
import random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

EPOCHS = 3
SENSORS, TRAIN_ROWS, VAL_ROWS = 6, 386, 128
BASELINE = 2.0  # what a sensor reads at rest


def measurements(rows: int) -> NDArray[np.float64]:
    """A row holds each sensor's reading, then the target. A few readings are glitches."""
    signal = np.random.normal(size=(rows, SENSORS))
    target = 20 + signal @ np.linspace(-2, 2, SENSORS) + 2 * np.abs(signal[:, 0])
    glitches = 50 * (np.random.random(signal.shape) < 0.003)
    return np.column_stack([BASELINE + signal + glitches, target])


class Readings(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, table: NDArray[np.float64], augment: bool = False) -> None:
        self.features, self.targets = torch.tensor(table[:, :-1]), torch.tensor(table[:, -1])
        self.augment = augment
        self.noise = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = self.features[index]  # a view of the table
        row = row - BASELINE
        if self.augment and random.random() < 0.5:
            row = row + torch.from_numpy(self.noise.normal(scale=0.1, size=SENSORS))
        return row, self.targets[index]


def seed_worker(worker_id: int) -> None:
    """torch seeds the global generators in each worker, but not one that the dataset holds."""
    worker = get_worker_info()
    assert worker is not None
    assert isinstance(worker.dataset, Readings)
    worker.dataset.noise = np.random.default_rng(worker.seed)


class Regressor(nn.Module):
    def __init__(self, width: int, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(SENSORS, width, bias=False), nn.BatchNorm1d(width))
        self.layers = nn.ModuleList([nn.Linear(width, width) for _ in range(2)])
        self.head = nn.Linear(width, 1)
        # Buffers are saved with the weights, and follow them to another device.
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.stem(features)
        for layer in self.layers:
            hidden = hidden + layer(hidden).relu()
        prediction: Tensor = self.head(hidden) * self.spread + self.mean
        return prediction


def limit_glitches(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].clamp(-3, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    np.random.seed(0)
    random.seed(0)
    table = measurements(TRAIN_ROWS + VAL_ROWS)
    order = random.sample(range(len(table)), len(table))
    train_table, val_table = table[order[:TRAIN_ROWS]], table[order[TRAIN_ROWS:]]
    train_loader = DataLoader(
        Readings(train_table, augment=True),
        batch_size=32,
        shuffle=True,
        drop_last=True,  # two rows are left over, too few for BatchNorm's statistics
        num_workers=1,
        worker_init_fn=seed_worker,
    )
    val_loader = DataLoader(Readings(val_table), batch_size=64)

    # One pass over the plain training rows gives the scale of the model's output.
    plain_loader = DataLoader(Readings(train_table), batch_size=128, num_workers=1)
    spread, mean = torch.std_mean(torch.cat([targets for _, targets in plain_loader]).float())

    torch.manual_seed(0)
    model = Regressor(32, mean, spread)
    model.to(device)
    model.register_forward_pre_hook(limit_glitches)
    criterion = nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for features, targets in train_loader:
            features = features.to(device, torch.float32)  # NumPy made them float64
            targets = targets.to(device, torch.float32)
            optimizer.zero_grad()
            loss = criterion(model(features).squeeze(1), targets)
            loss.backward()
            optimizer.step()

        model.eval()
        val_sum = 0.0
        with torch.no_grad():
            for features, targets in val_loader:
                features = features.to(device, torch.float32)
                targets = targets.to(device, torch.float32)
                val_sum += criterion(model(features).squeeze(1), targets).item() * len(targets)
        print(f"epoch {epoch}  val {val_sum / VAL_ROWS:.4f}")
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
