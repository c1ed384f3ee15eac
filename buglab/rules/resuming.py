"""Compare a resumed run with an uninterrupted one, and name the state that it lost."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run, Step
from buglab.trace.events import Batch, Checkpoint, LoaderPass, Restore, ScheduleStep, StateKind
from buglab.trace.experiments import Obstacle
from buglab.trace.model import Moment
from buglab.trace.sites import Stack
from buglab.trace.watch import UPDATES_IN_A_PASS

_ROUNDING = 8 * float(np.finfo(np.float32).eps)
_HALF_ROUNDING = 2.0**-8  # of bfloat16, the coarser kind


class Lost(Enum):
    WEIGHTS = auto()
    PRECISION = auto()  # the checkpoint holds the weights in half precision
    OPTIMIZER = auto()
    SCHEDULE = auto()
    SCALER = auto()
    GENERATOR = auto()
    POSITION = auto()  # the epoch and the batch
    DATA = auto()  # the batches differ, and torch's generator does not
    UNTRAINED = auto()  # a buffer, or a copy of the model
    BEST = auto()  # the best score so far
    OTHER = auto()


_RESTORED_BY = {
    Lost.OPTIMIZER: StateKind.OPTIMIZER,
    Lost.SCHEDULE: StateKind.SCHEDULER,
    Lost.SCALER: StateKind.SCALER,
    Lost.GENERATOR: StateKind.GENERATOR,
}


@dataclass(frozen=True)
class Resumption:
    step: int  # the update after which the loaded checkpoint was saved
    lost: tuple[Lost, ...] = ()
    first_step: int = 0  # of the original run, where the two diverge
    saved_at: Stack = ()
    loaded_at: Stack = ()


def _saves(run: Run) -> list[Checkpoint]:
    return [each for each in run.of(Checkpoint) if each.action == "save" and each.contents]


def step_to_stop_at(run: Run) -> int | Obstacle:
    """Of the steps that save the largest kind of checkpoint, the nearest to the run's middle."""
    saves = [save for save in _saves(run) if 0 < save.step < run.trace.steps]
    if not saves:
        return Obstacle.NO_CHECKPOINT
    largest = max(saves, key=_size)
    steps = [save.step for save in saves if save.stack is largest.stack]
    if any(epoch.start.cut for epoch in training_epochs(run)):
        # A script that skips the batches it has had would be given a whole cut pass after them.
        steps = [step for step in steps if step % UPDATES_IN_A_PASS == 0]
    if not steps:
        return Obstacle.CHECKPOINT_IN_CUT_PASS
    return min(steps, key=lambda step: abs(2 * step - run.trace.steps))


def _size(save: Checkpoint) -> int:
    return save.contents[1] if save.contents else 0


def compare_resumed(original: Run, resumed: Run, stopped_after: int) -> Resumption | Obstacle:
    """`resumed` began on the files that there were after the update `stopped_after`."""
    origin = _origin(original, resumed, stopped_after)
    if origin is None and (rounded := _rounded_load(original, resumed, stopped_after)):
        return rounded
    step, loaded_at = origin or (stopped_after, ())
    pairs = list(zip(original.steps[step:], resumed.steps, strict=False))
    diverges = _first(pairs, lambda old, new: _sketches(old) != _sketches(new))
    if origin is None and (diverges is not None or not pairs):
        return Obstacle.CHECKPOINT_NOT_LOADED
    lost: dict[Lost, int] = {}  # with the index in `pairs` at which each first shows
    if diverges is not None:
        causes = _causes(original, resumed, pairs, diverges)
        if not causes and _is_rounding(*pairs[diverges]):
            return Obstacle.RESUME_ROUNDS
        lost = dict.fromkeys(causes or [Lost.OTHER], diverges)
    scales = _first(pairs[: None if diverges is None else diverges + 1], _differ("scale"))
    if scales is not None:
        lost[Lost.SCALER] = scales
    is_short = resumed.ran_to_its_end and step + resumed.trace.steps < original.trace.steps
    is_long = original.ran_to_its_end and step + resumed.trace.steps > original.trace.steps
    # Once the weights have diverged, early stopping may end the two runs at different times.
    if (is_short or is_long) and diverges is None:
        lost[Lost.POSITION] = len(pairs)
    if not lost:
        lost = _lost_beside_training(original, resumed, step, len(pairs))
    saves = [save for save in _saves(original) if save.step == step]
    kinds = [_RESTORED_BY.get(each) for each in lost]
    restores = (each for each in resumed.of(Restore) if not each.step and each.state in kinds)
    return Resumption(
        step,
        tuple(lost),
        step + 1 + min(lost.values(), default=0),
        max(saves, key=_size).stack if saves else (),
        next((restore.stack for restore in restores), loaded_at),
    )


