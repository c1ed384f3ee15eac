import torch
from torch import nn

torch.manual_seed(5)
netG = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
netD = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
optimizerG = torch.optim.Adam(netG.parameters(), lr=2e-3, betas=(0.5, 0.999))
optimizerD = torch.optim.Adam(netD.parameters(), lr=2e-3, betas=(0.5, 0.999))
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(32, 1), torch.zeros(32, 1)

for it in range(20):
    real = torch.randn(32, 2) * 0.3 + 1.5
    fake = netG(torch.randn(32, 4))

    # Discriminator
    netD.zero_grad()
    errD_real = bce(netD(real), ones)
    errD_real.backward()
    errD_fake = bce(netD(fake.detach()), zeros)
    errD_fake.backward()
    optimizerD.step()

    # Generator
    netD.zero_grad()
    errG = bce(netD(fake), ones)
    errG.backward()
    optimizerG.step()

    if it % 5 == 0:
        print(f"[{it}] Loss_D {(errD_real + errD_fake).item():.4f} Loss_G {errG.item():.4f}")
