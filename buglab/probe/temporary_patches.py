"""Patches that last for the first updates only, on calls that are too common to watch for long."""

from collections.abc import Callable, Iterable

from torch import Tensor

from buglab.probe.context import Context
from buglab.probe.recorder import Observer

WATCHED_STEPS = 4


class EarlyPatches:
    """Functions of `torch` itself are left alone: TorchScript and modes know them by identity."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._undo: list[Callable[[], None]] = []
        context.each_step.append(self._undo_when_done)

    def watch(self, tensor_methods: Iterable[str], observer: Observer) -> None:
        self._undo += (self._recorder.patch(Tensor, name, observer) for name in tensor_methods)

    def _undo_when_done(self) -> None:
        while self._undo and self._recorder.step >= WATCHED_STEPS:
            self._undo.pop()()
