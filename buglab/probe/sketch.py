"""The sketch: 64 sampled values from which distances between weights can be estimated.

Each tensor gives a signed, weighted sample of its values, and the samples add up. Positions and
signs depend on the tensor's size alone, so renaming or reordering parameters changes nothing.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.tensors import Array
from buglab.trace.events import Update

LENGTH = 64


@functools.cache
def _plan(size: int) -> tuple[Array, Array]:
    """Choose the positions to sample in a flat tensor, and the factor for each."""
    noise = np.frombuffer(hashlib.shake_128(str(size).encode()).digest(8 * LENGTH), "<u4")
    # One position from each of LENGTH equal stretches.
    positions = (np.arange(LENGTH) + noise[:LENGTH] / 2**32) * size // LENGTH
    signs = np.where(noise[LENGTH:] & 1, 1.0, -1.0)
    return positions.astype(np.intp), signs * math.sqrt(size / LENGTH)


class WeightSampler:
    """Keeps each parameter's latest sample, and notices from it that the weights have moved."""

    def __init__(self) -> None:
        self.moved = 0

    def resample(self, group: ParameterSet) -> int:
        """Take new samples, and return the parameters whose sample changed."""
        found = {t: alias for t in group.members if (alias := t.follow()) is not None and t.values}
        changed = 0
        for tracked, row in zip(found, _sample_each(list(found.values())), strict=True):
            sample = row.tobytes()
            if tracked.sample and sample != tracked.sample:
                changed |= tracked.bit
            tracked.sample = sample
        self.moved |= changed
        return changed

    def check_moved(self, tracked: TrackedParameter) -> None:
        """Check by the exact digest whether it has moved: a sample can miss a sparse change."""
        if tracked.first_digest is None or tracked.bit & self.moved:
            return
        alias = tracked.follow()
        if alias is not None and tensors.digest(alias) != tracked.first_digest:
            self.moved |= tracked.bit

    def start_afresh(self, group: ParameterSet) -> None:
        """Resample after a dtype or device conversion, whose rounding is no update."""
        moved, known = (
            self.moved,
            ParameterSet([tracked for tracked in group.members if tracked.sample]),
        )
        self.resample(known)
        self.moved = moved
        for tracked in known.members:
            if tracked.alias is not None and not tracked.bit & moved:
                tracked.first_digest = tensors.digest(tracked.alias)


@np.errstate(all="ignore")
def movement(group: Iterable[TrackedParameter]) -> dict[TrackedParameter, float]:
    """Estimate how far each parameter is from its latest sample, which is left as it was."""
    found = {t: alias for t in group if t.sample and (alias := t.follow()) is not None}
    samples = np.frombuffer(b"".join([tracked.sample for tracked in found])).reshape(-1, LENGTH)
    changes = np.nan_to_num(_sample_each(list(found.values())) - samples)
    return dict(zip(found, np.linalg.norm(changes, axis=1).tolist(), strict=True))


def samples_of(group: ParameterSet) -> bytes:
    return b"".join([tracked.sample for tracked in group.members])


@np.errstate(all="ignore")  # or NumPy would warn in the script's name
def fill_sketch(event: Update, before: bytes, after: bytes) -> None:
    """Set an update's sketch and size, given the samples from before and after it."""
    old, new = (np.frombuffer(s).reshape(-1, LENGTH).sum(axis=0) for s in (before, after))
    change = new - old
    event.size = math.sqrt(np.vdot(change, change))
    event.sketch = new.astype("<f4").tobytes()


def _sample_each(weights: Sequence[Tensor]) -> Array:
    """Sample each tensor, with one transfer from an accelerator for all."""
    rows, pending = np.empty((len(weights), LENGTH)), {}
    for row, weight in enumerate(weights):
        view = tensors.view_of(weight)
        if view is not None:
            rows[row] = view.take(_plan(view.size)[0])
        else:
            real = weight.real if weight.is_complex() else weight
            pending[row] = real.take(_positions_on(weight.device, weight.numel()))
    if pending:
        rows[list(pending)] = tensors.to_host(list(pending.values()))
    for row, weight in enumerate(weights):
        rows[row] *= _plan(weight.numel())[1]
    return rows


@functools.cache
def _positions_on(device: torch.device, size: int) -> Tensor:
    """Cache the positions on the device, because a copy to a GPU makes the host wait."""
    return torch.from_numpy(_plan(size)[0]).to(device)
