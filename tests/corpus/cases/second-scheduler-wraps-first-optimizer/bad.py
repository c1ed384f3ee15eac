import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Experiment:
    def __init__(self):
        self.enc = nn.Sequential(nn.Linear(12, 16), nn.ELU(), nn.Linear(16, 3))
        self.dec = nn.Sequential(nn.Linear(3, 16), nn.ELU(), nn.Linear(16, 12))
        self.enc_opt = torch.optim.Adam(self.enc.parameters(), lr=1e-2)
        self.dec_opt = torch.optim.Adam(self.dec.parameters(), lr=2e-2)
        self.enc_sched = torch.optim.lr_scheduler.ExponentialLR(self.enc_opt, gamma=0.7)
        self.dec_sched = torch.optim.lr_scheduler.ExponentialLR(self.enc_opt, gamma=0.7)

    def reconstruction(self, x):
        return F.mse_loss(self.dec(self.enc(x)), x)

    def train_epoch(self, loader):
        for x in loader:
            self.enc_opt.zero_grad()
            self.dec_opt.zero_grad()
            self.reconstruction(x).backward()
            self.enc_opt.step()
            self.dec_opt.step()
        self.enc_sched.step()
        self.dec_sched.step()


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
