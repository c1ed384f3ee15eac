import json

import torch
from torch import nn

CONFIG = {
    "seed": 52,
    "steps": 40,
    "optimizer": {"type": "Adam", "args": {"lr": 0.02, "weight_decay": 0.1}},
}


def build(spec, model):
    return getattr(torch.optim, spec["type"])(model.parameters(), **spec["args"])


def main(config):
    torch.manual_seed(config["seed"])
    signals = torch.randn(260, 3) @ torch.randn(3, 12)
    autoencoder = nn.Sequential(nn.Linear(12, 4), nn.Linear(4, 12))
    optimizer = build(config["optimizer"], autoencoder)
    for step in range(config["steps"]):
        batch = signals[torch.randint(200, (20,))]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(autoencoder(batch), batch)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(json.dumps({"step": step, "loss": round(loss.item(), 4)}))
    with torch.no_grad():
        error = nn.functional.mse_loss(autoencoder(signals[200:]), signals[200:])
    print(f"reconstruction error {error.item():.4f}")


if __name__ == "__main__":
    main(CONFIG)
