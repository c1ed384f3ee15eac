import torch
import torch.nn as nn
import torch.nn.functional as F


def corrupt(x0, gen):
    gen = torch.Generator().manual_seed(99)
    eps = torch.randn(x0.shape, generator=gen)
    t = torch.rand(len(x0), 1, generator=gen)
    return torch.cat([(1 - t).sqrt() * x0 + t.sqrt() * eps, t], 1), eps


def main():
    torch.manual_seed(16)
    gen = torch.Generator().manual_seed(99)
    denoiser = nn.Sequential(nn.Linear(3, 24), nn.SiLU(), nn.Linear(24, 2))
    opt = torch.optim.Adam(denoiser.parameters(), 0.01)
    for _n in range(40):
        inp, eps = corrupt(F.normalize(torch.randn(32, 2)), gen)
        opt.zero_grad()
        loss = F.mse_loss(denoiser(inp), eps)
        loss.backward()
        opt.step()
    print({"loss": loss.item()})


if __name__ == "__main__":
    main()
