import torch
from torch import nn, optim

VOCAB, LENGTH, HIDDEN = 7, 4, 16
torch.manual_seed(14)

encoder = nn.ModuleDict({"emb": nn.Embedding(VOCAB, HIDDEN), "rnn": nn.GRU(HIDDEN, HIDDEN)})
decoder = nn.ModuleDict({"cell": nn.GRUCell(HIDDEN, HIDDEN), "out": nn.Linear(HIDDEN, VOCAB)})
enc_opt = optim.Adam(encoder.parameters(), lr=0.02)
dec_opt = optim.Adam(decoder.parameters(), lr=0.02)
criterion = nn.CrossEntropyLoss()


def train_pair(source, target):
    enc_opt.zero_grad()
    dec_opt.zero_grad()
    context = encoder["rnn"](encoder["emb"](source))[1][0]
    state, loss = context, 0
    for position in range(LENGTH):
        state = decoder["cell"](context, state)
        loss += criterion(decoder["out"](state), target[position])
    loss.backward()
    enc_opt.step()
    dec_opt.step()
    return loss.item() / LENGTH


for iteration in range(1, 31):
    tokens = torch.randint(VOCAB, (LENGTH, 32))
    per_token = train_pair(tokens, tokens.flip(0))
    if iteration % 10 == 0:
        print(f"token loss {per_token:.4f}")
