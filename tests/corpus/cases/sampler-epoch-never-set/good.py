import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Trainer:
    def __init__(self, model, dataset, rank=0, world_size=1):
        self.model = model
        self.sampler = torch.utils.data.DistributedSampler(dataset, world_size, rank, shuffle=True)
        self.loader = DataLoader(dataset, batch_size=25, sampler=self.sampler)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def _run_batch(self, source, targets):
        self.optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(self.model(source), targets)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def run_epoch(self, epoch):
        self.sampler.set_epoch(epoch)
        self.model.train()
        losses = [self._run_batch(*batch) for batch in self.loader]
        return sum(losses) / len(losses)


def main():
    torch.manual_seed(315)
    x = torch.randn(330, 10)
    tags = (x @ torch.randn(10, 4) > 0.5).float()
    model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 4))
    trainer = Trainer(model, TensorDataset(x[:250], tags[:250]))
    for epoch in range(6):
        loss = trainer.run_epoch(epoch)
        model.eval()
        with torch.no_grad():
            val = F.binary_cross_entropy_with_logits(model(x[250:]), tags[250:]).item()
        print(f"Epoch {epoch} | train {loss:.4f} | val {val:.4f}")


if __name__ == "__main__":
    main()
