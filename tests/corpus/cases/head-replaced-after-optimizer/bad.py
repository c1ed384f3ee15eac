import logging
import sys

import torch
from torch import nn

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
LOG = logging.getLogger("finetune")


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(2))
        self.fc = nn.Linear(16, 100)

    def forward(self, wave):
        return self.fc(self.features(wave).flatten(1))


def prepare(classes):
    model = Backbone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model.fc = nn.Linear(model.fc.in_features, classes)
    return model, optimizer


def main():
    torch.manual_seed(27)
    kind = torch.randint(3, (300,))
    waves = torch.randn(300, 2, 12) + 0.6 * (kind - 1).view(-1, 1, 1)
    model, optimizer = prepare(classes=3)
    for step in range(40):
        window = slice(step % 10 * 24, step % 10 * 24 + 24)
        loss = nn.functional.cross_entropy(model(waves[window]), kind[window])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(waves[240:]), kind[240:])
    LOG.info("validation loss %.4f", loss.item())


if __name__ == "__main__":
    main()
