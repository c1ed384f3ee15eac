import io
import time

import torch
from torch import nn


def architecture():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    return nn.Sequential(nn.Embedding(12, 8), block, nn.Flatten(), nn.Linear(40, 2))


def from_pretrained(blob):
    model = architecture()
    model.load_state_dict(torch.load(io.BytesIO(blob)))
    return model.eval()


def adapt(model, tokens, labels):
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for rows in torch.randint(len(tokens), (24, 16)):
        tick = time.perf_counter()
        logits = model(tokens[rows])
        nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        model.zero_grad()
        print(f"{len(rows) / (time.perf_counter() - tick):.0f} rows/s")


def main():
    torch.manual_seed(70)
    published = io.BytesIO()
    torch.save(architecture().state_dict(), published)
    tokens = torch.randint(12, (200, 5))
    labels = (tokens[:, 0] < 6).long()
    model = from_pretrained(published.getvalue())
    adapt(model, tokens[:150], labels[:150])
    model.train(False)
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(tokens[150:]), labels[150:])
    print(f"test loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
