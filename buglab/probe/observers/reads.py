"""Calls of `item`, `tolist`, `numpy` and `detach`."""

import functools
from typing import Any

from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.observers.checkpoints import CheckpointObserver
from buglab.probe.recorder import Observation
from buglab.trace.events import Read


def _scalar(tensor: Tensor) -> float | None:
    is_scalar = tensor.numel() == 1 and tensor.is_floating_point() and tensors.is_readable(tensor)
    return float(tensors.item(tensor)) if is_scalar else None


class ReadObserver:
    def __init__(self, context: Context, checkpoints: CheckpointObserver) -> None:
        self._context, self._checkpoints = context, checkpoints
        self._recent: dict[tuple[int, str], Read] = {}
        self._events_seen = 0
        for method in ("item", "tolist", "numpy"):
            context.recorder.patch(Tensor, method, functools.partial(self._read, method))
        context.recorder.patch(Tensor, "detach", self._detached)

    def _read(self, method: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        recorder = self._context.recorder
        if len(recorder.events) != self._events_seen:
            self._recent.clear()
        stack = recorder.stacks.current()
        key = id(stack), method
        if key in self._recent:
            self._recent[key].count += 1
        else:
            self._recent[key] = Read(
                recorder.step,
                stack,
                method=method,
                direct=recorder.called_by_user(),
                graph=tensor.requires_grad,
                of_loss=tensor in self._context.losses,
            )
            if recorder.step < WATCHED_STEPS and tensor.grad_fn is not None:
                self._recent[key].value = _scalar(tensor)
            recorder.events.append(self._recent[key])
        self._events_seen = len(recorder.events)

    def _detached(self, tensor: Tensor, /) -> Observation | None:
        if self._checkpoints.is_weight_view(tensor):
            return self._checkpoints.view_taken(tensor)
        matters = tensor.grad_fn is not None or tensor in self._context.losses
        if matters and self._context.recorder.called_by_user():
            self._read("detach", tensor)
        return None
