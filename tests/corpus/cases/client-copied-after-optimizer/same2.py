import time

import torch
import torch.nn as nn
import torch.nn.functional as F
from parts import local_update

started = time.perf_counter()
torch.manual_seed(4)
server = nn.Linear(5, 1)
sites = [torch.randn(32, 5) + shift for shift in (-0.3, 0.3)]
for rnd in range(4):
    states = [local_update(server, x, x[:, :1] * 2) for x in sites]
    server.load_state_dict({k: (states[0][k] + states[1][k]) / 2 for k in states[0]})
    with torch.no_grad():
        print(rnd, F.mse_loss(server(sites[0]), sites[0][:, :1] * 2).item())
print(f"took {time.perf_counter() - started:.3f}s")
