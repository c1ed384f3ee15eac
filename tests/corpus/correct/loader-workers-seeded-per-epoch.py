"""Each epoch sets a different seed, workers derive theirs from it, and a copy is augmented."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Jittered(Dataset):
    def __init__(self):
        self.rows = np.random.default_rng(219).normal(size=(100, 6)).astype(np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].copy()
        label = int(row[0] > 0)
        row += np.random.normal(0, 0.1, 6)
        return row, label


def seed_worker(_):
    np.random.seed(torch.initial_seed() % 2**32)


def main():
    torch.manual_seed(219)
    loader = DataLoader(Jittered(), 16, shuffle=True, num_workers=2, worker_init_fn=seed_worker)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(3):
        torch.manual_seed(1000 + epoch)
        total = 0.0
        for rows, labels in loader:
            loss = nn.functional.cross_entropy(model(rows), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        print(f"epoch {epoch}: {total / len(loader.dataset):.4f}")


if __name__ == "__main__":
    main()
