"""The lines at which a script itself changes weights, gradients or learning rates."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import SimpleNamespace

from torch import Tensor
from torch.optim import Optimizer

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.parameters import TrackedParameter
from buglab.probe.recorder import WeakMap
from buglab.probe.updates import is_milestone, sample_weights
from buglab.trace.events import Forward, Update
from buglab.trace.ranks import HandEdit, Subject
from buglab.trace.sites import Stack

_WATCHED_LINES = 200
_AT_EACH_END = 4  # only so many parameters are checked, since that happens after every line


class HandEditObserver:
    def __init__(self, context: Context) -> None:
        self._context, self._recorder = context, context.recorder
        self._handed_out = WeakMap[tuple[Stack, tuple[float, ...]]]()
        context.around_backward.append(self._backward)
        context.after_each_update.append(self._updated)
        if not context.recorder.may_compile:  # Dynamo traces an optimizer through this attribute
            groups = property(self._groups_read, self._groups_set)
            setattr(Optimizer, "param_groups", groups)  # noqa: B010

    def watch_weights(self) -> None:
        """Find the lines that change the weights, from now until the next forward pass."""
        self._watch(Subject.WEIGHTS, lambda chosen: sample_weights(chosen).now())

    def _updated(self, step: int) -> None:
        if step < WATCHED_STEPS:
            self.watch_weights()

    @contextlib.contextmanager
    def _backward(self, roots: list[Tensor]) -> Iterator[None]:
        def read(chosen: list[TrackedParameter]) -> object:
            held = [tracked.gradient for tracked in chosen if tracked.gradient is not None]
            return str(tensors.squared_norms(held))  # as text, NaN equals itself

        yield
        if is_milestone(self._recorder.step + 1) and not self._context.readings.batching:
            self._watch(Subject.GRADIENTS, read)

    def _watch(self, subject: Subject, read: Callable[[list[TrackedParameter]], object]) -> None:
        recorder, live = self._recorder, self._context.parameters.among().members
        chosen = list(dict.fromkeys(live[:_AT_EACH_END] + live[-_AT_EACH_END:]))
        last, seen = read(chosen), len(recorder.events)

        def check(line: Stack) -> bool:
            nonlocal last, seen
            if any(isinstance(event, Forward | Update) for event in recorder.events[seen:]):
                return True
            before, last, seen = last, read(chosen), len(recorder.events)
            if before != last:
                recorder.events.append(HandEdit(recorder.step, line, subject))
            return False

        self._context.lines.start(check, _WATCHED_LINES)

    def _groups_set(self, optimizer: Optimizer, groups: object) -> None:
        vars(optimizer)["param_groups"] = groups

    def _groups_read(self, optimizer: Optimizer) -> object:
        """A rate that has changed since the script was handed the groups was set at that line."""
        if (groups := vars(optimizer).get("param_groups")) is None:
            raise AttributeError("param_groups")
        recorder, earlier = self._recorder, self._handed_out.get(optimizer)
        is_scripts = recorder.stacks.owns(sys._getframe(1).f_code.co_filename)
        if recorder.thread == get_ident() and (earlier or is_scripts):
            with recorder.own_work("a learning rate"):
                rates = learning_rates(SimpleNamespace(param_groups=groups))
                if earlier and earlier[1] != rates:
                    recorder.events.append(HandEdit(recorder.step, earlier[0], Subject.RATES))
                self._handed_out.pop(optimizer, None)
                if is_scripts:
                    self._handed_out[optimizer] = recorder.stacks.current(), rates
        return groups
