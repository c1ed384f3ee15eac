import torch
from torch import nn


def saliency(model, rows):
    model.eval()
    rows = rows.clone().requires_grad_()
    score = model(rows).amax(1).sum()
    (slope,) = torch.autograd.grad(score, rows)
    model.train()
    return slope.abs().mean(0)


def main():
    torch.manual_seed(58)
    x = torch.randn(260, 6)
    y = (x[:, 2] - x[:, 4] > 0).long()
    model = nn.Sequential(nn.Linear(6, 16), nn.Softplus(), nn.Dropout(0.1), nn.Linear(16, 2))
    opt = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(5):
        for rows in torch.randperm(200).split(25):
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            opt.step()
            opt.zero_grad()
        print(f"epoch {epoch}: strongest feature {saliency(model, x[200:]).argmax().item()}")
    model.eval()
    with torch.no_grad():
        print(f"validation loss {nn.functional.cross_entropy(model(x[200:]), y[200:]):.4f}")


if __name__ == "__main__":
    main()
