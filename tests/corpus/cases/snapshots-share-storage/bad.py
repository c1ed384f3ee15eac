import os
import tempfile

import torch
from torch import nn

CYCLE = 12


def snapshot(module):
    return {key: value.detach().cpu() for key, value in module.state_dict().items()}


def train(path):
    torch.manual_seed(83)
    x = torch.randn(240, 5)
    y = (x[:, :2].norm(dim=1) > 1.1).long()
    net = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 2))
    opt = torch.optim.SGD(net.parameters(), lr=0.3, momentum=0.8)
    cycles = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=CYCLE)
    members = []
    for step in range(1, 4 * CYCLE + 1):
        rows = torch.randint(240, (30,))
        opt.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        opt.step()
        cycles.step()
        if step % CYCLE == 0:
            members.append(snapshot(net))
    torch.save(members, path)
    print(f"snapshots saved {len(members)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(os.path.join(folder, "snapshots.pt"))
