import torch
from torch import nn


class SetRegressor(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, width), nn.SiLU())
        self.readout = nn.Linear(width, 1)

    def forward(self, points):
        pooled = self.embed(points).mean(dim=1)
        return self.readout(pooled).squeeze(-1)


def clouds(rng, count):
    radius = torch.rand(count, generator=rng) + 0.5
    return torch.randn(count, 10, 3, generator=rng) * radius[:, None, None], radius


def fit(model, rng, updates):
    opt = torch.optim.RMSprop(model.parameters(), lr=0.004)
    for _ in range(updates):
        points, radius = clouds(rng, 24)
        error = nn.functional.smooth_l1_loss(model(points), radius)
        opt.zero_grad()
        error.backward()
        opt.step()
        yield error.item()


if __name__ == "__main__":
    torch.manual_seed(5)
    history = list(fit(SetRegressor(), torch.Generator().manual_seed(6), 40))
    print(f"late training loss {sum(history[-10:]) / 10:.4f}")
