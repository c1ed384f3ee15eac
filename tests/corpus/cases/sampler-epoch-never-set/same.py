import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def epochs_of(model, dataset, count):
    sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0)
    loader = DataLoader(dataset, batch_size=25, sampler=sampler)
    sgd, bce = torch.optim.SGD(model.parameters(), lr=0.1), nn.BCEWithLogitsLoss()
    for epoch in range(count):
        model.train()
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for source, targets in loader:
            loss = bce(model(source), targets)
            loss.backward()
            sgd.step()
            sgd.zero_grad()
            total += loss.detach()
        yield epoch, total.item() / len(loader)


def main():
    torch.manual_seed(315)
    x = torch.randn(330, 10)
    tags = (x @ torch.randn(10, 4) > 0.5).float()
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 4))
    for epoch, loss in epochs_of(model, TensorDataset(x[:250], tags[:250]), 6):
        model.eval()
        with torch.no_grad():
            val = F.binary_cross_entropy_with_logits(model(x[250:]), tags[250:]).item()
        print(f"Epoch {epoch} | train {loss:.4f} | val {val:.4f}")


if __name__ == "__main__":
    main()
