"""The parameters that the run has shown so far. Each has a bit, and a set of them is an int."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from buglab.probe import sketch, tensors
from buglab.probe.tensors import Array
from buglab.trace.sites import Stack


class Tracked:
    """One parameter. It is never kept alive: the alias is dropped when the parameter dies."""

    def __init__(self, number: int, parameter: Tensor) -> None:
        self.bit = 1 << number
        self.key = id(parameter)
        self.ref: Callable[[], Tensor | None] = lambda: None
        self.values = 0
        self.name = ""
        self.built_at: Stack = ()
        self.in_module = isinstance(parameter, torch.nn.Parameter)
        self.squared_norm = 0.0  # of its gradient, when last looked at
        self.sample: Array | None = None
        self.first_digest: int | None = None
        # Shares the parameter's memory, so that the last weights can be read as it dies.
        self.alias: Tensor | None = None
        self.view: Array | None = None

    def follow(self) -> Tensor | None:
        """The alias, renewed if the script has pointed the parameter at other memory."""
        parameter = self.ref()
        if parameter is None or parameter.layout is not torch.strided:
            return self.alias
        if self.alias is None or self.alias.data_ptr() != parameter.data_ptr():
            self.values = parameter.numel()
            self.alias = parameter.detach()
            self.view = tensors.view_of(self.alias)
        return self.alias

    def release(self) -> None:
        self.alias = self.view = None


class Parameters:
    def __init__(self) -> None:
        self.all: list[Tracked] = []
        self.live: dict[int, Tracked] = {}
        self.moved = 0
        self.before_death: Callable[[Tracked], None] = lambda _: None

    def find(self, parameter: Tensor) -> Tracked | None:
        return self.live.get(id(parameter))

    def track(self, parameter: Tensor) -> Tracked:
        tracked = self.live.get(id(parameter))
        if tracked is None:
            tracked = Tracked(len(self.all), parameter)
            self.all.append(tracked)
            self.live[tracked.key] = tracked
            self.attach(tracked, parameter)
        if not tracked.values and tensors.is_readable(parameter):
            tracked.values = parameter.numel()
        return tracked

    def attach(self, tracked: Tracked, parameter: Tensor) -> None:
        def died(_: object) -> None:
            self.before_death(tracked)
            tracked.release()
            self.live.pop(tracked.key, None)

        tracked.ref = weakref.ref(parameter, died)

    def mask(self, parameters: Iterable[Tensor]) -> int:
        mask = 0
        for parameter in parameters:
            mask |= self.track(parameter).bit
        return mask

    def among(self, mask: int) -> list[Tracked]:
        return [tracked for tracked in list(self.live.values()) if tracked.bit & mask]

    def resample(self, chosen: Sequence[Tracked]) -> int:
        """Take new samples, and return the parameters whose sample changed."""
        samples: list[tuple[Tracked, Array]] = []
        on_device: dict[Tracked, Tensor] = {}
        for tracked in chosen:
            alias = tracked.follow()
            if alias is None or not tracked.values:
                continue
            positions, factors = sketch.plan(tracked.values)
            if tracked.view is not None:
                samples.append((tracked, tracked.view.take(positions) * factors))
            else:
                real = alias.real if alias.is_complex() else alias
                on_device[tracked] = real.take(torch.from_numpy(positions).to(alias.device))
        for tracked, row in zip(on_device, tensors.to_host(list(on_device.values())), strict=True):
            samples.append((tracked, row * sketch.plan(tracked.values)[1]))

        changed = 0
        for tracked, sample in samples:
            if tracked.sample is not None and sample.tobytes() != tracked.sample.tobytes():
                changed |= tracked.bit
            tracked.sample = sample
        self.moved |= changed
        return changed

    def check_moved(self, tracked: Tracked) -> None:
        """A sample can miss a sparse change, so the exact digest has the last word."""
        if tracked.first_digest is None or tracked.bit & self.moved:
            return
        alias = tracked.follow()
        if alias is not None and tensors.exact_digest(alias) != tracked.first_digest:
            self.moved |= tracked.bit


def total_sample(chosen: Iterable[Tracked]) -> Array:
    samples = [tracked.sample for tracked in chosen if tracked.sample is not None]
    with np.errstate(all="ignore"):
        total: Array = np.add.reduce(samples) if samples else np.zeros(sketch.LENGTH)
    return total
