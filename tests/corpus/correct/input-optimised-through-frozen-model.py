"""Only the image is meant to learn, through a frozen network that stays in eval mode."""

import torch
from torch import nn


def gram(maps):
    flat = maps.flatten(2)
    return flat @ flat.transpose(1, 2) / flat.size(2)


torch.manual_seed(223)
features = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout2d(0.2))
features.eval().requires_grad_(False)
wanted = gram(features(torch.rand(1, 3, 10, 10).round()))
image = torch.rand(1, 3, 10, 10, requires_grad=True)
optimizer = torch.optim.Adam([image], lr=0.03)

for step in range(40):
    optimizer.zero_grad()
    style = nn.functional.mse_loss(gram(features(image)), wanted)
    (1e3 * style + 0.01 * image.diff(dim=-1).abs().mean()).backward()
    optimizer.step()
    with torch.no_grad():
        image.clamp_(0, 1)
    if step % 10 == 9:
        print(f"style loss {style.item():.2e}")
