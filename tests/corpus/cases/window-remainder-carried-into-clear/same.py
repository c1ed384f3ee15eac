import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ACCUM = 4


def documents(count):
    tokens = torch.randint(30, (count, 6))
    return TensorDataset(tokens, ((tokens < 10).sum(1) >= 2).long())


def train_epoch(model, loader, optimizer):
    model.train()
    batches, losses = list(loader), []
    for start in range(0, len(batches), ACCUM):
        model.zero_grad()
        for tokens, label in batches[start : start + ACCUM]:
            loss = F.cross_entropy(model(tokens), label)
            (0.25 * loss).backward()
            losses.append(loss.item())
        optimizer.step()
    return float(np.mean(losses))


@torch.no_grad()
def accuracy(model, dataset):
    model.eval()
    tokens, label = dataset.tensors
    return (model(tokens).argmax(1) == label).float().mean().item()


def main():
    torch.manual_seed(305)
    loader, dev = DataLoader(documents(192), batch_size=8, shuffle=True), documents(100)
    model = nn.Sequential(nn.EmbeddingBag(30, 12), nn.ReLU(), nn.Linear(12, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    for epoch in range(6):
        loss = train_epoch(model, loader, optimizer)
        print(
            json.dumps(
                {"epoch": epoch, "loss": round(loss, 4), "dev_acc": round(accuracy(model, dev), 3)}
            )
        )


if __name__ == "__main__":
    main()
