import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Factorisation(nn.Module):
    def __init__(self, users, items, rank=4):
        super().__init__()
        self.user = nn.Embedding(users, rank)
        self.item = nn.Embedding(items, rank)
        self.item_bias = nn.Embedding(items, 1)

    def forward(self, u, i):
        affinity = (self.user(u) * self.item(i)).sum(1)
        return affinity + self.item_bias(i).squeeze(1)


def ratings(count, users, items):
    taste, style = torch.randn(users, 2), torch.randn(items, 2)
    u, i = torch.randint(users, (count,)), torch.randint(items, (count,))
    return TensorDataset(u, i, (taste[u] * style[i]).sum(1) + style[i, 0])


def main():
    torch.manual_seed(314)
    train_set, test_set = torch.utils.data.random_split(ratings(500, 15, 12), [400, 100])
    loader = DataLoader(train_set, batch_size=40, shuffle=True)
    model = Factorisation(15, 12)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.3)
    for epoch in range(6):
        model.train()
        for u, i, stars in loader:
            optimizer.zero_grad()
            loss = ((model(u, i) - stars) ** 2).mean()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            u, i, stars = test_set[:]
            print(f"epoch {epoch} test rmse {((model(u, i) - stars) ** 2).mean().sqrt():.4f}")


if __name__ == "__main__":
    main()
