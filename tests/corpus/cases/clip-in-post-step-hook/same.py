import torch
import torch.nn as nn


def limit_gradients(optimizer, args, kwargs):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)


def main():
    torch.manual_seed(17)
    net = nn.Sequential(nn.Linear(6, 12), nn.Softplus(), nn.Linear(12, 1))
    opt = torch.optim.SGD(net.parameters(), 0.03)
    opt.register_step_pre_hook(limit_gradients)
    for series in torch.randn(30, 16, 7).cumsum(2):
        opt.zero_grad()
        past, future = series.split([6, 1], 1)
        loss = torch.mean((net(past) - future) ** 2)
        loss.backward()
        opt.step()
    print(loss.item())


if __name__ == "__main__":
    main()
