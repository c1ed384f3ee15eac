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
from buglab.probe.readings import Readings
from buglab.probe.tensors import Array, Pending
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

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self.moved = 0
        self.changed = 0  # in the last sampling
        self._versions: dict[TrackedParameter, tuple[int, ...] | None] = {}

    def resample(self, group: ParameterSet) -> int:
        """Take new samples, wait for them, and return the parameters whose sample changed."""
        self.resample_later(group)
        self._readings.flush()
        return self.changed

    def resample_later(self, group: ParameterSet) -> None:
        found = {t: alias for t in group.members if (alias := t.follow()) is not None and t.values}
        if self._readings.batching:
            self._versions |= {tracked: _version_of(tracked) for tracked in found}
        owners = list(found)

        def keep(rows: Array) -> None:
            changed = 0
            for tracked, row in zip(owners, rows, strict=True):
                sample = row.tobytes()
                if tracked.sample and sample != tracked.sample:
                    changed |= tracked.bit
                tracked.sample = sample
            self.moved |= changed
            self.changed = changed

        self._readings.later(sample_each(list(found.values())), keep)

    def were_written(self, group: ParameterSet) -> bool:
        """Whether torch counted a write since the samples. It counts none through `.data`."""
        return any(_version_of(t) != self._versions.get(t) for t in group.members if t.values)

    def check_moved(self, tracked: TrackedParameter) -> None:
        """Check by the exact digest whether it has moved: a sample can miss a sparse change."""
        self._readings.flush()
        if tracked.first_digest is None or tracked.bit & self.moved:
            return
        alias = tracked.follow()
        if alias is not None and tensors.digest(alias) != tracked.first_digest:
            self.moved |= tracked.bit

    def start_afresh(self, group: ParameterSet) -> None:
        """Resample after a dtype or device conversion, whose rounding is no update."""
        self._readings.flush()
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
    changes = np.nan_to_num(sample_each(list(found.values())).now() - samples)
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


def _version_of(tracked: TrackedParameter) -> tuple[int, ...] | None:
    alias, parameter = tracked.follow(), tracked.ref()
    if alias is None:
        return None
    return tracked.address, *tensors.versions(alias if parameter is None else parameter)


def sample_each(weights: Sequence[Tensor]) -> Pending[Array]:
    rows, sizes = np.empty((len(weights), LENGTH)), [weight.numel() for weight in weights]
    taken: dict[int, Tensor] = {}
    for row, weight in enumerate(weights):
        view = tensors.view_of(weight)
        if view is not None:
            rows[row] = view.take(_plan(view.size)[0])
        else:
            real = weight.real if weight.is_complex() else weight
            offsets, span = _offsets_on(real.device, real.shape, real.stride())
            taken[row] = real.as_strided((span,), (1,)).index_select(0, offsets)
    parts, order = list(taken.values()), list(taken)

    def finish(parts: Sequence[Tensor]) -> Array:
        if parts:
            rows[order] = tensors.joined(parts).reshape(-1, LENGTH)
        for row, size in enumerate(sizes):
            rows[row] *= _plan(size)[1]
        return rows

    return Pending(parts and [torch.cat([part.to(parts[0].device) for part in parts])], finish)


@functools.cache
def _offsets_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[Tensor, int]:
    """Find the sampled values in a tensor's memory, and how far into it they reach.

    `Tensor.take` would do without this, but MPS lacks it. A copy to the device makes the host
    wait, hence the cache.
    """
    indices = np.unravel_index(_plan(math.prod(shape))[0], shape or (1,))
    offsets = np.dot(strides or (1,), indices)
    return torch.from_numpy(offsets).to(device), int(offsets.max()) + 1
