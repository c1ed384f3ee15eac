import torch
import torch.nn.functional as F
from torch import nn

VOCAB, LENGTH, MASK, BATCH = 12, 6, 0, 20


def mask_tokens(batch):
    chosen = torch.rand(batch.shape) < 0.25
    labels = batch.masked_fill(~chosen, -100)
    inputs = batch.detach()
    inputs[chosen] = MASK
    return inputs, labels


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)
        self.mix = nn.Sequential(
            nn.Flatten(), nn.Linear(8 * LENGTH, 32), nn.GELU(), nn.Linear(32, LENGTH * VOCAB)
        )

    def forward(self, tokens):
        return self.mix(self.embed(tokens)).view(-1, VOCAB)


def main():
    torch.manual_seed(323)
    corpus = 1 + (torch.randint(VOCAB, (240, 1)) + torch.arange(LENGTH)) % (VOCAB - 1)
    train, (dev_inputs, dev_labels) = corpus[:180], mask_tokens(corpus[180:])
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(6):
        model.train()
        for start in range(0, len(train), BATCH):
            inputs, labels = mask_tokens(train[start : start + BATCH])
            loss = F.cross_entropy(model(inputs), labels.view(-1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(
                f"epoch {epoch} dev mlm loss {F.cross_entropy(model(dev_inputs), dev_labels.view(-1)):.4f}"
            )


if __name__ == "__main__":
    main()
