import torch
from torch import nn, optim

torch.manual_seed(6)
encoder = nn.Sequential(nn.Linear(10, 12), nn.ReLU(), nn.Linear(12, 3))
decoder = nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 10))
data = torch.randn(96, 3) @ torch.randn(3, 10)


def train_step(batch, encoder_optimizer, decoder_optimizer, criterion):
    encoder_optimizer.zero_grad()
    decoder_optimizer.zero_grad()
    loss = criterion(decoder(encoder(batch)), batch)
    loss.backward()
    encoder_optimizer.step()
    decoder_optimizer.step()
    return loss.item()


def train_iters(epochs, learning_rate=0.01):
    enc_opt = optim.Adam(encoder.parameters(), lr=learning_rate)
    dec_opt = optim.Adam(decoder.parameters(), lr=learning_rate)
    for epoch in range(epochs):
        total = 0.0
        for batch in data.split(16):
            total += train_step(batch, enc_opt, dec_opt, nn.MSELoss())
        print("epoch %d loss %.4f" % (epoch, total / 6))


train_iters(3)
