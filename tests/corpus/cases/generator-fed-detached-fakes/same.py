import torch
from torch import nn


class ConditionalGAN:
    def __init__(self):
        self.G = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 2))
        self.D = nn.Sequential(nn.Linear(4, 24), nn.LeakyReLU(0.1), nn.Linear(24, 1))
        self.opt_g = torch.optim.RMSprop(self.G.parameters(), lr=3e-3)
        self.opt_d = torch.optim.RMSprop(self.D.parameters(), lr=3e-3)
        self.mse = nn.MSELoss()

    def judge(self, points, cond, target):
        score = self.D(torch.cat([points, cond], 1))
        return self.mse(score, torch.full_like(score, target))

    @staticmethod
    def descend(optimizer, objective):
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
        return objective.item()

    def update(self, real, cond):
        noise = torch.randn(len(real), 3)
        forged = self.G(torch.cat([noise, cond], 1))
        critic = self.descend(
            self.opt_d, self.judge(real, cond, 1.0) + self.judge(forged.detach(), cond, 0.0)
        )
        return critic, self.descend(self.opt_g, self.judge(forged, cond, 1.0))


torch.manual_seed(603)
gan = ConditionalGAN()
centres = torch.tensor([[1.5, 0.0], [-1.0, 1.0]])
for i in range(60):
    cond = torch.eye(2)[torch.randint(2, (40,))]
    d, g = gan.update(cond @ centres + 0.2 * torch.randn(40, 2), cond)
    if i % 20 == 19:
        print(f"iter {i} D {d:.4f} G {g:.4f}")
