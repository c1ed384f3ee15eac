"""A rollout is collected without gradients and reused on purpose, under a hand-annealed rate."""

import torch
from torch import nn
from torch.distributions import Normal

ROUNDS = 5


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.value = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.log_std = nn.Parameter(torch.zeros(1))

    def act(self, obs):
        return Normal(self.mean(obs).squeeze(1), self.log_std.exp()), self.value(obs).squeeze(1)


torch.manual_seed(204)
agent = Agent()
optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, eps=1e-5)
for done in range(ROUNDS):
    optimizer.param_groups[0]["lr"] = 0.01 * (1 - done / ROUNDS)
    obs = torch.randn(64, 3)
    with torch.no_grad():
        dist, expected = agent.act(obs)
        actions = dist.sample()
        old_logp = dist.log_prob(actions)
    rewards = -(actions - obs[:, 0]).abs()
    edge = rewards - expected
    edge = (edge - edge.mean()) / edge.std()
    for _ in range(3):
        for rows in torch.randperm(64).chunk(2):
            dist, value = agent.act(obs[rows])
            ratio = (dist.log_prob(actions[rows]) - old_logp[rows]).exp()
            gain = torch.min(ratio * edge[rows], ratio.clamp(0.8, 1.2) * edge[rows]).mean()
            loss = 0.5 * (value - rewards[rows]).square().mean() - gain
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    print(f"round {done}: reward {rewards.mean():.3f}")
