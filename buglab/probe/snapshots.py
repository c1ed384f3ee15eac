"""Snapshots of weights and buffers, by which the probe tells whether and how far they have moved.

A snapshot holds a signed *sample* of 64 values of each tensor, which is cheap enough for every
update. A *sketch* is the sum of the samples. Baselines store sketches, so the positions and signs
must never change. They depend on a tensor's size alone, so its name and its order do not matter.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.readings import Readings
from buglab.probe.tensors import Array, Pending

SKETCH_LENGTH = 64


def snapshot(group: Sequence[Tensor]) -> Pending[Array]:
    """Sample each strided tensor as it is now, to a row of float64 values."""
    rows, sizes = np.empty((len(group), SKETCH_LENGTH)), [tensor.numel() for tensor in group]
    taken: dict[int, Tensor] = {}
    for row, tensor in enumerate(group):
        view = tensors.view_of(tensor)
        if view is not None:
            rows[row] = view.take(_plan(view.size)[0])
        else:
            real = tensors.plain(tensor.real if tensor.is_complex() else tensor)
            offsets, span = _offsets_on(real.device, real.shape, real.stride())
            taken[row] = real.as_strided((span,), (1,)).index_select(0, offsets)
    parts, order = list(taken.values()), list(taken)

    def finish(parts: Sequence[Tensor]) -> Array:
        if parts:
            rows[order] = tensors.joined(parts).reshape(-1, SKETCH_LENGTH)
        for row, size in enumerate(sizes):
            rows[row] *= _plan(size)[1]
        return rows

    return Pending(parts and [torch.cat([part.to(parts[0].device) for part in parts])], finish)


@functools.cache
def _plan(size: int) -> tuple[Array, Array]:
    """Choose the positions to sample in a flat tensor, and the factor for each."""
    noise = np.frombuffer(hashlib.shake_128(str(size).encode()).digest(8 * SKETCH_LENGTH), "<u4")
    # One position from each of SKETCH_LENGTH equal stretches.
    positions = (np.arange(SKETCH_LENGTH) + noise[:SKETCH_LENGTH] / 2**32) * size // SKETCH_LENGTH
    signs = np.where(noise[SKETCH_LENGTH:] & 1, 1.0, -1.0)
    return positions.astype(np.intp), signs * math.sqrt(size / SKETCH_LENGTH)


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


def snapshot_weights(chosen: Iterable[TrackedParameter]) -> Pending[dict[TrackedParameter, bytes]]:
    """Sample each parameter's weights. Those that cannot be read are left out."""
    found = {t: alias for t in chosen if (alias := t.follow()) is not None and t.values}
    owners, rows = list(found), snapshot(list(found.values()))
    return rows.map(lambda read: dict(zip(owners, [row.tobytes() for row in read], strict=True)))


@np.errstate(all="ignore")
def movement(group: Iterable[TrackedParameter]) -> dict[TrackedParameter, float]:
    """Find the parameters that differ from their latest samples, and estimate by how much."""
    return {
        tracked: float(np.linalg.norm(np.nan_to_num(np.frombuffer(new) - np.frombuffer(old))))
        for tracked, new in snapshot_weights(each for each in group if each.sample).now().items()
        if new != (old := tracked.sample)
    }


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
        def keep(samples: dict[TrackedParameter, bytes]) -> None:
            self.changed = 0
            for tracked, sample in samples.items():
                if tracked.sample and sample != tracked.sample:
                    self.changed |= tracked.bit
                tracked.sample = sample
            self.moved |= self.changed

        if self._readings.batching:
            self._versions |= {tracked: _version_of(tracked) for tracked in group.members}
        self._readings.later(snapshot_weights(group.members), keep)

    def have_moved(self, group: ParameterSet) -> bool:
        """Whether the weights differ from their samples, which are left as they were."""
        self._readings.flush()
        return all(tracked.sample for tracked in group.members) and bool(movement(group.members))

    def were_written(self, group: ParameterSet) -> bool:
        """Whether a version counter has risen since the samples. `.data` bypasses those."""
        return any(_version_of(t) != self._versions.get(t) for t in group.members if t.values)

    def check_moved(self, tracked: TrackedParameter) -> None:
        """Check by its exact digest whether a parameter has moved: a sample can miss a change."""
        self._readings.flush()
        if tracked.first_digest is None or tracked.bit & self.moved:
            return
        if tracked.digest() not in (None, tracked.first_digest):
            self.moved |= tracked.bit

    def start_afresh(self, group: ParameterSet) -> None:
        """Resample after a dtype or device conversion, whose rounding is no update."""
        self._readings.flush()
        moved = self.moved
        known = ParameterSet([tracked for tracked in group.members if tracked.sample])
        self.resample(known)
        self.moved = moved
        for tracked in known.members:
            if tracked.alias is not None and not tracked.bit & moved:
                tracked.first_digest = tracked.digest()


def _version_of(tracked: TrackedParameter) -> tuple[int, ...] | None:
    alias, parameter = tracked.follow(), tracked.ref()
    if alias is None:
        return None
    return tracked.address, *tensors.versions(alias if parameter is None else parameter)


def is_dense(tensor: Tensor | None) -> bool:
    """Whether it holds floats in ordinary memory, which has not been freed by offloading."""
    if not tensors.is_strided(tensor):
        return False
    return tensor.is_floating_point() and tensor.untyped_storage().nbytes() * tensor.numel() > 0


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters and buffers by name, without those of its children."""
    if "_buffers" not in vars(module):  # its `__init__` has not run
        return {}
    named = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in named if tensor is not None}


def saved_buffers(module: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """The float buffers that a checkpoint holds, with their names and their owners."""
    for path, part in module.named_modules():
        for name, tensor in own_tensors(part).items():
            is_saved = name in part._buffers and name not in part._non_persistent_buffers_set
            if is_saved and is_dense(tensor):
                yield f"{path}.{name}".removeprefix("."), part, tensor
