import copy

import torch
import torch.nn as nn


@torch.no_grad()
def bootstrap(frozen, r, s2):
    return r.unsqueeze(1) + 0.9 * frozen(s2).max(1, keepdim=True).values


def main():
    torch.manual_seed(13)
    qnet = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    frozen = copy.deepcopy(qnet)
    opt = torch.optim.Adam(qnet.parameters(), 5e-3)
    for t in range(36):
        s, a = torch.randn(16, 4), torch.randint(2, (16, 1))
        target = bootstrap(frozen, s.gather(1, a)[:, 0], s.roll(1, 1))
        loss = nn.HuberLoss()(qnet(s).gather(1, a), target)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if t % 9 == 8:
            frozen.load_state_dict(qnet.state_dict())
            print(t, loss.item())


if __name__ == "__main__":
    main()
