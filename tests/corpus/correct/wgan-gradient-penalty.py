"""The penalty needs a gradient of a gradient, and the critic takes three updates per round."""

import torch
from torch import nn


def penalty(critic, real, fake):
    mix = torch.rand(len(real), 1)
    between = (mix * real + (1 - mix) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


torch.manual_seed(201)
artist = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
artist_opt = torch.optim.Adam(artist.parameters(), lr=0.01, betas=(0.0, 0.9))
critic_opt = torch.optim.Adam(critic.parameters(), lr=0.01, betas=(0.0, 0.9))

for _ in range(15):
    critic.requires_grad_(True)
    for _ in range(3):
        real = 1.5 + 0.4 * torch.randn(32, 2)
        fake = artist(torch.randn(32, 4)).detach()
        distance = critic(real).mean() - critic(fake).mean()
        critic_opt.zero_grad()
        (10 * penalty(critic, real, fake) - distance).backward()
        critic_opt.step()
    critic.requires_grad_(False)
    artist_opt.zero_grad()
    critic(artist(torch.randn(32, 4))).mean().neg().backward()
    artist_opt.step()
print(f"distance estimate {distance.item():.3f}")
