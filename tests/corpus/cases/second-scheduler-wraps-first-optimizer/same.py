import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Experiment:
    def __init__(self):
        self.enc = nn.Sequential(nn.Linear(12, 16), nn.ELU(), nn.Linear(16, 3))
        self.dec = nn.Sequential(nn.Linear(3, 16), nn.ELU(), nn.Linear(16, 12))
        rates = [(self.enc, 1e-2), (self.dec, 2e-2)]
        self.optimizers = [torch.optim.Adam(net.parameters(), lr=lr) for net, lr in rates]
        self.schedules = [torch.optim.lr_scheduler.StepLR(opt, 1, 0.7) for opt in self.optimizers]

    def reconstruction(self, x):
        return F.mse_loss(self.dec(self.enc(x)), x)

    def train_epoch(self, loader):
        for x in loader:
            self.reconstruction(x).backward()
            for opt in self.optimizers:
                opt.step()
                opt.zero_grad()
        for schedule in self.schedules:
            schedule.step()


def main():
    torch.manual_seed(307)
    spectra = torch.randn(320, 3) @ torch.randn(3, 12) + 0.1 * torch.randn(320, 12)
    loader = DataLoader(spectra[:256], batch_size=32, shuffle=True)
    run = Experiment()
    for epoch in range(6):
        run.train_epoch(loader)
        with torch.no_grad():
            print("epoch %d test mse %.4f" % (epoch, run.reconstruction(spectra[256:])))


if __name__ == "__main__":
    main()
