import copy

import torch
import torch.nn as nn
import torch.nn.functional as F


def local_update(server, x, y):
    local = copy.deepcopy(server)
    opt = torch.optim.SGD(server.parameters(), lr=0.1)
    for xb, yb in zip(x.split(8), y.split(8), strict=False):
        local.zero_grad()
        F.mse_loss(local(xb), yb).backward()
        opt.step()
    return local.state_dict()


def main():
    torch.manual_seed(4)
    server = nn.Linear(5, 1)
    sites = [torch.randn(32, 5) + shift for shift in (-0.3, 0.3)]
    for rnd in range(4):
        states = [local_update(server, x, x[:, :1] * 2) for x in sites]
        server.load_state_dict({k: (states[0][k] + states[1][k]) / 2 for k in states[0]})
        with torch.no_grad():
            print(rnd, F.mse_loss(server(sites[0]), sites[0][:, :1] * 2).item())


if __name__ == "__main__":
    main()
