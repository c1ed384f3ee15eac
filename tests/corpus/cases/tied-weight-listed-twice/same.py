import torch
import torch.nn as nn
import torch.nn.functional as F


def corpus(n):
    return (torch.randint(11, (n, 1)) + torch.arange(7)) % 11


torch.manual_seed(6)
table, rnn, projection = nn.Embedding(11, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 11)
projection.weight = table.weight
params = list(nn.ModuleList([table, rnn, projection]).parameters())
opt = torch.optim.SGD(params, lr=0.3)
for _n in range(20):
    seq = corpus(8)
    logits = projection(rnn(table(seq[:, :-1]))[0])
    loss = F.cross_entropy(logits.transpose(1, 2), seq[:, 1:])
    loss.backward()
    opt.step()
    opt.zero_grad()
print("ppl", loss.exp().item())
