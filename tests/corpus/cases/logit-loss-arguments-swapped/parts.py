import torch.nn.functional as F


def seg_loss(y_true, y_pred):
    return (F.softplus(y_pred) - y_pred * y_true).mean()
