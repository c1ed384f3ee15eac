"""A plain training script for the benchmarks. It prints a line after each block of updates."""

import argparse

import torch
from torch import nn


def mlp(width: int) -> tuple[nn.Module, tuple[int, ...]]:
    layers = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(*layers), (64, 784)


def convolutional(width: int) -> tuple[nn.Module, tuple[int, ...]]:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        layers += nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 10)), (32, 3, 32, 32)


def transformer(width: int) -> tuple[nn.Module, tuple[int, ...]]:
    layers = [nn.TransformerEncoderLayer(width, 6, 4 * width, batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 10)), (4, 64, width)


MODELS = {build.__name__: build for build in (mlp, convolutional, transformer)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    for name in ("width", "updates", "block"):
        parser.add_argument(name, type=int)
    parser.add_argument("--loss-by-hand", action="store_true", help="which rounds differently")
    parser.add_argument("--batch", type=int, help="in place of the model's own batch size")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, shape = MODELS[args.model](args.width)
    model.to(args.device)
    shape = args.batch or shape[0], *shape[1:]
    batches = [
        (torch.randn(shape).to(args.device), torch.randint(10, shape[:1]).to(args.device))
        for _ in range(8)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    size = sum(parameter.numel() for parameter in model.parameters())
    for update in range(1, args.updates + 1):
        inputs, labels = batches[update % len(batches)]
        optimizer.zero_grad()
        logits = model(inputs)
        if args.loss_by_hand:
            loss = (logits.logsumexp(1) - logits[range(len(labels)), labels]).mean()
        else:
            loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if update % args.block == 0:
            print(f"{size:,} parameters, update {update}, loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
