import numpy as np
import torch
from torch import nn
from torch.utils import data


class Tones(data.Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(9)

    def __len__(self):
        return 128

    def __getitem__(self, index):
        clean = np.sin(np.arange(16) * 0.5 + self.rng.uniform(0, 6.28))
        noisy = clean + self.rng.normal(0, 0.4, 16)
        return noisy.astype("float32"), clean.astype("float32")


def reseed(worker_id):
    info = data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def main():
    torch.manual_seed(9)
    loader = data.DataLoader(Tones(), batch_size=16, num_workers=2, worker_init_fn=reseed)
    denoiser = nn.Sequential(nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 16))
    optimizer = torch.optim.Adam(denoiser.parameters(), lr=0.03)
    for _ in range(3):
        for noisy, clean in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(denoiser(noisy), clean)
            loss.backward()
            optimizer.step()
        print(f"last batch loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
