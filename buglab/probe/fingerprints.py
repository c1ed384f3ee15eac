"""Small fingerprints of large tensors. Baselines store them, so none may ever change.

A *projection* is 16 signed sums of all of a tensor's values. The distance between two projections
estimates that between the tensors. The signs depend on the tensor's size alone, so renaming or
reordering parameters changes nothing.

A batch gets one of two kinds of exact digest throughout a run: XXH3 on the host, or a keyed sum on
its own device. The sum is exact in integers, so every device gives the same for the same bytes.
"""

import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from buglab.probe import accelerators, tensors
from buglab.probe.tensors import Array, Pending
from buglab.trace.events import Summary

_PROJECTION_LENGTH = 16
_COLUMNS = _PROJECTION_LENGTH * _PROJECTION_LENGTH
_SIDE = 2048  # a tensor is taken in squares of so many words, which bounds the spare memory
_WORDS = {1: torch.int8, 2: torch.int16}  # by the size of a value; larger ones are cut to 32 bits
_ODD = 0x2545F4914F6CDD1D


@functools.lru_cache(maxsize=1024)
def signs(count: int, seed: int, device: torch.device) -> Tensor:
    """Draw `count` values of 1 or -1, without touching any of the script's generators."""
    noise = np.frombuffer(hashlib.shake_128(str(seed).encode()).digest(count), np.uint8)
    return torch.from_numpy(np.where(noise & 1, 1, -1).astype(np.float32)).to(device)


def project_each(group: Sequence[Tensor]) -> Pending[Array]:
    """Project each tensor to a row."""
    if not group:
        return Pending((), lambda _: np.zeros((0, _PROJECTION_LENGTH)))
    with torch._C._DisableAutocast():
        rows = torch.stack([_project(tensor).to(group[0].device) for tensor in group])
    return Pending([rows], lambda parts: tensors.joined(parts).reshape(-1, _PROJECTION_LENGTH))


@np.errstate(all="ignore")  # or NumPy would warn in the script's name
def packed(rows: Array) -> bytes:
    """Add up rows of samples or of projections, as the float32 values that a trace holds."""
    return bytes(np.atleast_2d(rows).sum(axis=0).astype("<f4").tobytes())


def _project(tensor: Tensor) -> Tensor:
    values = tensors.plain(tensor).to_dense() if tensor.is_sparse else tensors.dense(tensor)
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(-1).float()
    rows, rest = divmod(flat.numel(), _COLUMNS)
    drawn = signs(rows + _COLUMNS, flat.numel(), flat.device)
    columns = drawn[:rows] @ flat[: rows * _COLUMNS].view(rows, _COLUMNS)
    if rest:
        columns[:rest] += flat[-rest:]
    return (columns * drawn[rows:]).view(_PROJECTION_LENGTH, _PROJECTION_LENGTH).sum(0)


class BatchSummaries:
    def __init__(self, on_device: bool | None) -> None:
        """With None, the first batch decides: on the device, if an accelerator is in use."""
        self.on_device = on_device

    def summary(self, group: Sequence[Tensor]) -> Pending[Summary | None]:
        if not (self._is_on_device(group) and group):
            summary = tensors.summarize(group)
            return Pending((), lambda _: summary)
        flats = [_flat_values(tensor) for tensor in group]
        counts = [len(values) for values in flats]

        def finish(parts: Sequence[Tensor]) -> Summary:
            digest = sum(map(_finish_digest, parts[::2], counts)) % tensors.DIGEST_RANGE
            sums = [tensors.values_of(part).tolist() for part in parts[1::2]]
            totals = [total if square < math.inf else math.nan for total, square in sums]
            return digest, sum(counts), tensors.add(totals), tensors.add([s for _, s in sums])

        return Pending([part for v in flats for part in (_keyed_sum(v), _sums(v))], finish)

    def digest(self, tensor: Tensor) -> Pending[int]:
        if not self._is_on_device([tensor]):
            digest = tensors.digest(tensor)
            return Pending((), lambda _: digest)
        values = _flat_values(tensor)
        count = len(values)
        return Pending([_keyed_sum(values)], lambda parts: _finish_digest(parts[0], count))

    def _is_on_device(self, group: Sequence[Tensor]) -> bool:
        if self.on_device is None:
            accelerators.notice(group)
            self.on_device = bool(accelerators.seen)
        return self.on_device


def _flat_values(tensor: Tensor) -> Tensor:
    values = accelerators.flat(tensors.dense(tensor))
    return torch.view_as_real(values).view(-1) if values.is_complex() else values


def _sums(values: Tensor) -> Tensor:
    """The sum and the sum of squares."""
    wide = torch.float64 if values.dtype is torch.float64 else torch.float32
    parts = (part.to(wide) for part in values.split(_SIDE**2))
    sums = (torch.stack([part.sum(), (part * part).sum()]) for part in parts)
    return functools.reduce(torch.add, sums)


def _keyed_sum(values: Tensor) -> Tensor:
    """Weigh each word by its column's key, and each row's mixed sum by the row's, modulo 2**64."""
    words = values.view(_WORDS.get(values.element_size(), torch.int32))
    column_keys, row_keys = _keys(words.device)
    sums: list[Tensor] = []
    for square in words.split(_SIDE**2):
        width = min(len(square), _SIDE) or 1
        if rest := len(square) % width:
            square = torch.cat([square, square.new_zeros(width - rest)])
        rows = (square.view(len(square) // width, width) * column_keys[:width]).sum(1)
        sums.append(((rows ^ (rows >> 32)) * row_keys[: len(rows)]).sum())
    total = sums[0]
    for more in sums[1:]:
        total = (total ^ (total >> 32)) * _ODD + more
    return total


def _finish_digest(keyed_sum: Tensor, count: int) -> int:
    return xxh3_64_intdigest(f"{tensors.item(keyed_sum)} {count}".encode())


@functools.cache
def _keys(device: torch.device) -> tuple[Tensor, ...]:
    noise = np.frombuffer(hashlib.shake_128(b"keys").digest(2 * 8 * _SIDE), "<i8")
    return tuple(torch.from_numpy(noise | 1).to(device).split(_SIDE))
