"""Name the state that a resumed run lost.

`buglab.comparison` finds where it diverges from the rest of an uninterrupted run.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run, Step
from buglab.comparison.difference import Cause
from buglab.comparison.evaluations import first_other_output
from buglab.comparison.first_step import first_divergence, rate_difference
from buglab.comparison.precision import FLOAT32, projected_distance, projected_norm, weight_distance
from buglab.trace.events import (
    Batch,
    Checkpoint,
    LoaderPass,
    Restore,
    ScheduleStep,
    StateKind,
    Update,
)
from buglab.trace.experiments import Obstacle
from buglab.trace.model import Moment
from buglab.trace.sites import Stack
from buglab.trace.watch import UPDATES_IN_A_PASS

_ROUNDING = 8 * FLOAT32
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
    rest, resumed = _after_step(original, step), _after_step(resumed, 0)
    diverges_at, length = first_divergence(rest, resumed), min(len(rest.steps), len(resumed.steps))
    if origin is None and (diverges_at or not length):
        return Obstacle.CHECKPOINT_NOT_LOADED
    lost: dict[Lost, int] = {}  # with the resumed run's step at which each first shows
    if diverges_at:
        causes = _causes(original, rest, resumed, diverges_at)
        distance, norm = weight_distance(*(run.steps[diverges_at - 1] for run in (rest, resumed)))
        if not causes and distance <= _ROUNDING * norm:
            return Obstacle.RESUME_ROUNDS
        lost = dict.fromkeys(causes or [Lost.OTHER], diverges_at)
    scales = _first_other(rest.steps[:diverges_at], resumed.steps, _scales)
    if scales:
        lost[Lost.SCALER] = scales
    shorter = min(rest, resumed, key=lambda run: len(run.steps))
    # Once the weights have diverged, early stopping may end the two runs at different times.
    if len(rest.steps) != len(resumed.steps) and shorter.ran_to_its_end and not diverges_at:
        lost[Lost.POSITION] = length + 1
    lost = lost or _lost_beside_training(rest, resumed, length)
    saves = [save for save in _saves(original) if save.step == step]
    kinds = [_RESTORED_BY.get(each) for each in lost]
    restores = (each for each in resumed.of(Restore) if not each.step and each.state in kinds)
    return Resumption(
        step,
        tuple(lost),
        step + min(lost.values(), default=1),
        max(saves, key=_size).stack if saves else (),
        next((restore.stack for restore in restores), loaded_at),
    )


def _after_step(run: Run, step: int) -> Run:
    """What rank 0 did after this update, with the later steps numbered from 1."""
    later = (each for each in run.trace.events if each.step >= step + isinstance(each, Update))
    events = [replace(each, step=each.step - step) for each in later]
    for event in events:
        if isinstance(event, Update):
            event.digest = None  # the moment at which it is taken depends on the step's number
    return Run(replace(run.trace, events=events, peers=[]))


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


def _rounded_load(original: Run, resumed: Run, step: int) -> Resumption | None:
    """Find a load of the saved weights that is off by no more than half precision would make it."""
    copies = (w for w in original.trace.weights if w.moment is Moment.COPIED and w.step == step)
    loads = (w for w in resumed.trace.weights if w.moment is Moment.LOADED and not w.step)
    # After little training the initial weights are close too, and must not count as loaded.
    travelled, _ = weight_distance(original.steps[0], original.steps[step - 1])
    for copy, load in itertools.product(copies, loads):
        if copy.sketch and load.sketch:
            allowed = min(_HALF_ROUNDING * projected_norm(copy.sketch), travelled / 2)
            if projected_distance([copy.sketch], [load.sketch]) < allowed:
                return Resumption(step, (Lost.PRECISION,), step + 1, copy.stack, copy.stack)
    return None


def _first_other(old: list[Step], new: list[Step], read: Callable[[Step], object]) -> int | None:
    return next((a.number for a, b in zip(old, new, strict=False) if read(a) != read(b)), None)


def _scales(step: Step) -> list[float | None]:
    return [update.scale for update in step.updates]


def _causes(original: Run, rest: Run, resumed: Run, diverges_at: int) -> list[Lost]:
    """List what differs before the weights diverge, and so cannot be an effect of that."""
    lost = []
    so_far = rest.steps[:diverges_at]
    if _first_other(so_far, resumed.steps, lambda step: [u.fresh_state for u in step.updates]):
        lost.append(Lost.OPTIMIZER)
    restored = {each.state for each in resumed.of(Restore) if not each.step}
    pairs = zip(rest.steps, resumed.steps, strict=False)
    found = (rate_difference(rest, resumed, *pair, _ROUNDING) for pair in pairs)
    rates = next((each.step for each in found if each and each.cause is Cause.LR), None)
    # The first step's events begin before the checkpoint, or with winding a schedule forward.
    positions = _first_other(rest.steps[1:], resumed.steps[1:], _positions)
    # The current rate is kept in the optimizer, and the position in the schedule is not.
    is_cause = rates is not None and rates <= diverges_at
    if rates and positions and (is_cause or not original.follows_a_metric):
        lost.append(Lost.SCHEDULE)
    elif is_cause:
        only_optimizer = StateKind.SCHEDULER in restored and StateKind.OPTIMIZER not in restored
        lost.append(Lost.OPTIMIZER if only_optimizer else Lost.SCHEDULE)
    old = original.steps[len(original.steps) - len(rest.steps) + diverges_at - 1]
    new = resumed.steps[diverges_at - 1]
    batches = [[forward.inputs for forward in step.forwards[:1]] for step in (old, new)]
    states = [[forward.rng for forward in step.forwards[:1]] for step in (old, new)]
    draws_differ = states[0] != states[1] and len({each.rng for each in original.training}) > 1
    miscounts = original.ran_to_its_end and len(resumed.steps) != len(rest.steps)
    if batches[0] != batches[1]:
        if _batch_in_epoch(original, old) != _batch_in_epoch(resumed, new) or miscounts:
            lost.append(Lost.POSITION)
        else:
            lost.append(Lost.GENERATOR if draws_differ else Lost.DATA)
    elif old.loss != new.loss:
        reach = sum(update.size for update in old.updates + new.updates)
        if draws_differ:
            lost.append(Lost.GENERATOR)
        elif diverges_at == 1 and weight_distance(old, new)[0] > 1.01 * reach:
            lost.append(Lost.WEIGHTS)  # the updates alone could not have taken them so far apart
    return list(dict.fromkeys(lost))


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


def _lost_beside_training(rest: Run, resumed: Run, length: int) -> dict[Lost, int]:
    """Find lost state that leaves the updates alone, and changes an evaluation or a save."""
    if evaluation := first_other_output(rest, resumed):
        return {Lost.UNTRAINED: evaluation.step}
    old, new = (
        {(s.step, s.stack[-1].place) for s in _saves(run) if 0 < s.step < length and s.stack}
        for run in (rest, resumed)
    )
    return {Lost.BEST: min(new - old)[0]} if new - old else {}
