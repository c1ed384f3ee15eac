import torch


def corpus(n):
    return (torch.randint(11, (n, 1)) + torch.arange(7)) % 11
