import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import ExponentialLR

SWITCH_AT = 3

torch.manual_seed(90)
angles = torch.rand(160, 1) * 6 - 3
heights = angles.sin() + 0.1 * torch.randn(160, 1)
curve = torch.nn.Sequential(torch.nn.Linear(1, 24), torch.nn.Tanh(), torch.nn.Linear(24, 1))

opt = torch.optim.Adam(curve.parameters(), lr=0.03)
sched = ExponentialLR(opt, gamma=0.8)

for epoch in range(9):
    if epoch == SWITCH_AT:
        opt = torch.optim.SGD(curve.parameters(), lr=0.05, momentum=0.7)
        sched = ExponentialLR(opt, gamma=0.8)
    order = torch.randperm(128)
    for k in range(0, 128, 16):
        rows = order[k : k + 16]
        opt.zero_grad()
        F.mse_loss(curve(angles[rows]), heights[rows]).backward()
        opt.step()
    sched.step()
    with torch.no_grad():
        held_out = F.mse_loss(curve(angles[128:]), heights[128:]).item()
    print(f"held-out MSE {held_out:.4f}")
