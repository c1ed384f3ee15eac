"""The parameters seen so far. Each is given one bit, so that an int mask is a set of them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.recorder import WeakMap
from buglab.probe.tensors import dtype_name, shard_of
from buglab.trace.model import Cohort, Trace
from buglab.trace.sites import Stack

_MOST_GROUPS = 64
_PARAMETER_SETS = (
    "params",
    "reached",
    "held",
    "with_gradient",
    "edited",
    "decayed",
    "decayed_vectors",
    "replaced",
    "moved",
    "ran_with_grad",
    "ran_in_train_mode",
)


class TrackedParameter:
    """What the probe knows of one parameter. It does not keep the parameter alive."""

    def __init__(self, number: int, parameter: Tensor) -> None:
        self.number = number
        self.shard = shard_of(parameter)
        # An empty shard is in no set: on this rank it has neither a gradient nor weights.
        self.bit = 0 if self.shard is not None and self.shard.is_empty else 1 << number
        self.key = id(parameter)
        self.ref: Callable[[], Tensor | None] = lambda: None
        self.unreduced: Callable[[], Tensor | None] | None = None  # a gradient that FSDP holds back
        self.values = 0  # on this rank
        self.dtype = parameter.dtype
        self.name = ""
        self.decay = 0.0  # the weight decay of its optimizer's group
        self.built_at: Stack = ()
        self.in_module = isinstance(parameter, torch.nn.Parameter)
        self.share = 1.0  # weighs its squared norms, so that the ranks' add up to the whole
        self.squared_norm = 0.0  # of its gradient, when last measured, times `share`
        self.mark: tuple[int, ...] | None = None  # that gradient's id and version counters
        self.sample = b""  # its part of the sketch, as float64 values
        self.first_digest: int | None = None
        # Shares the parameter's memory, so that its last weights can be read as it is freed.
        self.alias: Tensor | None = None
        self.address = 0

    @property
    def path(self) -> str:
        """Its name in `named_parameters()`. A bare tensor has none."""
        return self.name.partition(".")[2]

    @property
    def gradient(self) -> Tensor | None:
        if self.unreduced is not None and (held_back := self.unreduced()) is not None:
            return held_back
        parameter = self.ref()
        return parameter.grad if parameter is not None and parameter.is_leaf else None

    def follow(self) -> Tensor | None:
        """Return a detached alias of its local values, renewing it if the memory has moved."""
        parameter = self.ref()
        if parameter is None:
            parameter = self.alias
        elif self.shard is not None:
            parameter = tensors.local(parameter)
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
        return self.alias

    def digest(self) -> int | None:
        """An exact hash of its local values, or None if they cannot be read."""
        alias = self.follow()
        return None if alias is None else tensors.digest(alias)

    def release(self) -> None:
        self.alias, self.address = None, 0


class ParameterSet:
    """Distinct parameters, as a list and as a mask."""

    __slots__ = ("mask", "members")

    def __init__(self, members: list[TrackedParameter]) -> None:
        self.members = members
        self.mask = sum(tracked.bit for tracked in members)

    @property
    def weights(self) -> list[Tensor]:
        """The values of those that could be read when they were last sampled."""
        return [tracked.alias for tracked in self.members if tracked.alias is not None]


class ParameterRegistry:
    """Tracks parameters by identity, and caches the sets that a loop asks for on every step."""

    def __init__(self) -> None:
        self.all: list[TrackedParameter] = []
        self.live: dict[int, TrackedParameter] = {}
        self.stand_ins = WeakMap[TrackedParameter]()  # other objects that count as the parameter
        self.mesh: tuple[int, ...] = ()  # the most ranks that any is sharded over
        self.before_death: Callable[[TrackedParameter], None] = lambda _: None
        self._groups: dict[tuple[int, ...] | int, ParameterSet] = {}

    def find(self, parameter: Tensor) -> TrackedParameter | None:
        return self.live.get(id(parameter)) or self.stand_ins.get(parameter)

    def values_of(self, parameter: Tensor) -> Tensor:
        """This rank's values of a module's parameter, also while FSDP has swapped in a stand-in."""
        tracked = self.stand_ins.get(parameter)
        original = None if tracked is None else tracked.ref()
        return tensors.local(parameter if original is None else original)

    def track(self, parameter: Tensor) -> TrackedParameter:
        tracked = self.live.get(id(parameter))
        if tracked is None:
            if (original := self.stand_ins.get(parameter)) is not None:
                return original
            tracked = TrackedParameter(len(self.all), parameter)
            self.all.append(tracked)
            self.live[tracked.key] = tracked
            self._groups.clear()
            self.attach(tracked, parameter)
            self._set_shares(tracked)
        tracked.dtype = parameter.dtype
        if tensors.has_local_values(parameter):  # it may have been resized, or offloaded
            tracked.values = tensors.local(parameter).numel() or tracked.values
        return tracked

    def attach(self, tracked: TrackedParameter, parameter: Tensor) -> None:
        def died(_: object) -> None:
            self.before_death(tracked)
            tracked.release()
            self.live.pop(tracked.key, None)
            self._groups.clear()

        tracked.ref = weakref.ref(parameter, died)

    def _set_shares(self, new: TrackedParameter) -> None:
        shard, changed = new.shard, [new]
        if shard is not None and not shard.is_whole and len(shard.mesh) > len(self.mesh):
            self.mesh, changed = shard.mesh, self.all
        for tracked in changed if self.mesh else ():
            tracked.share = (tracked.shard.parts if tracked.shard else 1) / len(self.mesh)

    def mask(self, parameters: Iterable[Tensor]) -> int:
        mask = 0
        for parameter in parameters:
            mask |= self.track(parameter).bit
        return mask

    def group(self, parameters: list[Tensor]) -> ParameterSet:
        key = tuple(map(id, parameters))
        return self._groups.get(key) or self._keep(key, dict.fromkeys(map(self.track, parameters)))

    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> ParameterSet:
        return self.group([p for group in optimizer.param_groups for p in group["params"]])

    def among(self, mask: int = -1) -> ParameterSet:
        """Return the parameters in the mask that are still alive."""
        return self._groups.get(mask) or self._keep(
            mask, (tracked for tracked in list(self.live.values()) if tracked.bit & mask)
        )

    def _keep(
        self, key: tuple[int, ...] | int, members: Iterable[TrackedParameter]
    ) -> ParameterSet:
        group = ParameterSet([tracked for tracked in members if tracked.bit])
        if len(self._groups) >= _MOST_GROUPS:
            self._groups.clear()
        self._groups[key] = group
        return group


def allow_swaps(parameters: ParameterRegistry, maps: Sequence[WeakMap[Any]]) -> None:
    """Drop the probe's weak references during `swap_tensors`, which refuses them."""
    swap: Any = torch.utils.swap_tensors

    @functools.wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        found = [(tracked, t) for t in (t1, t2) if (tracked := parameters.find(t))]
        for tracked, _ in found:
            tracked.ref = lambda: None
            tracked.release()
        for known in maps:
            known.pop(t1, None)
            known.pop(t2, None)
        try:
            swap(t1, t2)
        finally:
            for tracked, tensor in found:
                parameters.attach(tracked, tensor)

    torch.utils.swap_tensors = swap_tensors


