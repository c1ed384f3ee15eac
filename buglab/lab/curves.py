"""A run's quantities over time, thinned for drawing."""

import math
from collections.abc import Collection, Iterable

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.printed_lines import MASK, Line, lines_of
from buglab.analysis.ranks import replica_distance
from buglab.analysis.run import Run, Step, union
from buglab.comparison import Cause
from buglab.comparison.precision import weight_distance
from buglab.lab import memory_growth
from buglab.lab.results import Change, PrintedNumber, Series
from buglab.trace.events import Backward, Update

MOST_POINTS = 320
Point = tuple[int, float | None]


def curves_of(run: Run, keep: int | None = None) -> dict[str, Series]:
    """`keep` is a step that thinning must leave, with its neighbours."""
    steps, missed = run.steps, _missed_updates(run)
    # Of several evaluations at one step, such as a training and a validation set, the last counts.
    evaluated = {
        _updates_due_before(evaluation, missed, run): loss
        for evaluation in run.evaluations
        if (loss := evaluation.loss) is not None
    }
    points: dict[str, Iterable[Point]] = {
        "loss": ((s.number, s.loss) for s in steps + missed),
        "validation_loss": evaluated.items(),
        "grad_norm": ((s.number, s.grad_norm) for s in steps),
        "grad_norm_before_clip": ((s.number, _norm_before_clip(s, run)) for s in steps),
        "lr": ((s.number, s.lrs[0]) for s in steps if s.lrs),
        "loss_scale": ((s.number, _loss_scale(s)) for s in steps),
        "kept_steps": ((s.number, s.updates[-1].kept_steps) for s in steps),
        "memory": memory_growth.growth_by_step(run),
        "device_memory": memory_growth.growth_by_step(run, memory_growth.on_device),
        "host_memory": memory_growth.growth_by_step(run, memory_growth.on_host),
        "evaluation_memory": memory_growth.growth_in_evaluation(run),
        "replica_distance": replica_distance(run),
    }
    return _thinned(points, keep)


