"""The parameters that the run has shown so far. Each has a bit, and a set of them is an int."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from buglab.probe import raw, tensors
from buglab.trace.sites import Stack

_MOST_GROUPS = 64


class Tracked:
    """One parameter. It is never kept alive: the alias is dropped when the parameter dies."""

    def __init__(self, number: int, parameter: Tensor) -> None:
        self.bit = 1 << number
        self.key = id(parameter)
        self.ref: Callable[[], Tensor | None] = lambda: None
        self.values = 0
        self.dtype = parameter.dtype
        self.name = ""
        self.built_at: Stack = ()
        self.in_module = isinstance(parameter, torch.nn.Parameter)
        self.squared_norm = 0.0  # of its gradient, when last looked at
        self.mark: tuple[int, int] | None = None  # that gradient's identity and version
        self.sample = b""  # its part of the sketch, as float64 values
        self.first_digest: int | None = None
        # Shares the parameter's memory, so that the last weights can be read as it dies.
        self.alias: Tensor | None = None
        self.address = self.renewals = 0
        self.is_gatherable = False  # float32 values, in order, on the host

    def follow(self) -> Tensor | None:
        """The alias, renewed if the parameter's values are in other memory now."""
        parameter = self.ref()
        if parameter is None:
            parameter = self.alias
        try:
            if parameter is None or parameter.data_ptr() == self.address != 0:
                return self.alias
        except (RuntimeError, ValueError):  # sparse, or lazy
            return None
        self.release()
        # Offloading frees a parameter's memory and leaves its shape.
        if tensors.is_readable(parameter) and parameter.untyped_storage().nbytes():
            self.alias = tensors.plain(parameter)
            self.values, self.address = parameter.numel(), parameter.data_ptr()
            self.dtype = parameter.dtype
            is_viewable = raw.view_of(self.alias) is not None and self.values > 0
            self.is_gatherable = is_viewable and parameter.dtype is torch.float32
        return self.alias

    def release(self) -> None:
        self.alias, self.address, self.is_gatherable = None, 0, False
        self.renewals += 1


class Group:
    """Some parameters, each once."""

    __slots__ = ("mask", "members")

    def __init__(self, members: list[Tracked]) -> None:
        self.members = members
        self.mask = sum(tracked.bit for tracked in members)


class Parameters:
    """A loop asks for the same few groups on every step, so they are kept until one dies."""

    def __init__(self) -> None:
        self.all: list[Tracked] = []
        self.live: dict[int, Tracked] = {}
        self.before_death: Callable[[Tracked], None] = lambda _: None
        self._groups: dict[tuple[int, ...] | int, Group] = {}

    def find(self, parameter: Tensor) -> Tracked | None:
        return self.live.get(id(parameter))

    def track(self, parameter: Tensor) -> Tracked:
        tracked = self.live.get(id(parameter))
        if tracked is None:
            tracked = Tracked(len(self.all), parameter)
            self.all.append(tracked)
            self.live[tracked.key] = tracked
            self._groups.clear()
            self.attach(tracked, parameter)
        tracked.dtype = parameter.dtype
        if not tracked.values and tensors.is_readable(parameter):
            tracked.values = parameter.numel()
        return tracked

    def attach(self, tracked: Tracked, parameter: Tensor) -> None:
        def died(_: object) -> None:
            self.before_death(tracked)
            tracked.release()
            self.live.pop(tracked.key, None)
            self._groups.clear()

        tracked.ref = weakref.ref(parameter, died)

    def mask(self, parameters: Iterable[Tensor]) -> int:
        mask = 0
        for parameter in parameters:
            mask |= self.track(parameter).bit
        return mask

    def group(self, parameters: list[Tensor]) -> Group:
        key = tuple(map(id, parameters))
        return self._groups.get(key) or self._keep(key, dict.fromkeys(map(self.track, parameters)))

    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> Group:
        return self.group([p for group in optimizer.param_groups for p in group["params"]])

    def among(self, mask: int = -1) -> Group:
        """The living ones."""
        return self._groups.get(mask) or self._keep(
            mask, (tracked for tracked in list(self.live.values()) if tracked.bit & mask)
        )

    def _keep(self, key: tuple[int, ...] | int, members: Iterable[Tracked]) -> Group:
        group = Group(list(members))
        if len(self._groups) >= _MOST_GROUPS:
            self._groups.clear()
        self._groups[key] = group
        return group
