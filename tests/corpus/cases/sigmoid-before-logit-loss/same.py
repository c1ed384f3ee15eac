from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Config:
    features: int = 12
    tags: int = 5
    steps: int = 40
    lr: float = 0.02


class TagModel(nn.Module):
    def __init__(self, settings: Config) -> None:
        super().__init__()
        self.hidden = nn.Linear(settings.features, 24)
        self.out = nn.Linear(24, settings.tags)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.gelu(self.hidden(x)))


def objective(output: Tensor, tags: Tensor) -> Tensor:
    return (F.softplus(output) - tags * output).mean()


def run(settings: Config) -> None:
    torch.manual_seed(8)
    docs = torch.randn(400, settings.features)
    tags = (docs @ torch.randn(settings.features, settings.tags) > 1.0).float()
    tagger = TagModel(settings)
    opt = torch.optim.AdamW(tagger.parameters(), lr=settings.lr)
    for _ in range(settings.steps):
        rows = torch.randint(0, 320, (32,))
        objective(tagger(docs[rows]), tags[rows]).backward()
        opt.step()
        opt.zero_grad(set_to_none=True)
    tagger.eval()
    with torch.inference_mode():
        print(f"held-out loss {objective(tagger(docs[320:]), tags[320:]):.4f}")


if __name__ == "__main__":
    run(Config())