def _origin(original: Run, resumed: Run, stopped_after: int) -> tuple[int, Stack] | None:
    """The step whose checkpoint the resumed run loaded, which may be an earlier one, and where."""
    saved = {save.step for save in _saves(original) if save.step <= stopped_after}
    copies = [w for w in original.trace.weights if w.moment is Moment.COPIED and w.step in saved]
    loads = [w for w in resumed.trace.weights if not w.step and w.moment is not Moment.CALLED]
    for copy in reversed(copies):
        for load in loads:
            # Weights that were saved in every step have no sketch to recognise them by.
            if load.sketch == copy.sketch if copy.sketch else load.moment is Moment.LOADED:
                return copy.step, load.stack
    # Weights that are copied by hand, or not at all, show no load.
    restores = (each for each in resumed.of(Restore) if each.state is StateKind.OPTIMIZER)
    restore = next((each for each in restores if not each.step), None)
    if restore is None or any(load.moment is Moment.LOADED for load in loads):
        return None
    return stopped_after, restore.stack


@np.errstate(all="ignore")
def _rounded_load(original: Run, resumed: Run, step: int) -> Resumption | None:
    """Find a load of the saved weights that is off by no more than half precision would make it."""
    copies = (w for w in original.trace.weights if w.moment is Moment.COPIED and w.step == step)
    loads = (w for w in resumed.trace.weights if w.moment is Moment.LOADED and not w.step)
    first, last = (_values(b"".join(_sketches(original.steps[at]))) for at in (0, step - 1))
    # After little training the initial weights are close too, and must not count as loaded.
    travelled = np.linalg.norm(last - first) if first.shape == last.shape else np.inf
    for copy, load in itertools.product(copies, loads):
        if copy.sketch and load.sketch:
            saved = _values(copy.sketch)
            allowed = min(_HALF_ROUNDING * np.linalg.norm(saved), travelled / 2)
            if np.linalg.norm(saved - _values(load.sketch)) < allowed:
                return Resumption(step, (Lost.PRECISION,), step + 1, copy.stack, copy.stack)
    return None


def _values(sketch: bytes) -> NDArray[np.float32]:
    return np.frombuffer(sketch, "<f4")


_Pairs = list[tuple[Step, Step]]


def _first(pairs: _Pairs, differ: Callable[[Step, Step], bool]) -> int | None:
    return next((index for index, pair in enumerate(pairs) if differ(*pair)), None)


def _differ(field: str) -> Callable[[Step, Step], bool]:
    def values(step: Step) -> list[object]:
        return [getattr(update, field) for update in step.updates]

    return lambda old, new: values(old) != values(new)


def _sketches(step: Step) -> list[bytes]:
    return [update.sketch for update in step.updates]


@np.errstate(all="ignore")
def _is_rounding(old: Step, new: Step) -> bool:
    a, b = (_values(b"".join(_sketches(step))) for step in (old, new))
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _ROUNDING * np.linalg.norm(a))


