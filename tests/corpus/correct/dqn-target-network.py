"""The target network is synced outside any optimizer, and learning waits for the replay buffer."""

import collections
import copy
import random

import torch
from torch import nn


class Corridor:
    position = 0

    def observe(self):
        return torch.eye(5)[self.position]

    def step(self, action):
        self.position = max(0, self.position + 2 * action - 1)
        done = self.position == 4
        if done:
            self.position = 0
        return self.observe(), torch.tensor(float(done))


random.seed(202)
torch.manual_seed(202)
env, replay = Corridor(), collections.deque(maxlen=200)
online = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 2))
target = copy.deepcopy(online).eval()
optimizer = torch.optim.AdamW(online.parameters(), lr=0.01, amsgrad=True)

for frame in range(140):
    state = env.observe()
    with torch.no_grad():
        action = random.randrange(2) if random.random() < 0.7 else online(state).argmax().item()
    replay.append((state, torch.tensor([action]), *env.step(action)))
    if frame < 60 or frame % 2:
        continue
    s, a, after, won = map(torch.stack, zip(*random.sample(replay, 24), strict=True))
    with torch.no_grad():
        wanted = won + 0.9 * (1 - won) * target(after).amax(1)
    loss = nn.functional.smooth_l1_loss(online(s).gather(1, a).squeeze(1), wanted)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(online.parameters(), 1.0)
    optimizer.step()
    if frame % 20 == 0:
        target.load_state_dict(online.state_dict())
print(f"TD loss {loss.item():.4f}")
