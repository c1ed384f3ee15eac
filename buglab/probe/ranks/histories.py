"""What changes a rank's parameters: each update, and the lines at which the script edits them.

The rules compare these records between the ranks.
"""

import contextlib
import functools
import math
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from threading import get_ident
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.fingerprints import packed
from buglab.probe.observers.optimizers import learning_rates
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.ranks.collectives import WrapperObserver
from buglab.probe.readings import Number
from buglab.probe.recorder import WeakMap
from buglab.probe.snapshots import snapshot, snapshot_weights
from buglab.probe.tensors import Array
from buglab.probe.updates import UpdateListener, is_milestone
from buglab.trace.events import Checkpoint, Forward, Update
from buglab.trace.model import Trace
from buglab.trace.ranks import (
    MARK,
    Collective,
    Exchange,
    GradientSketch,
    HandEdit,
    History,
    Standing,
    Subject,
)
from buglab.trace.sites import Stack

_MOST_MARKS = 2**16  # 1.3 MB; from then on, only the updates that are milestones
_LARGEST_FLOAT32 = 3.4e38
_WATCHED_LINES = 200
_AT_EACH_END = 4  # only so many parameters are checked, since that happens after every line


class Histories(UpdateListener):
    """Records each parameter's weights and gradient norms, before and after each update."""

    def __init__(self, context: Context, wrappers: WrapperObserver) -> None:
        self._context, self._wrappers = context, wrappers
        self._marks: dict[TrackedParameter, bytearray] = defaultdict(bytearray)
        self._count = 0
        self._before: dict[TrackedParameter, bytes] = {}  # samples of the weights
        self._after: dict[TrackedParameter, bytes] = {}
        self._computed: dict[TrackedParameter, float] = {}
        self._sketches: dict[TrackedParameter, Array] = {}  # of the rank's own gradients
        context.around_backward.append(self._backward)

    def _is_kept(self, step: int) -> bool:
        return self._count < _MOST_MARKS or is_milestone(step)

    @contextlib.contextmanager
    def _backward(self, roots: list[Tensor]) -> Iterator[None]:
        context = self._context
        if not self._is_kept(context.recorder.step + 1):
            yield
            return
        with contextlib.ExitStack() as hooks:
            if context.recorder.step < WATCHED_STEPS:
                self._watch_own_gradients(hooks)
            yield
        reached = context.parameters.among(context.gradients.ever_reached).members
        if context.updates.passes_since_update == 1:
            if is_milestone(context.recorder.step + 1) or self._may_have_new_weights():
                context.readings.later(snapshot_weights(reached), self._before.update)
            else:
                context.readings.then(lambda: self._before.update(self._after))
        context.readings.then(lambda: self._computed.update((t, t.squared_norm) for t in reached))

    def _may_have_new_weights(self) -> bool:
        """Whether they may have been loaded, or sent by another rank, since the last update."""
        for event in reversed(self._context.recorder.events):
            if isinstance(event, Update | Checkpoint):
                return isinstance(event, Checkpoint)
            if isinstance(event, Collective) and (
                event.kind is Exchange.BROADCAST or not event.by_wrapper
            ):
                return True
        return False

    def _watch_own_gradients(self, hooks: contextlib.ExitStack) -> None:
        """Sketch what this pass adds to each gradient, before anything can average it."""
        context = self._context
        if not context.updates.passes_since_update:
            self._sketches = {}

        def arrived(tracked: TrackedParameter, gradient: Tensor) -> None:
            with context.recorder.own_work("a gradient"):
                for row in _sketches({tracked: gradient}, context.backward_scale).values():
                    self._sketches[tracked] = self._sketches.get(tracked, 0.0) + row

        for tracked in context.parameters.among().members:
            parameter = tracked.ref()
            if parameter is not None and parameter.requires_grad and tracked.shard is None:
                hooks.enter_context(parameter.register_hook(functools.partial(arrived, tracked)))

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        if step <= WATCHED_STEPS and ahead:
            applied = _sketches(
                {t: t.gradient for t in group.members if t in self._sketches}, scale
            )
            if applied:
                computed = packed(np.array([self._sketches[tracked] for tracked in applied]))
                got = packed(np.array(list(applied.values())))
                self._context.recorder.emit(GradientSketch, computed=computed, applied=got)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        def mark() -> None:
            for tracked in trained.members:
                norms = _norm(self._computed.get(tracked, 0.0)), _norm(tracked.squared_norm)
                self._after[tracked] = tracked.sample
                before, after = map(zlib.crc32, (self._before.get(tracked, b""), tracked.sample))
                self._marks[tracked] += MARK.pack(event.step, before, *norms, after)

        if self._is_kept(event.step):
            self._count += len(trained.members)
            self._context.readings.then(mark)

    def finish(self, trace: Trace) -> None:
        for tracked in filter(self._marks.__contains__, self._context.parameters.all):
            standing = self._wrappers.standings.get(tracked, Standing.OUTSIDE)
            if tracked.shard is not None and not tracked.shard.is_whole:
                standing = Standing.SHARDED
            built_at = tracked.built_at or self._wrappers.made_at.get(tracked.key, ())
            history = History(tracked.path, tracked.values, built_at, standing)
            history.initial, history.packed = tracked.first_digest or 0, bytes(self._marks[tracked])
            trace.histories.append(history)


def _norm(square: float) -> float:
    return math.sqrt(square) if square < _LARGEST_FLOAT32**2 else math.inf


@np.errstate(all="ignore")
def _sketches(
    gradients: dict[TrackedParameter, Tensor | None], scale: Number | None
) -> dict[TrackedParameter, Array]:
    found = {
        tracked: tensors.plain(each)
        for tracked, each in gradients.items()
        if each is not None and each.layout is torch.strided and tensors.local(each).numel()
    }
    rows = snapshot(list(found.values())).now() / (scale.value if scale else 1.0)
    return dict(zip(found, rows, strict=True))


class HandEditObserver:
    """Finds the lines at which the script itself changes weights, gradients or learning rates."""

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
        self._watch(Subject.WEIGHTS, lambda chosen: snapshot_weights(chosen).now())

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
