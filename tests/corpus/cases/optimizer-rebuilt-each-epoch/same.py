import datetime
import functools

import torch


class RatingRun:
    def __init__(self, users=20, items=15, rank=4):
        truth = torch.randn(users, 2) @ torch.randn(2, items)
        self.pairs = torch.cartesian_prod(torch.arange(users), torch.arange(items))
        self.ratings = truth.flatten()
        self.user = torch.nn.Embedding(users, rank)
        self.item = torch.nn.Embedding(items, rank)

    @functools.cached_property
    def optimizer(self):
        return torch.optim.Adam([self.user.weight, self.item.weight], lr=0.08)

    def error(self, rows):
        who, what = self.pairs[rows].unbind(1)
        guess = (self.user(who) * self.item(what)).sum(1)
        return torch.nn.functional.mse_loss(guess, self.ratings[rows])

    def epoch(self):
        optimizer = self.optimizer
        total = 0.0
        for rows in torch.randperm(len(self.pairs)).split(50):
            optimizer.zero_grad()
            loss = self.error(rows)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        return total / len(self.pairs)


if __name__ == "__main__":
    torch.manual_seed(33)
    experiment = RatingRun()
    print("started", datetime.datetime.now().isoformat())
    for _ in range(8):
        print(f"training MSE {experiment.epoch():.4f}")