def _causes(original: Run, resumed: Run, pairs: _Pairs, diverges: int) -> list[Lost]:
    """List what differs before the weights diverge, and so cannot be an effect of that."""
    so_far, (old, new) = pairs[: diverges + 1], pairs[diverges]
    lost = []
    if _first(so_far, _differ("fresh_state")) is not None:
        lost.append(Lost.OPTIMIZER)
    restored = {each.state for each in resumed.of(Restore) if not each.step}
    rates = _first(pairs, lambda old, new: not _rates_agree(old, new))
    # The first step's events begin before the checkpoint, or with winding a schedule forward.
    positions = _first(pairs[1:], lambda old, new: _positions(old) != _positions(new))
    # The current rate is kept in the optimizer, and the position in the schedule is not.
    is_cause = rates is not None and rates <= diverges
    if rates is not None and positions is not None and (is_cause or not original.follows_a_metric):
        lost.append(Lost.SCHEDULE)
    elif is_cause:
        only_optimizer = StateKind.SCHEDULER in restored and StateKind.OPTIMIZER not in restored
        lost.append(Lost.OPTIMIZER if only_optimizer else Lost.SCHEDULE)
    batches = [[forward.inputs for forward in step.forwards[:1]] for step in (old, new)]
    states = [[forward.rng for forward in step.forwards[:1]] for step in (old, new)]
    draws_differ = states[0] != states[1] and len({each.rng for each in original.training}) > 1
    planned = original.trace.steps - pairs[0][0].number + 1
    miscounts = original.ran_to_its_end and resumed.trace.steps != planned
    if batches[0] != batches[1]:
        if _batch_in_epoch(original, old) != _batch_in_epoch(resumed, new) or miscounts:
            lost.append(Lost.POSITION)
        else:
            lost.append(Lost.GENERATOR if draws_differ else Lost.DATA)
    elif old.loss != new.loss:
        if draws_differ:
            lost.append(Lost.GENERATOR)
        elif not diverges and _is_far(old, new):
            lost.append(Lost.WEIGHTS)
    return list(dict.fromkeys(lost))


@np.errstate(all="ignore")
def _is_far(old: Step, new: Step) -> bool:
    """Whether the weights are further apart than these two updates could have taken them."""
    a, b = (_values(b"".join(_sketches(step))) for step in (old, new))
    return a.shape != b.shape or bool(np.linalg.norm(a - b) > 1.01 * (old.size + new.size))


def _rates_agree(old: Step, new: Step) -> bool:
    return len(old.lrs) == len(new.lrs) and bool(np.allclose(old.lrs, new.lrs, _ROUNDING, 0))


def _positions(step: Step) -> list[float]:
    return [event.position for event in step.events if isinstance(event, ScheduleStep)]


def _batch_in_epoch(run: Run, step: Step) -> int:
    """How many batches the latest loader had given in its pass, when the step's model ran."""
    given: Counter[int] = Counter()
    latest = 0
    for event in run.trace.events[: run.position(step.forwards[0])] if step.forwards else ():
        if isinstance(event, LoaderPass):
            given[event.loader] = 0
        elif isinstance(event, Batch):
            given[latest := event.loader] += 1
    return given[latest]


def _lost_beside_training(original: Run, resumed: Run, step: int, length: int) -> dict[Lost, int]:
    """Find lost state that leaves the updates alone, and changes an evaluation or a save."""

    def outputs(run: Run, offset: int) -> dict[tuple[int, str, object], object]:
        forwards = (f for each in run.evaluations for f in each.forwards if f.stack)
        return {
            (f.step - offset, f.stack[-1].place, f.inputs): f.outputs
            for f in forwards
            if 0 < f.step - offset <= length and f.outputs
        }

    def saves(run: Run, offset: int) -> set[tuple[int, str]]:
        inside = (s for s in _saves(run) if 0 < s.step - offset < length and s.stack)
        return {(save.step - offset, save.stack[-1].place) for save in inside}

    old, new = outputs(original, step), outputs(resumed, 0)
    if differing := [key[0] for key in old if key in new and old[key] != new[key]]:
        return {Lost.UNTRAINED: min(differing) - 1}
    if extra := saves(resumed, 0) - saves(original, step):
        return {Lost.BEST: min(extra)[0] - 1}
    return {}
