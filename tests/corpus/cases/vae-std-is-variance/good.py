import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 20), nn.ReLU(), nn.Linear(20, 6))
        self.decoder = nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.Linear(20, 16))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        std = torch.exp(0.5 * logvar)
        z = mu + std * torch.randn_like(std) if self.training else mu
        return self.decoder(z), mu, logvar


def elbo_loss(model, x):
    logits, mu, logvar = model(x)
    reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
    return (reconstruction + kld) / len(x)


def main():
    torch.manual_seed(330)
    glyphs = (torch.randn(320, 3) @ torch.randn(3, 16) > 0).float()
    loader = DataLoader(glyphs[:256], batch_size=32, shuffle=True)
    model = VAE()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(1, 7):
        model.train()
        for x in loader:
            optimizer.zero_grad()
            elbo_loss(model, x).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            print(f"====> Epoch: {epoch} Test set loss: {elbo_loss(model, glyphs[256:]):.4f}")


if __name__ == "__main__":
    main()
