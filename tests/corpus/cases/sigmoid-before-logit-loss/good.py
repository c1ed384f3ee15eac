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


class Tagger(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.hidden = nn.Linear(cfg.features, 24)
        self.out = nn.Linear(24, cfg.tags)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.gelu(self.hidden(x)))


def objective(output: Tensor, tags: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(output, tags)


def run(cfg: Config) -> None:
    torch.manual_seed(8)
    docs = torch.randn(400, cfg.features)
    tags = (docs @ torch.randn(cfg.features, cfg.tags) > 1.0).float()
    tagger = Tagger(cfg)
    opt = torch.optim.AdamW(tagger.parameters(), lr=cfg.lr)
    for _ in range(cfg.steps):
        rows = torch.randint(0, 320, (32,))
        objective(tagger(docs[rows]), tags[rows]).backward()
        opt.step()
        opt.zero_grad(set_to_none=True)
    tagger.eval()
    with torch.inference_mode():
        print(f"held-out loss {objective(tagger(docs[320:]), tags[320:]):.4f}")


if __name__ == "__main__":
    run(Config())
