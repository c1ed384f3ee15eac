"""A column and a flat vector of the same length, which broadcast to a square."""

import functools
from typing import Any

from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.graphs import mark_when_consumed
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Broadcast

_MOST_EVENTS = 100


class BroadcastObserver:
    """Records such a broadcast between a prediction and its target. Others are often meant."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._events = 0
        # The latest broadcast that may be meant, with its shape.
        self._square: tuple[tuple[int, ...], Broadcast] | None = None
        for name in ("__add__", "__sub__", "__mul__"):
            context.watch_early([name], functools.partial(self._combined, name))

    def _combined(self, name: str, left: Tensor, right: Any, /) -> Observation | None:
        if not (tensors.is_readable(left) and tensors.is_readable(right)):
            return None
        if left.shape == right.shape or self._events >= _MOST_EVENTS:
            return None
        small, large = sorted((left, right), key=lambda side: (side.numel(), side.ndim))
        one_graph = left.requires_grad != right.requires_grad
        if small.ndim and small.shape[-1] > 1 and large.shape == (*small.shape, 1):
            shapes = f"{tuple(left.shape)} and {tuple(right.shape)}"
            event = Broadcast(self._recorder.step, self._recorder.stacks.current(), shapes)
            # A product with a weight that happens to be as long as the batch is a layer.
            is_layer = any(side.requires_grad and side.is_leaf for side in (left, right))
            if one_graph and (name == "__sub__" or (name == "__mul__" and not is_layer)):
                return self._record(event)
            self._square = (*small.shape, small.shape[-1]), event
        elif name == "__sub__" and one_graph and self._square is not None:
            shape, event = self._square
            fits = large.shape == shape and small.numel() == shape[0] and len(shape) == 2
            if fits and event.step == self._recorder.step:
                self._square = None
                return self._record(event)
        return None

    def _record(self, event: Broadcast) -> Observation:
        result = yield MUTED
        self._events += 1
        self._recorder.events.append(event)
        mark_when_consumed([result], event)
