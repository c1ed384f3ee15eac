"""Teach a plain recurrent net to add up the marked values of a sequence. It needs its clip."""

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 8
LENGTH, WIDTH = 16, 32


def sequences(rows: int, generator: torch.Generator) -> TensorDataset:
    """Each position holds a value and a mark. The target is the sum of the marked values."""
    values = torch.rand(rows, LENGTH, generator=generator)
    marks = (torch.rand(rows, LENGTH, generator=generator) < 0.25).float()
    return TensorDataset(torch.stack([values, marks], dim=2), (values * marks).sum(dim=1))


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.RNN(2, WIDTH, nonlinearity="relu", batch_first=True)
        # The identity carries a sum to the sequence's end. A gradient passes through this matrix
        # once for each position, so a little growth in it is raised to that power.
        nn.init.eye_(self.rnn.get_parameter("weight_hh_l0"))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, steps: Tensor) -> Tensor:
        states, _ = self.rnn(steps)
        total: Tensor = self.head(states[:, -1])
        return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    data_generator = torch.Generator().manual_seed(6)
    train_loader = DataLoader(sequences(320, data_generator), batch_size=32, shuffle=True)
    val_steps, val_sums = (column.to(device) for column in sequences(200, data_generator).tensors)

    torch.manual_seed(0)
    model = Adder()
    model.to(device)
    criterion = nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for steps, sums in train_loader:
            steps, sums = steps.to(device), sums.to(device)
            optimizer.zero_grad()
            loss = criterion(model(steps).squeeze(1), sums)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
        scheduler.step()

        model.eval()
        with torch.no_grad():
            val_loss = criterion(model(val_steps).squeeze(1), val_sums).item()
        print(f"epoch {epoch}  loss {loss.item():.4f}  val {val_loss:.4f}")


if __name__ == "__main__":
    main()
