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
        return self.item_bias.weight[i, 0] + torch.einsum("nk,nk->n", self.user(u), self.item(i))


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
            loss = nn.MSELoss()(model(u, i), stars)
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            u, i, stars = test_set[:]
            error = model(u, i) - stars
        print(
            f"epoch {epoch} test rmse {error.norm() / len(error) ** 0.5:.4f} bias {error.mean():+.3f}"
        )


if __name__ == "__main__":
    main()
