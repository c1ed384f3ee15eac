import torch
import torch.nn.functional as F
from torch import nn


class GCN(nn.Module):
    def __init__(self, features, classes, p=0.4):
        super().__init__()
        self.p = p
        self.conv1 = nn.Linear(features, 16)
        self.conv2 = nn.Linear(16, classes)

    def forward(self, x, adjacency):
        h = F.relu(adjacency @ self.conv1(x))
        h = nn.Dropout(self.p)(h)
        return F.log_softmax(adjacency @ self.conv2(h), dim=1)


def communities(nodes=90):
    labels = torch.randint(3, (nodes,))
    chance = torch.where(labels[:, None] == labels, 0.1, 0.02)
    edges = torch.bernoulli(chance).triu(1)
    edges = edges + edges.T + torch.eye(nodes)
    return torch.randn(nodes, 8) + F.one_hot(labels, 8), edges / edges.sum(1, keepdim=True), labels


def main():
    torch.manual_seed(310)
    x, adjacency, labels = communities()
    train_mask = torch.arange(len(x)) < 45
    model = GCN(8, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    criterion = F.nll_loss
    for epoch in range(1, 51):
        model.train()
        optimizer.zero_grad()
        criterion(model(x, adjacency)[train_mask], labels[train_mask]).backward()
        optimizer.step()
        if epoch % 10 == 0:
            model.eval()
            with torch.no_grad():
                val = criterion(model(x, adjacency)[~train_mask], labels[~train_mask])
            print(f"Epoch: {epoch:03d}, Val: {val:.4f}")


if __name__ == "__main__":
    main()
