import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def train_loop(dataloader, model, loss_fn, optimizer):
    model.train()
    for X, y in dataloader:
        loss_fn(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_loop(dataloader, model):
    model.eval()
    size = len(dataloader.dataset)
    correct = 0
    with torch.no_grad():
        for X, y in dataloader:
            correct += model(X).argmax(1).eq(y).sum().item()
    print(f"accuracy {correct / size:.4f}")


torch.manual_seed(10)
pixels = torch.randn(310, 4, 4)
train_set, test_set = random_split(TensorDataset(pixels, pixels.sum(2).argmax(1)), [240, 70])
train_dl = DataLoader(train_set, batch_size=24, shuffle=True)
test_dl = DataLoader(test_set, batch_size=32)
mlp = nn.Sequential(nn.Flatten(), nn.Linear(16, 20), nn.ReLU(), nn.Dropout(0.1), nn.Linear(20, 4))
adam = torch.optim.Adam(mlp.parameters(), lr=0.02)
for _ in range(4):
    train_loop(train_dl, mlp, nn.CrossEntropyLoss(), adam)
    test_loop(test_dl, mlp)
