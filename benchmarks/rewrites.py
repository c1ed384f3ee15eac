"""A plain training script whose flags rewrite it harmlessly, plant a change in it, or both."""

import argparse
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MODELS = ("mlp", "convolutional", "transformer")
REWRITES = ("layer", "loss", "micro-batches", "fused")  # these only round differently
CHANGES = ("gradient", "activation", "late-term", "decay")
WIDTH, ROWS = 16, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--updates", type=int, default=12)
parser.add_argument("--rewrite", choices=REWRITES)
parser.add_argument("--change", choices=CHANGES)
parser.add_argument("--size", type=float, default=0.5, help="of the change, relative")


class Net(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args = args
        self.body: nn.Module
        if args.model == "mlp":
            self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU())
        elif args.model == "convolutional":
            self.body = nn.Sequential(
                *(nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.ReLU()),
                *(nn.MaxPool2d(3), nn.Flatten()),
            )
        else:
            attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
            self.body = nn.Sequential(attention, nn.Flatten(), nn.Linear(64, WIDTH))
        self.hidden, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, inputs: Tensor) -> Tensor:
        args, features = self.args, self.body(inputs)
        if args.change == "gradient":  # the values stay as they are
            features = features + args.size * (features.detach() - features)
        if args.rewrite == "layer":
            hidden = (features[:, None] * self.hidden.weight).sum(-1) + self.hidden.bias
        else:
            hidden = self.hidden(features)
        slope = args.size if args.change == "activation" else 0.0
        logits: Tensor = self.head(F.leaky_relu(hidden, slope))
        return logits.float()


def loss_of(logits: Tensor, labels: Tensor, by_hand: bool) -> Tensor:
    if by_hand:
        return (logits.exp().sum(1).log() - logits[range(len(labels)), labels]).mean()
    return F.cross_entropy(logits, labels)


def main() -> None:
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    inputs = torch.randn(8 * ROWS, 8, 8)
    labels = inputs[:, :4].sum(2).argmax(1)
    model = Net(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=args.rewrite == "fused")
    parts = 4 if args.rewrite == "micro-batches" else 1
    for update in range(args.updates):
        optimizer.zero_grad()
        for rows in torch.randint(len(inputs), (ROWS,)).chunk(parts):
            with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
                loss = loss_of(model(inputs[rows]), labels[rows], args.rewrite == "loss")
            if args.change == "late-term":  # far below rounding at first
                ramp = math.exp(3 * min(update - args.updates / 2, 0))
                loss = loss + args.size * ramp * model.head.weight.square().sum()
            (loss / parts).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if args.change == "decay":
            model.hidden.weight.data.mul_(1 - 0.1 * args.size)
    model.eval()
    with torch.no_grad():
        print(f"loss {F.cross_entropy(model(inputs), labels).item():.4f}")
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
