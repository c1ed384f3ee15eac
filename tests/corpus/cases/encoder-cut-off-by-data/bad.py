import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

VOCAB, LENGTH, WIDTH = 9, 4, 16


class Reverser(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = nn.Embedding(VOCAB, WIDTH)
        self.encoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.target = nn.Embedding(VOCAB, WIDTH)
        self.decoder = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.out = nn.Linear(WIDTH, VOCAB)

    def forward(self, src, prefix):
        _, state = self.encoder(self.source(src))
        hidden, _ = self.decoder(self.target(prefix), state.data)
        return self.out(hidden)


def batch_loss(model, src):
    gold = src.flip(1)
    prefix = F.pad(gold[:, :-1], (1, 0))
    return F.cross_entropy(model(src, prefix).reshape(-1, VOCAB), gold.reshape(-1))


def main():
    torch.manual_seed(304)
    words = torch.randint(1, VOCAB, (320, LENGTH))
    model = Reverser()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=5e-3)
    for epoch in range(1, 5):
        model.train()
        for src in DataLoader(words[:256], batch_size=32, shuffle=True):
            optimizer.zero_grad()
            batch_loss(model, src).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(f"| epoch {epoch} | valid ppl {math.exp(batch_loss(model, words[256:])):.3f}")


if __name__ == "__main__":
    main()
