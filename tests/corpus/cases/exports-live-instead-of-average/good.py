import copy
import tempfile

import torch
import torch.nn as nn
import torch.nn.functional as F


@torch.no_grad()
def blend(shadow, live):
    for s, p in zip(shadow.parameters(), live.parameters(), strict=False):
        s.mul_(0.9).add_(p, alpha=0.1)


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
