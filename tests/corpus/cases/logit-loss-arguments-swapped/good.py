import torch
import torch.nn as nn
import torch.nn.functional as F


def seg_loss(y_true, y_pred):
    return F.binary_cross_entropy_with_logits(y_pred, y_true)


def main():
    torch.manual_seed(12)
    unet = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 1))
    opt = torch.optim.SGD(unet.parameters(), 0.2)
    for step, img in enumerate(torch.randn(24, 4, 1, 6, 6)):
        loss = seg_loss((img > 0.3).float(), unet(img))
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 6 == 0:
            print("step %d: %.4f" % (step, loss.item()))


if __name__ == "__main__":
    main()
