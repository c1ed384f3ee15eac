"""The attack needs input gradients in eval mode, and what it leaves on the weights is cleared."""

import torch
import torch.nn.functional as F
from torch import nn


def attack(model, x, y, radius=0.15):
    was_training = model.training
    model.eval()
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        F.cross_entropy(model(x + delta), y).backward()
        delta.data = (delta.data + 0.1 * delta.grad.sign()).clamp(-radius, radius)
        delta.grad.zero_()
    model.train(was_training)
    return x + delta.detach()


torch.manual_seed(206)
xs = torch.randn(260, 5)
ys = (xs[:, 0] + xs[:, 1] > 0).long()
net = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
for epoch in range(3):
    net.train()
    for rows in torch.randperm(200).split(25):
        hard = attack(net, xs[rows], ys[rows])
        opt.zero_grad()
        F.cross_entropy(net(hard), ys[rows]).backward()
        opt.step()
    net.eval()
    hard = attack(net, xs[200:], ys[200:])
    with torch.no_grad():
        print(f"{epoch}: robust accuracy {(net(hard).argmax(1) == ys[200:]).float().mean():.3f}")
