import torch
import torch.nn as nn

torch.manual_seed(999)
nz, batch_size = 3, 32
netG = nn.Sequential(nn.Linear(nz, 16), nn.LeakyReLU(0.2), nn.Linear(16, 2))
netD = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1), nn.Sigmoid())
optG = torch.optim.Adam(netG.parameters(), lr=0.01, betas=(0.5, 0.999))
optD = torch.optim.Adam(netD.parameters(), lr=0.01, betas=(0.5, 0.999))
bce = nn.BCELoss()
ones, zeros = torch.ones(batch_size, 1), torch.zeros(batch_size, 1)

for _ in range(30):
    optG.zero_grad()
    optD.zero_grad()
    real = 2 + 0.3 * torch.randn(batch_size, 2)
    fake = netG(torch.randn(batch_size, nz))

    # Discriminator
    d_real = bce(netD(real), ones)
    d_fake = bce(netD(fake.detach()), zeros)
    (d_real + d_fake).backward()
    optD.step()

    # Generator
    g_loss = bce(netD(fake), ones)
    g_loss.backward()
    optG.step()

with torch.no_grad():
    print(f"sample mean (target 2) {netG(torch.randn(500, nz)).mean().item():.4f}")
