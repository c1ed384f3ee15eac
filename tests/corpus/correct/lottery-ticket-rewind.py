import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(3)

from torch.nn.utils import prune

net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
for layer in net[::2]:
    prune.identity(layer, "weight")
init = {n: p.detach().clone() for n, p in net.named_parameters()}
for level in range(3):
    with torch.no_grad():
        for n, p in net.named_parameters():
            p.copy_(init[n])
    opt = torch.optim.Adam(net.parameters(), 0.02)
    for x in torch.randn(12, 16, 6):
        opt.zero_grad()
        loss = F.cross_entropy(net(x), x[:, :3].argmax(1))
        loss.backward()
        opt.step()
    print(level, loss.item())
    for layer in net[::2]:
        prune.l1_unstructured(layer, "weight", 0.3)
