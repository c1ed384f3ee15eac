"""Recording updates, whether an optimizer or the script's own arithmetic made them."""

import math
from threading import get_ident
from typing import TYPE_CHECKING

import numpy as np

from buglab.probe import accelerators, tensors
from buglab.probe.gradients import norm_of
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.readings import Number
from buglab.probe.snapshots import SKETCH_LENGTH, WeightSampler
from buglab.trace.events import Nudge, Update
from buglab.trace.model import Trace
from buglab.trace.sites import Stack
from buglab.trace.watch import BlindSpot

if TYPE_CHECKING:
    from buglab.probe.context import Context

_ALWAYS_DIGESTED = 8
_WATCHED_PASSES = 3


def is_milestone(step: int) -> bool:
    """Whether costly measurements are due: on the first updates, and then at each doubling."""
    return step <= _ALWAYS_DIGESTED or step.bit_count() == 1


class UpdateListener:
    """Is told of each update. The methods are called in this order."""

    def gradient_ready(self, step: int, group: ParameterSet, scale: Number, ahead: bool) -> None:
        """The gradients are complete, times `scale`. With `ahead`, the step has yet to use them."""

    def weights_updated(self, event: Update, trained: ParameterSet) -> None:
        """The weights have moved, and are about to be sampled."""

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        """The event is complete, once the readings have arrived."""

    def finish(self, trace: Trace) -> None:
        """The run is over."""


