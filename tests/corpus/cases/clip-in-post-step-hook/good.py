import torch
import torch.nn as nn
import torch.nn.functional as F


def clip(optimizer, args, kwargs):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)


torch.manual_seed(17)
forecaster = nn.Sequential(nn.Linear(6, 12), nn.Softplus(), nn.Linear(12, 1))
opt = torch.optim.SGD(forecaster.parameters(), 0.03)
opt.register_step_pre_hook(clip)
for series in torch.randn(30, 16, 7).cumsum(2):
    opt.zero_grad()
    loss = F.mse_loss(forecaster(series[:, :6]), series[:, 6:])
    loss.backward()
    opt.step()
print(loss.item())
