import copy
import tempfile
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from parts import blend

started = time.perf_counter()
torch.manual_seed(25)
live = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
shadow = copy.deepcopy(live).requires_grad_(False)
opt = torch.optim.SGD(live.parameters(), 0.1)
for x in torch.randn(30, 12, 4):
    loss = F.mse_loss(live(x), x[:, 2:])
    loss.backward()
    opt.step()
    opt.zero_grad()
    blend(shadow, live)
with tempfile.TemporaryDirectory() as out:
    torch.save(shadow.state_dict(), f"{out}/export.pt")
print(loss.item())
print(f"took {time.perf_counter() - started:.3f}s")
