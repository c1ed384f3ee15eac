"""A run's quantities over time, thinned for drawing."""

import math
from collections.abc import Iterable

from buglab.analysis.compare.closeness import weight_distance
from buglab.analysis.run import Run
from buglab.lab.results import Series

MOST_POINTS = 320
Point = tuple[int, float | None]


def curves_of(run: Run, keep: int | None = None) -> dict[str, Series]:
    """`keep` is a step that thinning must leave, with its neighbours."""
    steps = run.steps
    # Where there are several at one step, as for a training and a validation set, the last counts.
    evaluated = {
        evaluation.step: loss
        for evaluation in run.evaluations
        if (loss := evaluation.loss) is not None
    }
    start = next((s.updates[-1].memory for s in steps), None)
    points: dict[str, Iterable[Point]] = {
        "loss": ((s.number, s.loss) for s in steps),
        "validation_loss": evaluated.items(),
        "grad_norm": ((s.number, s.grad_norm) for s in steps),
        "grad_norm_before_clip": ((s.number, s.clips[-1].before) for s in steps if s.clips),
        "lr": ((s.number, s.lrs[0]) for s in steps if s.lrs),
        "loss_scale": ((s.number, s.updates[0].scale) for s in steps),
        "kept_steps": ((s.number, s.updates[-1].kept_steps) for s in steps),
        "memory": (
            (s.number, (s.updates[-1].memory or 0) - start) for s in steps if start is not None
        ),
    }
    return _thinned(points, keep)


def gaps_between(old: Run, new: Run, keep: int | None = None) -> dict[str, Series]:
    pairs = list(zip(old.steps, new.steps, strict=False))
    points: dict[str, Iterable[Point]] = {
        "weight_distance": ((a.number, weight_distance(a, b)[0]) for a, b in pairs),
        "loss_gap": (
            (a.number, b.loss - a.loss)
            for a, b in pairs
            if a.loss is not None and b.loss is not None
        ),
    }
    return _thinned(points, keep)


def thin(points: list[tuple[int, float]], keep: int | None = None) -> Series:
    """Each stretch keeps its lowest and highest point, and its first that is not finite."""
    chosen = points
    if len(points) > MOST_POINTS:
        kept = {0, len(points) - 1}
        kept |= {i for i, (x, _) in enumerate(points) if keep is not None and abs(x - keep) <= 2}
        width = math.ceil(len(points) / (MOST_POINTS // 3))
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
