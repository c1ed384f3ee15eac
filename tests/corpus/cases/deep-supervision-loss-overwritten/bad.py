import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXIT_WEIGHTS = (0.3, 0.3, 1.0)


class EarlyExitNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(n, width) for n in (9, width, width))
        self.exits = nn.ModuleList(nn.Linear(width, 3) for _ in self.stages)

    def forward(self, h):
        outputs = []
        for stage, head in zip(self.stages, self.exits, strict=False):
            h = torch.relu(stage(h))
            outputs.append(head(h))
        return outputs


def supervised_loss(outputs, y):
    loss = 0.0
    for weight, logits in zip(EXIT_WEIGHTS, outputs, strict=False):
        loss = weight * F.cross_entropy(logits, y)
    return loss


def main():
    torch.manual_seed(321)
    x = torch.randn(340, 9)
    y = x.view(-1, 3, 3).sum(2).argmax(1)
    loader = DataLoader(TensorDataset(x[:256], y[:256]), batch_size=32, shuffle=True)
    model = EarlyExitNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=8e-3)
    for epoch in range(6):
        model.train()
        for xb, yb in loader:
            optimizer.zero_grad()
            supervised_loss(model(xb), yb).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scores = [(out.argmax(1) == y[256:]).float().mean().item() for out in model(x[256:])]
        print(f"epoch {epoch} accuracy by exit", " ".join(f"{s:.3f}" for s in scores))


if __name__ == "__main__":
    main()
