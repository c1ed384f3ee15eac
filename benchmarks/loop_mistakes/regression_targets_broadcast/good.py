import argparse

import torch
from torch import nn


def main(args):
    torch.manual_seed(args.seed)
    X = torch.randn(120, 5)
    y = X @ torch.randn(5) + 0.1 * torch.randn(120)
    X_train, y_train, X_test, y_test = X[:90], y[:90], X[90:], y[90:]
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    loss_fn = nn.MSELoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for epoch in range(args.epochs):
        y_pred = model(X_train)
        loss = loss_fn(y_pred.squeeze(1), y_train)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if epoch % 5 == 4:
            with torch.inference_mode():
                test_loss = loss_fn(model(X_test).squeeze(1), y_test)
            print(f"epoch {epoch} loss {loss.item():.4f} test loss {test_loss.item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=12)
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--epochs", type=int, default=20)
    main(parser.parse_args())
