"""How often an evaluation's predictions equal its labels, where the script compares the two."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.parameters import ParameterSet
from buglab.probe.recorder import MUTED, Observation
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Forward, Update
from buglab.trace.model import Agreement, Trace

_METHODS = {"__eq__": True, "eq": True, "__ne__": False, "ne": False}


class AgreementObserver(UpdateListener):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._found: list[Agreement] = []
        self._pass: tuple[int, int] | None = None  # its position and rows, until one comparison
        self._is_patched = False
        context.updates.listeners.append(self)
        context.after_forward.append(self._called)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._pass = None

    def finish(self, trace: Trace) -> None:
        for each in self._found:
            each.position = self._context.readings.final_position(each.position)
        trace.agreements = self._found

    def _called(self, module: nn.Module, event: Forward) -> None:
        recorder = self._context.recorder
        is_scoring = event.step and not (module.training and torch.is_grad_enabled())
        self._pass = None
        if is_scoring:
            events = recorder.events  # other observers may have added theirs since
            at = next(at for at in reversed(range(len(events))) if events[at] is event)
            self._pass = at, event.rows
        if is_scoring and not self._is_patched:
            self._is_patched = True
            for name, is_equal in _METHODS.items():
                recorder.patch(Tensor, name, functools.partial(self._compared, is_equal))

    def _compared(self, is_equal: bool, one: Tensor, /, other: Any = None) -> Observation | None:
        if self._pass is None or type(one) is not Tensor or type(other) is not Tensor:
            return None
        position, rows = self._pass
        # With another shape it picks out a class or the padding, or is a broadcast.
        if one.shape != other.shape or one.numel() < max(rows, 2) or not tensors.is_readable(one):
            return None
        self._pass = None
        return self._count(is_equal, position)

    def _count(self, is_equal: bool, position: int) -> Observation:
        result = yield MUTED
        found = Agreement(position, result.numel())
        true = self._context.readings.number(result.sum())

        def note() -> None:
            found.equal = int(true.value if is_equal else found.values - true.value)

        self._context.readings.then(note)
        self._found.append(found)
