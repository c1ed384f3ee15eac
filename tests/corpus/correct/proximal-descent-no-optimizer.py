"""Weights are updated and shrunk by hand, so useless ones rightly stay at exactly zero."""

import torch

RATE, SPARSITY = 0.1, 0.2


def shrink(values, amount):
    return values.sign() * (values.abs() - amount).clamp_min(0)


torch.manual_seed(210)
design = torch.randn(100, 12)
response = 2 * design[:, 0] - design[:, 5] + 0.5 + 0.1 * torch.randn(100)
coef = torch.zeros(12, requires_grad=True)
intercept = torch.zeros((), requires_grad=True)

for sweep in range(40):
    misfit = (design @ coef + intercept - response).square().mean()
    misfit.backward()
    with torch.no_grad():
        coef.copy_(shrink(coef - RATE * coef.grad, RATE * SPARSITY))
        intercept -= RATE * intercept.grad
    coef.grad.zero_()
    intercept.grad.zero_()
    if sweep % 10 == 9:
        print(f"misfit {misfit.item():.4f} with {coef.count_nonzero().item()} coefficients")
