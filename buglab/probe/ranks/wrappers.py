"""DDP and FSDP: which parameters they take on, and whether a forward pass goes through them."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from buglab.probe.context import Context
from buglab.probe.imports import when_imported
from buglab.probe.parameters import TrackedParameter
from buglab.probe.ranks.hand_edits import HandEditObserver
from buglab.probe.recorder import Observation
from buglab.trace.ranks import Standing, Wrapped, WrapperCall
from buglab.trace.sites import Stack

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",  # before torch 2.6
)


class WrapperObserver:
    def __init__(self, context: Context, edits: HandEditObserver) -> None:
        self._context, self._edits = context, edits
        self.standings: dict[TrackedParameter, Standing] = {}
        self.made_at: dict[int, Stack] = {}  # by a Parameter's id: one in no module has no other
        self._no_sync_at: Stack = ()
        context.recorder.patch(nn.Parameter, "__new__", self._parameter_made)
        context.recorder.patch(DistributedDataParallel, "__init__", self._replicated)
        context.recorder.patch(DistributedDataParallel, "__setattr__", self._attribute_set)
        context.recorder.patch(DistributedDataParallel, "forward", self._called)
        self._watch_building(_FSDP1, "FullyShardedDataParallel", self._flattened)
        for module in _FSDP2:
            self._watch_building(module, "FSDPParamGroup", self._sharded)

    def _watch_building(self, module: str, kind: str, observer: Any) -> None:
        def patch() -> None:
            with self._context.recorder.own_work("FSDP"):
                self._context.recorder.patch(
                    getattr(sys.modules[module], kind), "__init__", observer
                )

        when_imported(module, patch)

    def _parameter_made(self, *args: Any, **kwargs: Any) -> Observation:
        self.made_at[id((yield None))] = self._context.recorder.stacks.current()

    def _replicated(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        for name, parameter in wrapper.module.named_parameters():
            standing = Standing.AVERAGED if parameter.requires_grad else Standing.FROZEN
            if name in wrapper.parameters_to_ignore:
                standing = Standing.EXEMPT
            self.standings[self._context.parameters.track(parameter)] = standing
        event = self._context.recorder.emit(Wrapped, group=_ranks_of(wrapper.process_group))
        kinds = {kind for module in wrapper.modules() for kind in type(module).__mro__}
        members = (each for kind in kinds for each in vars(kind).values())
        bare = (inspect.unwrap(each) for each in members if inspect.isfunction(each))
        codes = (each.__code__ for each in bare if inspect.isfunction(each))
        owns = self._context.recorder.stacks.owns
        event.methods = tuple(sorted({code.co_name for code in codes if owns(code.co_filename)}))
        self._edits.watch_weights()

    def _flattened(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        for parameter in (*wrapper.parameters(), *wrapper.params):  # the latter may be hidden
            self.standings[self._context.parameters.track(parameter)] = Standing.SHARDED
        self._context.recorder.emit(Wrapped, group=_ranks_of(wrapper.process_group), shards=True)

    def _sharded(self, state: Any, whole: list[Tensor], /, *args: Any, **kw: Any) -> Observation:
        known = filter(None, map(self._context.parameters.find, whole))
        replaced = sum(tracked.bit for tracked in known)
        yield None
        group = tuple(sorted(state.mesh_info.mesh.mesh.flatten().tolist()))
        self._context.recorder.emit(Wrapped, group=group, shards=True, replaced=replaced)

    def _attribute_set(self, wrapper: object, name: str, value: object, /) -> None:
        if name == "require_backward_grad_sync" and not value:  # by `no_sync`, or by the script
            self._no_sync_at = self._context.recorder.stacks.current()

    def _called(self, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        if torch.is_grad_enabled():
            averages = bool(wrapper.require_backward_grad_sync)
            no_sync_at = () if averages else self._no_sync_at
            self._context.recorder.emit(WrapperCall, averages=averages, no_sync_at=no_sync_at)


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(distributed.get_process_group_ranks(group))
