import torch
import torch.nn as nn
import torch.nn.functional as F


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head = nn.Linear(4, 24), nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        h = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2)
        return self.head(h.mean(1))[:, 0]


torch.manual_seed(15)
net, val = Attend(), torch.randn(20, 5, 4)
opt = torch.optim.SGD(net.parameters(), 0.05)
for step in range(1, 25):
    x = torch.randn(8, 5, 4)
    F.mse_loss(net(x), x[..., 0].amax(1)).backward()
    opt.step()
    opt.zero_grad()
    if step % 8 == 0:
        net.eval()
        with torch.no_grad():
            print(step, F.mse_loss(net(val), val[..., 0].amax(1)).item())
        net.train()
