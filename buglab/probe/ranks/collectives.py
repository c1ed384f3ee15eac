"""What the ranks exchange: collectives, and the DDP and FSDP wrappers that make most of them.

DDP's collectives do not pass through the functions of `distributed`, so they are seen in the
dispatcher.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.parameters import TrackedParameter
from buglab.probe.recorder import Observation
from buglab.trace.ranks import Collective, Exchange, Standing, Subject, Wrapped, WrapperCall
from buglab.trace.sites import Stack

_OPERATORS = {
    Exchange.ALL_REDUCE: ("allreduce_", "allreduce_coalesced_"),
    Exchange.REDUCE: ("reduce_",),
    Exchange.REDUCE_SCATTER: (
        *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    ),
    Exchange.ALL_GATHER: (
        *("allgather_", "_allgather_base_"),
        *("allgather_coalesced_", "allgather_into_tensor_coalesced_"),
    ),
    Exchange.GATHER: ("gather_", "gather_into_tensor_"),
    Exchange.BROADCAST: ("broadcast_",),
    Exchange.SCATTER: ("scatter_",),
    Exchange.ALL_TO_ALL: ("alltoall_", "alltoall_base_"),
    Exchange.BARRIER: ("barrier", "monitored_barrier_"),
    Exchange.SEND: ("send",),
    Exchange.RECV: ("recv_", "recv_any_source_"),
}
_NEW_OPERATORS = ("gather_into_tensor_",)  # which an older torch lacks
_WRAPPERS = (
    *("torch.nn.parallel", "torch.distributed.algorithms.join"),
    *("torch.distributed.fsdp", "torch.distributed._composable"),
)
_MOST_BY_WRAPPERS = 20_000  # FSDP makes three for each layer in each step
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",  # before torch 2.6
)


def observe_operator(
    library: torch.library.Library, operator: Any, observer: Callable[..., None]
) -> None:
    """Give `observer` the arguments after each call, for as long as the library lives."""
    # Every call passes this key, just above the device's kernel, and few operators use it.
    key = torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = operator.redispatch(keys & below, *args, **kwargs)
        observer(*args, **kwargs)
        return result

    library.impl(operator, kernel, key.name, with_keyset=True)


class CollectiveObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_wrappers = 0
        self._subjects: dict[tuple[int, int], Subject | None] = {}  # by call site and size
        self._library = torch.library.Library("c10d", "IMPL")
        for kind, names in _OPERATORS.items():
            for name in names:
                if name in _NEW_OPERATORS and not hasattr(torch.ops.c10d, name):
                    continue
                with context.recorder.own_work(name):
                    operator = getattr(torch.ops.c10d, name).default
                    observe_operator(self._library, operator, functools.partial(self._began, kind))

    def _began(self, kind: Exchange, first: object, /, *args: Any, **kwargs: Any) -> None:
        context, recorder = self._context, self._context.recorder
        # A device's backward pass runs in a thread of its own, while the script's waits.
        if recorder.thread is None or not (recorder.thread == get_ident() or context.in_backward):
            return
        by_wrapper = context.in_backward or _is_wrappers(sys._getframe(2))
        self._by_wrappers += by_wrapper
        if by_wrapper and self._by_wrappers > _MOST_BY_WRAPPERS:
            return
        with recorder.own_work("a collective"):
            stack = recorder.stacks.of(sys._current_frames()[recorder.thread])
            boxed = next(each for each in args if isinstance(each, torch.ScriptObject))
            group = distributed.get_process_group_ranks(distributed.ProcessGroup.unbox(boxed))
            given = [] if kind is Exchange.BARRIER else tensors.operands(first)
            size = sum(tensor.numel() for tensor in given)
            event = Collective(recorder.step, stack, kind, size, tuple(group), by_wrapper)
            if given and not by_wrapper:
                if (id(stack), size) not in self._subjects:
                    self._subjects[id(stack), size] = self._subject_of(given[0])
                event.carries = self._subjects[id(stack), size]
            recorder.events.append(event)

    def _subject_of(self, tensor: Tensor) -> Subject | None:
        for tracked in self._context.parameters.among().members:
            if _is_same_memory(tensor, tracked.ref()):
                return Subject.WEIGHTS
            if _is_same_memory(tensor, tracked.gradient):
                return Subject.GRADIENTS
        return None


def _is_same_memory(one: Tensor, other: Any) -> bool:
    if not (tensors.is_strided(one) and tensors.is_strided(other)):
        return False
    return bool(one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr() != 0)


def _is_wrappers(frame: FrameType | None) -> bool:
    """Whether DDP or FSDP is among torch's own frames that led to the call."""
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("torch."):
        if module.startswith(_WRAPPERS):
            return True
        frame = frame.f_back
    return False


class WrapperObserver:
    def __init__(self, context: Context, after_ddp_init: Callable[[], None]) -> None:
        self._context, self._after_ddp_init = context, after_ddp_init
        self.standings: dict[TrackedParameter, Standing] = {}
        self.made_at: dict[int, Stack] = {}  # by a Parameter's id, for one that is in no module
        self._no_sync_at: Stack = ()
        context.recorder.patch(nn.Parameter, "__new__", self._parameter_made)
        context.recorder.patch(DistributedDataParallel, "__init__", self._replicated)
        context.recorder.patch(DistributedDataParallel, "__setattr__", self._attribute_set)
        context.recorder.patch(DistributedDataParallel, "forward", self._called)
        patch_on_import = context.recorder.patch_on_import
        patch_on_import(_FSDP1, "FullyShardedDataParallel.__init__", self._flattened)
        for module in _FSDP2:
            patch_on_import(module, "FSDPParamGroup.__init__", self._sharded)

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
        self._after_ddp_init()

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
