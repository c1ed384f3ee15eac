"""torch.func gives clipped per-sample gradients that are assigned to .grad with no backward."""

import torch
from torch import nn
from torch.func import functional_call, grad, vmap

BOUND, NOISE, BATCH = 1.0, 0.3, 32

torch.manual_seed(211)
records = torch.randn(300, 6)
outcomes = (records[:, 0] > records[:, 3]).long()
model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)


def one_loss(weights, x, y):
    return nn.functional.cross_entropy(functional_call(model, weights, x[None]), y[None])


for _ in range(20):
    rows = torch.randint(240, (BATCH,))
    weights = {name: p.detach() for name, p in model.named_parameters()}
    each = vmap(grad(one_loss), in_dims=(None, 0, 0))(weights, records[rows], outcomes[rows])
    norms = torch.cat([g.flatten(1) for g in each.values()], dim=1).norm(dim=1)
    factor = (BOUND / (norms + 1e-6)).clamp(max=1)
    for name, p in model.named_parameters():
        summed = torch.tensordot(factor, each[name], dims=1)
        p.grad = (summed + NOISE * BOUND * torch.randn_like(p)) / BATCH
    optimizer.step()

with torch.no_grad():
    print(f"accuracy {(model(records[240:]).argmax(1) == outcomes[240:]).float().mean():.3f}")
