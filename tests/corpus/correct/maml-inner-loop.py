"""Inner gradients adapt temporary weights, and only the outer gradient reaches the optimizer."""

import torch
from torch import nn
from torch.func import functional_call

TASKS = 3


def task():
    slope, shift = torch.randn(2)
    x = torch.randn(2, 10, 1)
    return zip(x, slope * x + shift, strict=True)


def adapted_loss(learner):
    (x_support, y_support), (x_query, y_query) = task()
    fast = dict(learner.named_parameters())
    for _ in range(2):
        inner = nn.functional.mse_loss(functional_call(learner, fast, x_support), y_support)
        grads = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
        fast = {name: w - 0.05 * g for (name, w), g in zip(fast.items(), grads, strict=True)}
    return nn.functional.mse_loss(functional_call(learner, fast, x_query), y_query)


if __name__ == "__main__":
    torch.manual_seed(208)
    learner = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1))
    outer = torch.optim.Adam(learner.parameters(), lr=0.02)
    for _ in range(15):
        outer.zero_grad()
        meta_loss = sum(adapted_loss(learner) for _ in range(TASKS)) / TASKS
        meta_loss.backward()
        outer.step()
    print(f"meta loss {meta_loss.item():.4f}")
