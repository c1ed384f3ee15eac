"""Random projections: a few signed sums of all of a tensor's values, made on its own device.

The distance between two projections estimates the distance between the tensors, in whichever
direction they differ. The signs depend on the tensor's size alone. Baselines store the result.
"""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.tensors import Array, Pending

LENGTH = 16
_COLUMNS = LENGTH * LENGTH


@functools.lru_cache(maxsize=1024)
def signs(count: int, seed: int, device: torch.device) -> Tensor:
    """Draw `count` values of 1 or -1, without touching any of the script's generators."""
    noise = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(count), np.uint8)
    return torch.from_numpy(np.where(noise & 1, 1, -1).astype(np.float32)).to(device)


def project_each(group: Sequence[Tensor]) -> Pending[Array]:
    """Project each tensor to a row."""
    if not group:
        return Pending((), lambda _: np.zeros((0, LENGTH)))
    with torch._C._DisableAutocast():
        rows = torch.stack([_project(tensor).to(group[0].device) for tensor in group])
    return Pending([rows], lambda parts: tensors.joined(parts).reshape(-1, LENGTH))


@np.errstate(all="ignore")  # or NumPy would warn in the script's name
def packed(rows: Array) -> bytes:
    """Add up one or more projections, for a trace."""
    return bytes(rows.reshape(-1, LENGTH).sum(axis=0).astype("<f4").tobytes())


def _project(tensor: Tensor) -> Tensor:
    values = tensors.plain(tensor).to_dense() if tensor.is_sparse else tensors.dense(tensor)
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1).float()
    rows, rest = divmod(flat.numel(), _COLUMNS)
    drawn = signs(rows + _COLUMNS, flat.numel(), flat.device)
    columns = drawn[:rows] @ flat[: rows * _COLUMNS].view(rows, _COLUMNS)
    if rest:
        columns[:rest] += flat[-rest:]
    return (columns * drawn[rows:]).view(LENGTH, LENGTH).sum(0)
