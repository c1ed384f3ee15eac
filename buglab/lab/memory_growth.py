"""Memory, in bytes: how fast it grows, and how high each phase takes it.

Libraries allocate caches and workspaces the first time that they do a thing, in sizes that depend
on the processor. Only what recurs is growth.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from buglab.analysis.leaks import first_leaking_update
from buglab.analysis.run import Run, Step
from buglab.trace.events import Checkpoint, Forward, Update

_WARM_UP = 4  # steps in which optimizer state is allocated, and the probe watches more closely
_LEAST_READINGS = 8
PER_STEP, PER_BATCH = "step", "evaluation batch"
Point = tuple[int, float]


@dataclass(frozen=True)
class Reading:
    position: int  # in steps, or in evaluation batches
    graphs: int  # alive
    memory: int
    rows: int  # of the batch that is alive


@dataclass(frozen=True)
class Pile:
    """Memory while graphs pile up. Each stretch counts from its own first reading."""

    per: str
    stretches: list[list[Point]]

    @property
    def points(self) -> list[Point]:
        return sorted(itertools.chain(*self.stretches))


def on_device(update: Update) -> int | None:
    return update.device_memory


def on_host(update: Update) -> int | None:
    """None without a device, where this is all the memory."""
    if update.memory is None or update.device_memory is None:
        return None
    return update.memory - update.device_memory


def growth_by_step(
    run: Run, level_at: Callable[[Update], int | None] = lambda update: update.memory
) -> list[Point]:
    """The level at each update after the warm-up, from the first, without one-off allocations.

    A step unlike any before it counts for no more than the later steps of its kind do. If there
    are none, it counts for no more than the usual step.
    """
    pairs = [
        (after.number, _kind(before, after), new - old)
        for before, after in itertools.pairwise(_settled(run))
        if (old := level_at(before.updates[-1])) is not None
        and (new := level_at(after.updates[-1])) is not None
    ]
    if not pairs:
        return []
    changes: dict[Hashable, list[int]] = defaultdict(list)
    for _, kind, change in pairs:
        changes[kind].append(change)
    usual = statistics.median(change for _, _, change in pairs)
    points = [(pairs[0][0] - 1, 0.0)]
    for number, kind, change in pairs:
        most = statistics.median(changes.pop(kind)[1:] or [usual]) if kind in changes else change
        points.append((number, points[-1][1] + min(change, most)))
    # The heap's own bookkeeping moves the last digits from run to run.
    return [(number, round(level, -3) + 0.0) for number, level in points]


def _settled(run: Run) -> list[Step]:
    return run.steps[_WARM_UP:]


def _kind(before: Step, after: Step) -> Hashable:
    """What ran between two updates, and what it left behind."""
    heavy = (event for event in after.events if isinstance(event, Forward | Checkpoint))
    work = frozenset((id(event.stack), getattr(event, "rows", 0)) for event in heavy)
    return work, _rows(before), after.updates[-1].live_graphs - before.updates[-1].live_graphs


def _rows(step: Step) -> int:
    return step.forwards[-1].rows if step.forwards else 0


def growth_in_evaluation(run: Run) -> list[Point]:
    """The peak of each pass of the last longest evaluation, above the level before its first."""
    evaluation = max(reversed(run.evaluations), key=lambda each: len(each.forwards), default=None)
    if evaluation is None or not evaluation.forwards:
        return []
    start = evaluation.forwards[0].memory_before
    peaks = [forward.memory for forward in evaluation.forwards if forward.memory is not None]
    return [] if start is None else list(enumerate(peak - start for peak in (start, *peaks)))


def pile_of(run: Run) -> Pile | None:
    """None where no graphs pile up, or where too few readings show it."""
    if first_leaking_update(run) is not None:
        per, series = PER_STEP, [list(_at_updates(run))]
    else:
        per, series = PER_BATCH, [list(_at_batches(each.forwards)) for each in run.evaluations]
    rises = [rise for readings in series for rise in _rises(readings)]
    # A short batch would bend the line. In some loops no two batches are of one size.
    for chosen in ([rise for rise in rises if rise[0].rows == rise[1].rows], rises):
        pile = Pile(per, _stretches(_without_jumps(chosen)))
        if len(pile.points) >= _LEAST_READINGS:
            return pile
    return None


def _at_updates(run: Run) -> Iterator[Reading]:
    for step in _settled(run):
        if (update := step.updates[-1]).memory is not None:
            yield Reading(step.number, update.kept_steps, update.memory, _rows(step))


def _at_batches(forwards: Sequence[Forward]) -> Iterator[Reading]:
    """Before each batch's first pass. The first batch also frees what the last evaluation left."""
    starts = (forward for forward in forwards if forward.stack == forwards[0].stack)
    for number, forward in enumerate(starts):
        if number and forward.memory_before is not None:
            yield Reading(number, forward.live_graphs, forward.memory_before, forward.rows)


Rise = tuple[Reading, Reading]


def _rises(readings: Iterable[Reading]) -> list[Rise]:
    """From one graph that is kept to the next, which need not be on the next step."""
    levels = [list(same) for _, same in itertools.groupby(readings, lambda each: each.graphs)]
    if len(levels) > 1 and len(levels[1]) > 1:
        del levels[0]  # it began before the first reading
    changed = [same[0] for same in levels]
    return [(a, b) for a, b in itertools.pairwise(changed) if b.graphs > a.graphs]


def _without_jumps(rises: Sequence[Rise]) -> list[Rise]:
    """Leave out a rise that is nearer to none or to two graphs' worth than to the usual one."""
    sizes = [(b.memory - a.memory) / (b.graphs - a.graphs) for a, b in rises]
    usual = statistics.median(sizes or [0])
    return [rise for rise, size in zip(rises, sizes, strict=True) if abs(size - usual) < usual / 2]


def _stretches(rises: Iterable[Rise]) -> list[list[Point]]:
    joined: list[list[Reading]] = []
    for before, after in rises:
        if not joined or joined[-1][-1] is not before:
            joined.append([before])
        joined[-1].append(after)
    return [
        [(each.position - own[0].position, float(each.memory - own[0].memory)) for each in own]
        for own in joined
    ]


def usual_change(run: Run) -> float | None:
    """The median change from one update to the next, which no jump moves."""
    levels = [reading.memory for reading in _at_updates(run)]
    changes = [after - before for before, after in itertools.pairwise(levels)]
    return statistics.median(changes) if changes else None


def training_peak(run: Run) -> int | None:
    steps = run.steps[2:]  # the optimizer has its state by then
    return _typical_peak([(s.forwards, [b.memory for b in s.backwards]) for s in steps])


def evaluation_peak(run: Run) -> int | None:
    return _typical_peak([(evaluation.forwards, []) for evaluation in run.evaluations])


def _typical_peak(phases: Sequence[tuple[list[Forward], list[int | None]]]) -> int | None:
    """Above the level at the phase's first forward pass."""
    peaks = []
    for forwards, others in phases:
        levels = [level for level in (*(f.memory for f in forwards), *others) if level is not None]
        if levels and forwards and (start := forwards[0].memory_before) is not None:
            peaks.append(max(max(levels) - start, 0))
    return round(statistics.median(peaks)) if peaks else None
