import torch
from torch import nn

SPLITS = 4


def blobs(n):
    mask = (torch.rand(n, 1, 6, 6) > 0.6).float()
    return mask + 0.5 * torch.randn_like(mask), mask


def big_batch_update(unet, optimizer, images, masks):
    pieces = zip(images.chunk(SPLITS), masks.chunk(SPLITS), strict=True)
    optimizer.zero_grad()
    for image, mask in pieces:
        loss = nn.functional.binary_cross_entropy_with_logits(unet(image), mask)
        (loss / SPLITS).backward()
    optimizer.step()


def main():
    torch.manual_seed(64)
    unet = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1))
    optimizer = torch.optim.SGD(unet.parameters(), lr=0.3, momentum=0.8, nesterov=True)
    for _ in range(20):
        big_batch_update(unet, optimizer, *blobs(16))
    images, masks = blobs(40)
    with torch.no_grad():
        accuracy = ((unet(images) > 0) == masks.bool()).float().mean()
    print(f"pixel accuracy {accuracy:.4f}")


main()