def group_into_cohorts(
    trace: Trace, parameters: Sequence[TrackedParameter], *, list_members: bool
) -> None:
    """Merge parameters that no event told apart into cohorts, which keeps a trace small.

    Every set in the trace is rewritten, from one bit per parameter to one bit per cohort.
    """
    records = (trace, *trace.models, *trace.events)
    sets_of = {
        kind: [name for name in _PARAMETER_SETS if hasattr(kind, name)]
        for kind in set(map(type, records))
    }
    slots = [(record, name) for record in records for name in sets_of[type(record)]]
    masks = {getattr(record, name) for record, name in slots}
    in_modules = sum(tracked.bit for tracked in parameters if tracked.in_module)
    groups = [sum(tracked.bit for tracked in parameters)]
    for mask in (*masks, in_modules):
        groups = [part for group in groups for part in (group & mask, group & ~mask) if part]
    groups.sort(key=lambda group: group & -group)

    trace.cohorts = [_describe_cohort(group, parameters, list_members) for group in groups]
    renumbered = {
        mask: sum(1 << number for number, group in enumerate(groups) if group & mask)
        for mask in masks
    }
    for record, name in slots:
        setattr(record, name, renumbered[getattr(record, name)])


def _describe_cohort(
    group: int, parameters: Sequence[TrackedParameter], list_members: bool
) -> Cohort:
    members = []
    while group:
        members.append(parameters[(group & -group).bit_length() - 1])
        group &= group - 1
    first = members[0]
    values = sum(tracked.values for tracked in members)
    dtypes = tuple(sorted({dtype_name(tracked.dtype) for tracked in members}))
    listed = tuple((each.name, each.values, each.decay) for each in members if list_members)
    return Cohort(len(members), values, first.name, first.built_at, first.in_module, dtypes, listed)
