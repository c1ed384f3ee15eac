"""FSDP2, which puts a whole stand-in in a sharded parameter's place while its module runs."""

import sys
import weakref
from typing import Any

from torch import Tensor

from buglab.probe.context import Context
from buglab.probe.imports import when_imported

_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed._composable.fsdp._fsdp_param",  # before torch 2.6
)


class ShardingObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        for name in _MODULES:
            when_imported(name, lambda name=name: self._watch(name))  # type: ignore[misc]

    def _watch(self, module: str) -> None:
        with self._context.recorder.own_work("FSDP"):
            kind = sys.modules[module].FSDPParam
            self._context.recorder.patch(kind, "_setattr_on_modules", self._swapped)

    def _swapped(self, state: Any, /, parameter: Tensor) -> None:
        parameters = self._context.parameters
        if parameter is not state.sharded_param and parameters.find(parameter) is None:
            tracked, ref = parameters.track(state.sharded_param), weakref.ref(state)
            parameters.stand_ins[parameter] = tracked
            tracked.unreduced = lambda: _unreduced_gradient(ref())


def _unreduced_gradient(state: Any) -> Tensor | None:
    """What has piled up on the stand-in, after `set_requires_gradient_sync(False)`."""
    widened: Tensor | None = getattr(state, "unsharded_accumulated_grad", None)
    stand_in = getattr(state, "_unsharded_param", None)
    return widened if widened is not None or stand_in is None else stand_in.grad
