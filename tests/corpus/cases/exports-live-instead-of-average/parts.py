import torch


@torch.no_grad()
def blend(shadow, live):
    for s, p in zip(shadow.parameters(), live.parameters(), strict=False):
        s.lerp_(p, 0.1)
