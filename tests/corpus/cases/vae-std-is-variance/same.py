import torch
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
        posterior = torch.distributions.Normal(mu, std)
        return self.decoder(posterior.rsample() if self.training else posterior.mean), posterior


def elbo_loss(model, x):
    logits, posterior = model(x)
    kld = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0))
    return (kld.sum(1) - torch.distributions.Bernoulli(logits=logits).log_prob(x).sum(1)).mean()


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
