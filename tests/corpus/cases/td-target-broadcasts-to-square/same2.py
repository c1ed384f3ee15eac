import copy
import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from parts import td_target

started = time.perf_counter()
torch.manual_seed(13)
q = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
frozen = copy.deepcopy(q)
opt = torch.optim.Adam(q.parameters(), 5e-3)
for t in range(36):
    s, a = torch.randn(16, 4), torch.randint(2, (16, 1))
    target = td_target(frozen, s.gather(1, a)[:, 0], s.roll(1, 1))
    loss = F.smooth_l1_loss(q(s).gather(1, a), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
    if t % 9 == 8:
        frozen.load_state_dict(q.state_dict())
        print(t, loss.item())
print(f"took {time.perf_counter() - started:.3f}s")
