import torch.nn as nn


def clip(optimizer, args, kwargs):
    every = [p for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(every, max_norm=0.5, norm_type=2)
