import torch


@torch.no_grad()
def td_target(frozen, r, s2):
    return torch.add(r[:, None], frozen(s2).amax(1, keepdim=True), alpha=0.9)
