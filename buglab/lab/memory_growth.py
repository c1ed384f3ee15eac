"""Memory over a run, in bytes: its curves, its peaks and a leak's slope."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from buglab.analysis.leaks import first_leaking_update
from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run
from buglab.trace.events import Backward, Forward, Update

_LEAST_READINGS = 8
PER_STEP, PER_BATCH = "step", "evaluation batch"
Point = tuple[int, float]


@dataclass(frozen=True)
class Reading:
    position: int  # in steps, or in evaluation batches
    graphs: int  # alive
    memory: int


@dataclass(frozen=True)
class Leak:
    """Memory while graphs pile up, in stretches that each count from their own first reading."""

    per: str
    stretches: list[list[Point]]

    @property
    def points(self) -> list[Point]:
        return sorted(itertools.chain(*self.stretches))

    @property
    def slope(self) -> float:
        """Bytes per step or batch. A median, which a short batch or a cache does not affect."""
        rises = itertools.chain(*map(itertools.pairwise, self.stretches))
        return statistics.median((y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in rises)


def on_device(update: Update) -> int | None:
    return update.device_memory


def on_host(update: Update) -> int | None:
    """None on the CPU, where the host's memory is the whole curve already."""
    if update.memory is None or update.device_memory is None:
        return None
    return update.memory - update.device_memory


def growth_by_step(
    run: Run, level_at: Callable[[Update], int | None] = lambda update: update.memory
) -> list[Point]:
    """The memory in use at each update, minus that at the first."""
    levels = [(step.number, level_at(step.updates[-1])) for step in run.steps]
    return _above(levels[0][1], levels) if levels else []


def growth_in_evaluation(run: Run) -> list[Point]:
    """The memory before the longest evaluation, and then the peak of each of its passes.

    Like the peaks below, it counts from the level before the run's first forward pass.
    """
    evaluation = max(run.evaluations, key=lambda each: len(each.forwards), default=None)
    if evaluation is None:
        return []
    levels = [evaluation.forwards[0].memory_before, *(each.memory for each in evaluation.forwards)]
    return _above(_level_at_start(run), enumerate(levels))


def _above(start: int | None, levels: Iterable[tuple[int, int | None]]) -> list[Point]:
    """In whole kilobytes, because the heap's own bookkeeping moves the last digits."""
    if start is None:
        return []
    return [(x, float(round(level - start, -3))) for x, level in levels if level is not None]


def _level_at_start(run: Run) -> int | None:
    return next((forward.memory_before for forward in run.of(Forward)), None)


def leak_of(run: Run) -> Leak | None:
    """None where no graphs leak up, or where too few readings show it."""
    if first_leaking_update(run) is not None:
        per, series = PER_STEP, [_at_updates(run)]
    else:
        per, series = PER_BATCH, [_at_batches(each.forwards) for each in run.evaluations]
    leak = Leak(per, [stretch for readings in series for stretch in _stretches(readings)])
    return leak if len(leak.points) >= _LEAST_READINGS else None


def _at_updates(run: Run) -> Iterator[Reading]:
    for step in run.steps:
        if (update := step.updates[-1]).memory is not None:
            yield Reading(step.number, update.kept_steps, update.memory)


def _at_batches(forwards: Sequence[Forward]) -> Iterator[Reading]:
    """Read before each batch but the first, which also frees what the last evaluation left."""
    starts = (forward for forward in forwards if forward.stack == forwards[0].stack)
    for number, forward in enumerate(starts):
        if number and forward.memory_before is not None:
            yield Reading(number, forward.live_graphs, forward.memory_before)


def _stretches(readings: Iterable[Reading]) -> list[list[Point]]:
    """Split the readings wherever graphs are freed, and keep those at which graphs were added."""
    stretches: list[list[Reading]] = []
    for reading in readings:
        if not stretches or reading.graphs < stretches[-1][-1].graphs:
            stretches.append([reading])
        elif reading.graphs > stretches[-1][-1].graphs:
            stretches[-1].append(reading)
    return [
        [(each.position - own[0].position, float(each.memory - own[0].memory)) for each in own]
        for own in stretches
        if len(own) > 1
    ]


def releases(run: Run) -> list[int]:
    """The updates at which fewer graphs of earlier steps are alive than at the one before."""
    pairs = itertools.pairwise(_at_updates(run))
    return [after.position for before, after in pairs if after.graphs < before.graphs]


def epoch_starts(run: Run) -> set[int]:
    """The first update of each epoch."""
    return {epoch.start.step + 1 for epoch in training_epochs(run)}


def usual_change(run: Run) -> float | None:
    """The median change from one update to the next."""
    levels = [reading.memory for reading in _at_updates(run)]
    changes = [after - before for before, after in itertools.pairwise(levels)]
    return statistics.median(changes) if changes else None


def training_peak(run: Run) -> int | None:
    return _peak(run, [*run.training, *run.of(Backward), *run.of(Update)])


def evaluation_peak(run: Run) -> int | None:
    return _peak(run, [forward for each in run.evaluations for forward in each.forwards])


def _peak(run: Run, events: Iterable[Forward | Backward | Update]) -> int | None:
    """The highest reading at these events, above the level before the run's first forward pass."""
    start = _level_at_start(run)
    highest = max((event.memory for event in events if event.memory is not None), default=None)
    return None if start is None or highest is None else max(round(highest - start, -3), 0)
