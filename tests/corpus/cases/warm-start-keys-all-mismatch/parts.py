import torch


def fit(net, steps):
    opt = torch.optim.SGD(net.parameters(), 0.1)
    for x in torch.randn(steps, 16, 4):
        opt.zero_grad()
        loss = (net(x) - x.flip(1)).pow(2).sum() / x.numel()
        loss.backward()
        opt.step()
    return loss.item()
