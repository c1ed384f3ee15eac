import torch


def corrupt(x0, gen):
    eps = torch.randn(x0.shape, generator=gen)
    t = torch.rand(len(x0), 1, generator=gen)
    return torch.cat([(1 - t).sqrt() * x0 + t.sqrt() * eps, t], 1), eps
