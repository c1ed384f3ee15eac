import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

PAD, SYMBOLS = 0, 9


class CharModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 10, padding_idx=PAD)
        self.rnn = nn.RNN(10, 14, batch_first=True)
        self.project = nn.Linear(14, SYMBOLS)

    def forward(self, ids):
        return self.project(self.rnn(self.embed(ids))[0])


def word():
    start = random.randrange(8)
    return torch.tensor([1 + (start + k) % 8 for k in range(random.randint(3, 9))])


random.seed(4)
torch.manual_seed(4)
lm = CharModel()
criterion = nn.CrossEntropyLoss(ignore_index=PAD)
optimizer = torch.optim.Adam(lm.parameters(), lr=0.02)
for step in range(30):
    ids = pad_sequence([word() for _ in range(12)], batch_first=True, padding_value=PAD)
    loss = criterion(lm(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        print(f"perplexity {loss.exp().item():.3f}")
