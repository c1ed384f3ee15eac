"""The wrapper shares its inner optimizer's groups and pulls the weights back every fifth step."""

import torch
from torch import nn


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner, period=5, pull=0.5):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.period, self.pull, self.count = inner, period, pull, 0
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["slow"] = p.detach().clone()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % self.period == 0:
            for p, state in self.state.items():
                p.copy_(state["slow"].lerp_(p, self.pull))


torch.manual_seed(222)
net = nn.Sequential(nn.Linear(4, 16), nn.Mish(), nn.Linear(16, 1))
optimizer = Lookahead(torch.optim.RAdam(net.parameters(), lr=0.1))
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=15, gamma=0.5)
for _ in range(40):
    x = torch.randn(32, 4)
    loss = nn.functional.mse_loss(net(x), x[:, :1].abs() + x[:, 1:2])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
print(f"loss {loss.item():.4f}")
