"""Tag each token of a sequence. Each batch is padded, and the activation has its own backward."""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

EPOCHS = 4
VOCABULARY, WIDTH = 12, 16
PAD, IGNORED = 0, -100


class Swish(torch.autograd.Function):
    """Saves memory: it keeps only its input, and computes the sigmoid again for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x: Tensor = ctx.saved_tensors[0]
        return gradient * x.sigmoid() * (1 + x * (-x).sigmoid())


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD)
        self.rnn = nn.RNN(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(Swish.apply(self.rnn(self.words(tokens))[0]))  # type: ignore[no-untyped-call]


def padded(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A token's tag says whether it is greater than the token before it."""
    tokens = pad_sequence(rows, batch_first=True, padding_value=PAD)
    tags = (tokens > F.pad(tokens[:, :-1], (1, 0))).long()
    return tokens, tags.masked_fill(tokens == PAD, IGNORED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = torch.device(parser.parse_args().device)

    # The data has a generator of its own, so that a new seed changes the run and not the task.
    generator = torch.Generator().manual_seed(9)
    lengths = torch.randint(6, 16, (160,), generator=generator).tolist()
    rows: Any = [torch.randint(1, VOCABULARY, (n,), generator=generator) for n in lengths]
    loader = torch.utils.data.DataLoader(rows[:96], 16, shuffle=True, collate_fn=padded)
    val_tokens, val_tags = (column.to(device) for column in padded(rows[96:]))

    torch.manual_seed(0)
    model = Tagger().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

    for epoch in range(1, EPOCHS + 1):
        model.train()
        for tokens, tags in loader:
            tokens, tags = tokens.to(device), tags.to(device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tags.flatten())
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            val_loss = F.cross_entropy(model(val_tokens).flatten(0, 1), val_tags.flatten()).item()
        print(f"epoch {epoch}  val {val_loss:.4f}")


if __name__ == "__main__":
    main()
