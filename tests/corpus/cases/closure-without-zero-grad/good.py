import torch
from torch import nn

torch.manual_seed(618)
torch.set_default_dtype(torch.float64)

u = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
grid = torch.linspace(0, 2, 30).unsqueeze(1)
lbfgs = torch.optim.LBFGS(u.parameters(), lr=0.3, max_iter=5)


def residual():
    """Solve u' = -u with u(0) = 1."""
    t = grid.clone().requires_grad_()
    value = u(t)
    (slope,) = torch.autograd.grad(value.sum(), t, create_graph=True)
    return (slope + value).pow(2).mean() + (value[0, 0] - 1) ** 2


def closure():
    lbfgs.zero_grad()
    loss = residual()
    loss.backward()
    return loss


for outer in range(8):
    lbfgs.step(closure)
    with torch.no_grad():
        print(f"{outer} max error {(u(grid) - torch.exp(-grid)).abs().max().item():.5f}")
