import torch.nn as nn
import torch.nn.functional as F


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head = nn.Linear(4, 24), nn.Linear(8, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).split(8, dim=2)
        h = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2 if self.training else 0.0)
        return self.head(h.mean(1))[:, 0]
