import copy

import torch
import torch.nn as nn
import torch.nn.functional as F


def fit_client(global_net, x, y):
    local = copy.deepcopy(global_net)
    opt = torch.optim.SGD(local.parameters(), lr=0.1)
    for xb, yb in zip(x.split(8), y.split(8), strict=False):
        local.zero_grad()
        F.mse_loss(local(xb), yb).backward()
        opt.step()
    return local.state_dict()


torch.manual_seed(4)
global_net = nn.Linear(5, 1)
sites = [torch.randn(32, 5) + shift for shift in (-0.3, 0.3)]
for rnd in range(4):
    states = [fit_client(global_net, x, x[:, :1] * 2) for x in sites]
    global_net.load_state_dict({k: torch.stack([s[k] for s in states]).mean(0) for k in states[0]})
    with torch.no_grad():
        print(rnd, F.mse_loss(global_net(sites[0]), sites[0][:, :1] * 2).item())
