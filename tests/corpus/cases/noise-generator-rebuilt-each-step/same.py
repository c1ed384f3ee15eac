import torch
import torch.nn as nn
import torch.nn.functional as F


def q_sample(x0, gen):
    eps = torch.randn(x0.shape, generator=gen)
    t = torch.rand(len(x0), 1, generator=gen)
    noisy = torch.addcmul((1 - t).sqrt() * x0, t.sqrt(), eps)
    return torch.hstack([noisy, t]), eps


torch.manual_seed(16)
gen = torch.Generator().manual_seed(99)
eps_model = nn.Sequential(nn.Linear(3, 24), nn.SiLU(), nn.Linear(24, 2))
opt = torch.optim.Adam(eps_model.parameters(), 0.01)
for _n in range(40):
    inp, eps = q_sample(F.normalize(torch.randn(32, 2)), gen)
    opt.zero_grad()
    loss = F.mse_loss(eps_model(inp), eps)
    loss.backward()
    opt.step()
print({"loss": loss.item()})
