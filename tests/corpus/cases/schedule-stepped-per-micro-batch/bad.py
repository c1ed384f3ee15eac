import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR

hparams = {"updates": 24, "accumulate": 3, "micro": 8, "lr": 0.02}


def stream(count, size):
    for _ in range(count):
        tokens = torch.randint(10, (size, 6))
        yield {"input_ids": tokens, "labels": (tokens.sum(1) > 27).long()}


def main():
    torch.manual_seed(77)
    model = nn.Sequential(nn.EmbeddingBag(10, 12), nn.LayerNorm(12), nn.Linear(12, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=hparams["lr"])
    decay = LinearLR(optimizer, start_factor=1.0, end_factor=0.0, total_iters=hparams["updates"])
    batches = stream(hparams["updates"] * hparams["accumulate"], hparams["micro"])

    for seen, batch in enumerate(batches, start=1):
        loss = nn.functional.cross_entropy(model(batch["input_ids"]), batch["labels"])
        (loss / hparams["accumulate"]).backward()
        if seen % hparams["accumulate"] == 0:
            optimizer.step()
            optimizer.zero_grad()
        decay.step()

    model.eval()
    held = next(stream(1, 200))
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(held["input_ids"]), held["labels"])
    print(f"evaluation loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
