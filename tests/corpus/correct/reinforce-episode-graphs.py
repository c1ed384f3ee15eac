"""Each action's graph must be kept until its episode ends, and the loss may well be negative."""

import torch
from torch import nn
from torch.distributions import Categorical


def play(policy, horizon=10):
    log_probs, rewards = [], []
    for _ in range(horizon):
        cue = torch.randn(3)
        choice = Categorical(probs=policy(cue))
        action = choice.sample()
        log_probs.append(choice.log_prob(action))
        rewards.append(float(action == cue.argmax()))
    return torch.stack(log_probs), torch.tensor(rewards)


def main():
    torch.manual_seed(203)
    policy = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 3), nn.Softmax(dim=-1))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.03)
    baseline = 0.3
    for _ in range(25):
        log_probs, rewards = play(policy)
        optimizer.zero_grad()
        (-log_probs * (rewards - baseline)).sum().backward()
        optimizer.step()
        baseline += 0.1 * (rewards.mean().item() - baseline)
    print(f"running reward {baseline:.3f}")


if __name__ == "__main__":
    main()
