"""Following each parameter through the updates, so that its replicas can be compared."""

import contextlib
import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from buglab.probe import fingerprints, tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.fingerprints import packed
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.ranks.collectives import WrapperObserver
from buglab.probe.readings import Number
from buglab.probe.tensors import Array
from buglab.probe.updates import UpdateListener, is_milestone, sample_weights
from buglab.trace.events import Checkpoint, Update
from buglab.trace.model import Trace
from buglab.trace.ranks import MARK, Collective, Exchange, GradientSketch, History, Standing

_MOST_MARKS = 2**16  # 1.3 MB; from then on, only the updates that are milestones
_LARGEST_FLOAT32 = 3.4e38


class Histories(UpdateListener):
    def __init__(self, context: Context, wrappers: WrapperObserver) -> None:
        self._context, self._wrappers = context, wrappers
        self._marks: dict[TrackedParameter, bytearray] = defaultdict(bytearray)
        self._count = 0
        self._before: dict[TrackedParameter, int] = {}
        self._after: dict[TrackedParameter, int] = {}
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
                self._sample_weights(reached)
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

    def _sample_weights(self, chosen: Iterable[TrackedParameter]) -> None:
        def keep(samples: dict[TrackedParameter, bytes]) -> None:
            self._before |= {tracked: zlib.crc32(sample) for tracked, sample in samples.items()}

        self._context.readings.later(sample_weights(chosen), keep)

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
                before = self._before.get(tracked, 0)
                after = self._after[tracked] = zlib.crc32(tracked.sample)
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
    rows = fingerprints.sample_each(list(found.values())).now() / (scale.value if scale else 1.0)
    return dict(zip(found, rows, strict=True))
