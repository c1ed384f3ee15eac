import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class SensorData(Dataset):
    FULL_SCALE = 4.0

    def __init__(self, count):
        self.readings = self.FULL_SCALE * torch.randn(count, 8)
        self.faulty = (self.readings[:, :2].sum(1) > 0).long()

    def __len__(self):
        return len(self.readings)

    def __getitem__(self, index):
        row = self.readings[index]
        row = row.clone().div_(self.FULL_SCALE)
        return {"row": row, "faulty": self.faulty[index]}


if __name__ == "__main__":
    torch.manual_seed(44)
    loader = DataLoader(SensorData(128), batch_size=16, shuffle=True)
    detector = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 2))
    optimizer = torch.optim.Adagrad(detector.parameters(), lr=0.1)
    for _ in range(5):
        total = 0.0
        for batch in loader:
            loss = nn.functional.cross_entropy(detector(batch["row"]), batch["faulty"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"training loss {total / len(loader):.4f}")