class UpdateRecorder:
    """Counts the steps, and completes each `Update` with the weights' sketch and digest."""

    def __init__(self, context: "Context", max_steps: int | None) -> None:
        self._context, self._max_steps = context, max_steps
        self._recorder, self._readings = context.recorder, context.readings
        self._parameters, self._gradients = context.parameters, context.gradients
        self.sampler = WeightSampler(context.readings)
        self.listeners: list[UpdateListener] = []
        self.in_step = False  # an optimizer is running its closure, and may move weights meanwhile
        self.in_optimizers = 0
        self.passes_since_update = 0
        self._sharing_step: set[int | None] = set()
        self._undigested: list[tuple[Update, ParameterSet]] = []
        self._nudged = 0
        self._moves_by_hand = False
        self._hand_site: Stack = ()
        self._watched_passes = 0

    def stop_at_limit(self, optimizer: int | None = None) -> None:
        """End a run at its step limit, but only as the next step begins, after any evaluation."""
        if self._max_steps is None or self._recorder.step < self._max_steps:
            return
        if optimizer is None or not self._shares_step(optimizer):
            self._recorder.stop("")

    def prepare(self, mask: int) -> None:
        """Sample and digest the parameters that have not been updated yet."""
        new = ParameterSet(
            [t for t in self._parameters.among(mask).members if t.first_digest is None]
        )
        self.sampler.resample(new)
        accelerators.notice(new.weights)
        for tracked in new.members:
            tracked.first_digest = tracked.digest() or 0
            if tracked.alias is None:  # it cannot be read, so it must not be reported as stuck
                self.sampler.moved |= tracked.bit

    def announce_gradient(
        self, event: Update, group: ParameterSet, scale: Number, ahead: bool
    ) -> None:
        step = self._recorder.step + (not self._shares_step(event.optimizer))
        for listener in self.listeners:
            listener.gradient_ready(step, group, scale, ahead)

    def record(self, event: Update) -> None:
        """Fill in the event and add it to the trace, once the weights have been updated."""
        recorder, gradients, graphs = self._recorder, self._gradients, self._context.graphs
        event.live_graphs, event.kept_steps = graphs.live, graphs.kept_steps
        if self._shares_step(event.optimizer):
            event.kept_steps = max(event.kept_steps - 1, 0)
        else:
            if event.kept_steps:
                graphs.find_holder()
            recorder.step += 1
            self._sharing_step.clear()
            self._undigested.clear()
        self._sharing_step.add(event.optimizer)
        self.passes_since_update = 0

        event.step = recorder.step
        recorder.events.append(event)
        gradients.ever_reached |= event.with_gradient
        # Parameters that never had a gradient are left out, so that filtering them is no change.
        trained = self._parameters.among(event.params & gradients.ever_reached)
        before = b""

        def note_start() -> None:
            nonlocal before
            before, event.edited = _samples_of(trained), gradients.edited & event.params
            self._nudged &= ~event.params

        self._readings.then(note_start)
        gradients.forget(event.params)
        for listener in self.listeners:
            listener.weights_updated(event, trained)
        self.sampler.resample_later(trained)
        self._readings.then(lambda: _fill_sketch(event, before, _samples_of(trained)))
        if is_milestone(event.step):
            if any(tracked.alias is None for tracked in trained.members):
                recorder.blind_spots.add(BlindSpot.UNREADABLE_WEIGHTS)
            event.digest = tensors.digest_of_all(trained.weights)
        else:
            self._undigested.append((event, trained))
        memory = self._context.memory
        event.memory, event.device_memory = memory.read(), memory.on_gpu()
        for listener in self.listeners:
            listener.update_recorded(event, trained)
        self._context.update_finished()
        if event.step >= _ALWAYS_DIGESTED:
            self._readings.start_batching()

    def digest_latest(self) -> None:
        """Digest the weights of the latest update before they change or are freed."""
        undigested, self._undigested = self._undigested, []
        for event, trained in undigested:
            if not self.sampler.resample(trained):
                event.digest = tensors.digest_of_all(trained.weights)

    def before_death(self, tracked: TrackedParameter) -> None:
        if tracked.alias is not None and self._recorder.thread == get_ident():
            with self._recorder.own_work("a parameter's end"):
                self.notice_hand_updates()
                self.digest_latest()
                self.sampler.check_moved(tracked)

    def notice_hand_updates(self) -> None:
        """Record an update made with no optimizer: weights with an unused gradient have moved."""
        gradients = self._gradients
        if not gradients.maybe_unused or self.in_step:
            return
        if self._readings.batching and not self._moves_by_hand:
            chosen = self._parameters.among(gradients.maybe_unused)
            if not self.sampler.were_written(chosen):
                self._notice_moves_later(chosen)
                return
        self._readings.flush()
        unused = gradients.maybe_unused = gradients.unused
        chosen = self._parameters.among(unused)
        samples = [tracked.sample for tracked in chosen.members]
        moved = self.sampler.resample(chosen)
        if not moved or self._takes_as_nudge(
            moved, self._recorder.step, len(self._recorder.events)
        ):
            return
        for tracked, sample in zip(chosen.members, samples, strict=True):
            tracked.sample = sample
        if not moved & self.in_optimizers:
            chosen = self._parameters.among(unused & ~self.in_optimizers)
        event = Update(0, self._hand_site, params=chosen.mask, grad_norm=norm_of(chosen))
        event.with_gradient = chosen.mask & self._gradients.holding
        self.record(event)
        self._readings.flush()
        self._nudged |= moved & self.in_optimizers

    def _takes_as_nudge(self, moved: int, step: int, position: int) -> bool:
        """Record a `Nudge` for a single move between two optimizer steps, as in SAM."""
        self._moves_by_hand = True
        if not moved & self.in_optimizers or moved & self._nudged:
            return False
        self._nudged |= moved
        self._gradients.unused &= ~moved
        self._readings.insert(position, Nudge(step, self._hand_site, moved))
        return True

    def _notice_moves_later(self, chosen: ParameterSet) -> None:
        """Check for a move through `.data` when the samples arrive, too late to count it."""
        recorder = self._recorder
        step, position = recorder.step, len(recorder.events)

        def check() -> None:
            moved = self.sampler.changed & self._gradients.unused
            if moved and not self._takes_as_nudge(moved, step, position):
                recorder.blind_spots.add(BlindSpot.UNCOUNTED_UPDATES)
                recorder.note("some updates by hand, through `.data`, were seen too late to count")

        self.sampler.resample_later(chosen)
        self._readings.then(check)

    def watch_for_hand_sites(self, reached: int) -> None:
        """After an early backward pass, find the lines that update or zero gradients by hand."""
        if self._watched_passes >= _WATCHED_PASSES and (self._hand_site or self.in_optimizers):
            return
        if self._watched_passes >= 16 * _WATCHED_PASSES:
            return
        self._watched_passes += 1
        this_pass, last_step = self._watched_passes, self._recorder.step + 1
        # Only the smallest parameter is checked, because this runs after every line.
        holders = self._parameters.among(reached & self._gradients.holding).members
        chosen = [tracked for tracked in holders if tracked.alias is not None]
        if not chosen:
            return
        smallest = min(chosen, key=lambda tracked: tracked.values)
        is_loose = not smallest.bit & self.in_optimizers
        weights = [smallest.digest()]

        def check(line: Stack) -> bool:
            if smallest.ref() is None or self._watched_passes != this_pass:
                return True
            if self._recorder.step > last_step:
                return True
            if is_loose and weights and smallest.digest() != weights[0]:
                self._hand_site = line
                weights.clear()
            gradient = smallest.gradient
            if smallest.squared_norm and (gradient is None or not tensors.dense(gradient).any()):
                self._gradients.hand_clear_site = line
                return not (is_loose and weights)
            return not smallest.squared_norm or self.passes_since_update > 1

        self._context.lines.start(check, lines=1000)

    def _shares_step(self, optimizer: int | None) -> bool:
        sharing = self._sharing_step
        return bool(sharing) and not self.passes_since_update and optimizer not in sharing


def _samples_of(group: ParameterSet) -> bytes:
    return b"".join([tracked.sample for tracked in group.members])


@np.errstate(all="ignore")  # or NumPy would warn in the script's name
def _fill_sketch(event: Update, before: bytes, after: bytes) -> None:
    """Set an update's sketch and size, given the samples from before and after it."""
    old, new = (np.frombuffer(s).reshape(-1, SKETCH_LENGTH).sum(axis=0) for s in (before, after))
    change = new - old
    event.size = math.sqrt(np.vdot(change, change))
    event.sketch = new.astype("<f4").tobytes()
