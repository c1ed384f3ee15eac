"""Sampling weights for the sketch, and noticing from the samples that they have moved."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from buglab.probe import raw, sketch, tensors
from buglab.probe.parameters import Group, Tracked
from buglab.probe.raw import Array
from buglab.trace.events import Update

_ROW_BYTES = 8 * sketch.LENGTH
_MOST_PLANS = 32


class _Plan:
    """Where the samples of some float32 parameters lie in the host's memory."""

    def __init__(self, members: Sequence[Tracked]) -> None:
        self._addresses = [tracked.address for tracked in members]
        self._renewals = [(tracked, tracked.renewals) for tracked in members]
        plans = [sketch.plan(tracked.values) for tracked in members]
        starts = [[raw.float32_index(tracked.address)] for tracked in members]
        self.indices = np.array([positions for positions, _ in plans]) + np.array(starts)
        self.factors = np.array([factors for _, factors in plans])

    def is_valid(self, members: Sequence[Tracked], weights: list[Any]) -> bool:
        """Each still has the alias that the plan was made from, and so the same memory."""
        try:
            addresses = list(map(Tensor.data_ptr, weights))
        except (TypeError, RuntimeError):  # one has died, or become sparse
            return False
        return addresses == self._addresses and self._renewals == [(t, t.renewals) for t in members]


class Sampler:
    def __init__(self) -> None:
        self.moved = 0
        self._plans: dict[int, _Plan] = {}

    def resample(self, group: Group) -> int:
        """Take new samples, and return the parameters whose sample changed."""
        members, plan = group.members, self._plans.get(group.mask)
        # Holding the parameters keeps their memory in place, whatever is collected meanwhile.
        weights = [tracked.ref() for tracked in members]
        if plan is not None and plan.is_valid(members, weights):
            rows = (raw.gather_float32(plan.indices) * plan.factors).tobytes()
        else:
            found = {t: alias for t in members if (alias := t.follow()) is not None and t.values}
            if members and all(tracked.is_gatherable for tracked in members):
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[group.mask] = _Plan(members)
            members, rows = list(found), _sample_each(list(found.values())).tobytes()
        changed = start = 0
        for tracked in members:
            sample = rows[start : (start := start + _ROW_BYTES)]
            if tracked.sample and sample != tracked.sample:
                changed |= tracked.bit
            tracked.sample = sample
        self.moved |= changed
        return changed

    def check_moved(self, tracked: Tracked) -> None:
        """A sample can miss a sparse change, so the exact digest has the last word."""
        if tracked.first_digest is None or tracked.bit & self.moved:
            return
        alias = tracked.follow()
        if alias is not None and tensors.digest(alias) != tracked.first_digest:
            self.moved |= tracked.bit

    def start_afresh(self, group: Group) -> None:
        """After a conversion, which rounds the weights and is no update."""
        moved, known = self.moved, Group([tracked for tracked in group.members if tracked.sample])
        self.resample(known)
        self.moved = moved
        for tracked in known.members:
            if tracked.alias is not None and not tracked.bit & moved:
                tracked.first_digest = tensors.digest(tracked.alias)


def samples_of(group: Group) -> bytes:
    return b"".join([tracked.sample for tracked in group.members])


def fill_sketch(samples: bytes, first_new: int, event: Update) -> None:
    before, after = samples[:first_new], samples[first_new:]
    old, new = (np.frombuffer(s).reshape(-1, sketch.LENGTH).sum(axis=0) for s in (before, after))
    change = new - old
    event.size = math.sqrt(np.vdot(change, change))
    event.sketch = new.astype("<f4").tobytes()


def _sample_each(weights: Sequence[Tensor]) -> Array:
    """One transfer from an accelerator, however many tensors there are."""
    rows, pending = np.empty((len(weights), sketch.LENGTH)), {}
    for row, weight in enumerate(weights):
        view = raw.view_of(weight)
        if view is not None:
            rows[row] = view.take(sketch.plan(view.size)[0])
        else:
            real = weight.real if weight.is_complex() else weight
            pending[row] = real.take(_positions_on(weight.device, weight.numel()))
    if pending:
        rows[list(pending)] = tensors.to_host(list(pending.values()))
    for row, weight in enumerate(weights):
        rows[row] *= sketch.plan(weight.numel())[1]
    return rows


@functools.cache
def _positions_on(device: torch.device, size: int) -> Tensor:
    """Kept, because a copy to a GPU makes the host wait."""
    return torch.from_numpy(sketch.plan(size)[0]).to(device)
