import torch
import torch.nn as nn


def pixel_loss(y_true, y_pred):
    return nn.BCEWithLogitsLoss()(y_pred, y_true)


torch.manual_seed(12)
segmenter = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 1, 1))
opt = torch.optim.SGD(segmenter.parameters(), 0.2)
for step, img in enumerate(torch.randn(24, 4, 1, 6, 6)):
    loss = pixel_loss((img > 0.3).float(), segmenter(img))
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 6 == 0:
        print("step %d: %.4f" % (step, loss.item()))
