import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from parts import corrupt

started = time.perf_counter()
torch.manual_seed(16)
gen = torch.Generator().manual_seed(99)
denoiser = nn.Sequential(nn.Linear(3, 24), nn.SiLU(), nn.Linear(24, 2))
opt = torch.optim.Adam(denoiser.parameters(), 0.01)
for _n in range(40):
    inp, eps = corrupt(F.normalize(torch.randn(32, 2)), gen)
    opt.zero_grad()
    loss = nn.MSELoss(reduction="none")(denoiser(inp), eps).mean(1).mean()
    loss.backward()
    opt.step()
print({"loss": loss.item()})
print(f"took {time.perf_counter() - started:.3f}s")
