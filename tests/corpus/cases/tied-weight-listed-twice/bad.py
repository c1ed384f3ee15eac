import torch
import torch.nn as nn
import torch.nn.functional as F


def corpus(n):
    return (torch.randint(11, (n, 1)) + torch.arange(7)) % 11


def main():
    torch.manual_seed(6)
    emb, rnn, out = nn.Embedding(11, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 11)
    out.weight = emb.weight
    params = list(emb.parameters()) + list(rnn.parameters()) + list(out.parameters())
    opt = torch.optim.SGD(params, lr=0.3)
    for _n in range(20):
        seq = corpus(8)
        logits = out(rnn(emb(seq[:, :-1]))[0])
        loss = F.cross_entropy(logits.flatten(0, 1), seq[:, 1:].flatten())
        loss.backward()
        opt.step()
        opt.zero_grad()
    print("ppl", loss.exp().item())


if __name__ == "__main__":
    main()