def _missed_updates(run: Run) -> list[Step]:
    """Make up steps for backward passes after the last update, so that the loss curve goes on.

    Each has as many backward passes as the longest real step, and no update.
    """
    size = max((len(step.backwards) for step in run.steps), default=0)
    if not (size and run.trace.outcome.completed):
        return []
    last = len(run.steps)
    passes = [each for each in run.of(Backward) if each.step == last and each.accumulates]
    return [
        Step(last + 1 + index, backwards=passes[index * size : (index + 1) * size])
        for index in range(len(passes) // size)
    ]


def _updates_due_before(evaluation: Evaluation, missed: list[Step], run: Run) -> int:
    start = evaluation.forwards[0]
    passed = (run.position(step.backwards[-1]) < run.position(start) for step in missed)
    return evaluation.step + sum(passed)


def _loss_scale(step: Step) -> float | None:
    """The update's loss scale, or the backward pass's if the update bypassed the scaler."""
    return step.updates[0].scale or next((each.scale for each in step.backwards), None)


def _norm_before_clip(step: Step, run: Run) -> float | None:
    """A clip that comes before the step's backward pass measures another step's gradient."""
    if not (step.clips and step.backwards):
        return None
    clip = step.clips[-1]
    return clip.before if run.position(clip) > run.position(step.backwards[-1]) else None


def curves_by_rank(run: Run, keep: int | None = None) -> list[dict[str, Series]]:
    """Empty for one process."""

    def own(rank: Run) -> dict[str, Iterable[Point]]:
        return {
            "loss": ((s.number, s.loss) for s in rank.steps),
            "grad_norm": ((s.number, s.grad_norm) for s in rank.steps),
        }

    return [_thinned(own(rank), keep) for rank in run.ranks] if run.trace.peers else []


def gaps_between(old: Run, new: Run, keep: int | None = None) -> dict[str, Series]:
    """How far the two runs' weights and training losses are apart."""
    pairs = list(zip(*(run.steps + _missed_updates(run) for run in (old, new)), strict=False))
    points: dict[str, Iterable[Point]] = {
        "loss_gap": (
            (a.number, b.loss - a.loss)
            for a, b in pairs
            if a.loss is not None and b.loss is not None
        ),
    }
    # A sketch covers only trained weights, so it compares only if both runs train the same ones.
    if _trained_values(old) == _trained_values(new):
        points["weight_distance"] = (
            (a.number, weight_distance(_latest(old, a.number), _latest(new, a.number))[0])
            for a, _ in pairs
        )
    return _thinned(points, keep)


def _latest(run: Run, number: int) -> Step:
    """Step `number`, or the last step if the run made fewer updates."""
    return run.steps[min(number, len(run.steps)) - 1]


def _trained_values(run: Run) -> int:
    held = union(update.params for update in run.of(Update))
    reached = union(backward.reached for backward in run.of(Backward))
    return sum(cohort.values for cohort in run.trace.cohorts_in(held & reached))


def printed_number(
    old: Run, new: Run, changes: Iterable[Change], noisy: Collection[str]
) -> PrintedNumber | None:
    """The first printed number that differs, as a curve over each run."""
    change = next((change for change in changes if change.cause is Cause.PRINTED), None)
    if change is None:
        return None
    before, after = _lines_like(change.reference, old), _lines_like(change.mutant, new)
    if before is None or after is None:
        return None
    (a, old_lines), (b, new_lines) = before, after
    indices = (index for index, word in enumerate(a.words) if word == MASK)
    for column, (index, x, y) in enumerate(zip(indices, a.numbers, b.numbers, strict=False)):
        if x != y and a.key(index) not in noisy:
            sides = old_lines, new_lines
            by_update = all(len({line.step for line in side}) == len(side) for side in sides)
            label = a.label(index)
            curves = (_column_of(side, column, by_update) for side in sides)
            return PrintedNumber(label, "update" if by_update else "line", *curves)
    return None


def _lines_like(text: str, run: Run) -> tuple[Line, list[Line]] | None:
    """The line with this text, and all lines of its kind."""
    for by_step in lines_of(run).values():
        lines = [line for at_step in by_step.values() for line in at_step]
        if quoted := next((line for line in lines if line.text == text), None):
            return quoted, lines
    return None


def _column_of(lines: list[Line], column: int, by_update: bool) -> Series:
    return thin(
        [
            (line.step if by_update else number, float(line.numbers[column].replace(",", "")))
            for number, line in enumerate(lines, 1)
        ]
    )


def thin(
    points: list[tuple[int, float]], keep: int | None = None, most: int = MOST_POINTS
) -> Series:
    """Reduce a curve to about `most` points, keeping each stretch's extremes and first NaN."""
    chosen = points
    if len(points) > most:
        kept = {0, len(points) - 1}
        kept |= {i for i, (x, _) in enumerate(points) if keep is not None and abs(x - keep) <= 2}
        width = math.ceil(len(points) / (most // 3))
        for start in range(0, len(points), width):
            stretch = range(start, min(start + width, len(points)))
            finite = [i for i in stretch if math.isfinite(points[i][1])]
            kept.update([i for i in stretch if not math.isfinite(points[i][1])][:1])
            if finite:
                kept |= {extreme(finite, key=lambda i: points[i][1]) for extreme in (min, max)}
        chosen = [points[i] for i in sorted(kept)]
    return Series([x for x, _ in chosen], [rounded(y) for _, y in chosen])


def rounded(value: float | None, digits: int = 5) -> float | None:
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def _thinned(points: dict[str, Iterable[Point]], keep: int | None) -> dict[str, Series]:
    present = {name: [(x, y) for x, y in each if y is not None] for name, each in points.items()}
    return {name: thin(each, keep) for name, each in present.items() if each}
