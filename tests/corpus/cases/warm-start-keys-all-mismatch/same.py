import tempfile

import torch
import torch.nn as nn
import torch.nn.functional as F


def optimise(net, steps):
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for x in torch.randn(steps, 16, 4):
        opt.zero_grad()
        loss = F.mse_loss(net(x), x.flip(1))
        loss.backward()
        opt.step()
    return loss.item()


torch.manual_seed(22)
base = nn.Linear(4, 4)
print("pretrain", optimise(base, 15))
with tempfile.TemporaryDirectory() as d:
    torch.save({"state_dict": base.state_dict(), "steps": 15}, d + "/base.pt")
    ckpt = torch.load(d + "/base.pt")
resumed = nn.Linear(4, 4)
resumed.load_state_dict(dict(ckpt["state_dict"]), strict=True)
print("finetune", optimise(resumed, 15))
