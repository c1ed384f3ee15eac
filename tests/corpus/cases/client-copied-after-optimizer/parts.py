import copy

import torch
import torch.nn.functional as F


def local_update(server, x, y):
    local = copy.deepcopy(server)
    opt = torch.optim.SGD(local.parameters(), lr=0.1)
    for xb, yb in ((x[k : k + 8], y[k : k + 8]) for k in range(0, len(x), 8)):
        opt.zero_grad()
        F.mse_loss(local(xb), yb).backward()
        opt.step()
    return local.state_dict()
