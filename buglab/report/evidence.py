"""Measurements made visible: the timeline of a step, a leak's line, an effect's interval."""

import difflib
import math
from dataclasses import dataclass

from buglab.lab.claims.cases import Case
from buglab.lab.claims.claim_checks import LARGE_MEMORY
from buglab.lab.results import Effect, Fit, Moment, Row, Series
from buglab.report.charts import Chart, Charts


@dataclass(frozen=True)
class Beat:
    moment: Moment
    event: str  # what happened to the gradient
    has_gradient: bool  # afterwards
    is_odd: bool  # the other side has no such call at this point


def timelines(row: Row) -> dict[str, list[Beat]]:
    sides = {"reference": row.reference_timeline, "mutant": row.timeline}
    if not all(sides.values()):
        return {}
    old, new = (
        [(moment.action, moment.text.strip()) for moment in side] for side in sides.values()
    )
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return {
        name: _beats(moments, {b[side] + offset for b in blocks for offset in range(b.size)})
        for side, (name, moments) in enumerate(sides.items())
    }


def _beats(moments: list[Moment], shared: set[int]) -> list[Beat]:
    beats: list[Beat] = []
    before: float | None = None
    for index, moment in enumerate(moments):
        had_gradient = bool(beats) and beats[-1].has_gradient
        # An overflow has no finite norm, yet the backward pass did leave a gradient.
        has_gradient = bool(moment.grad_norm) or (
            moment.grad_norm is None
            and moment.action != "clear"
            and (had_gradient or moment.action == "backward")
        )
        shrank = bool(before and moment.grad_norm and moment.grad_norm < before * 0.999)
        overflowed = has_gradient and moment.grad_norm is None
        event = {
            "backward": "added to" if had_gradient else "made" if has_gradient else "none made",
            "clear": "wiped",
            "unscale": "unscaled" if shrank else "",
            "clip": "clipped" if shrank else "under the limit" if has_gradient else "none to clip",
            "step": "used" if has_gradient else "none to use",
        }.get(moment.action, "")
        if moment.action == "step" and moment.skipped:
            event = "not used"
        elif overflowed and moment.action in ("backward", "clip", "step"):
            event = "not finite" if moment.action == "clip" else f"{event}, not finite"
        beats.append(Beat(moment, event, has_gradient, index not in shared))
        before = moment.grad_norm
    return beats


@dataclass(frozen=True)
class Leak:
    fit: Fit
    chart: Chart
    projected: int  # steps or batches until LARGE_MEMORY


def leak_of(case: Case, charts: Charts) -> Leak | None:
    fit = case.mutant.measures.leak
    if fit is None or not (fit.slope > 0 and fit.points.x and math.isfinite(fit.intercept)):
        return None
    ends = [fit.points.x[0], fit.points.x[-1]]
    line = Series(ends, [fit.intercept + fit.slope * x for x in ends])
    lines = [("points", "measured", [fit.points]), ("fit", "fit", [line])]
    chart = charts.add("Memory while graphs pile up", lines, unit="B", x_title=fit.per)
    until = max(0.0, (LARGE_MEMORY - fit.intercept) / fit.slope)
    return Leak(fit, chart, int(float(f"{until:.2g}")))


@dataclass(frozen=True)
class Interval:
    effect: Effect
    reading: str
    # Percentages of the drawing's width, with zero in the middle.
    low: float
    mean: float
    high: float


def interval_of(effect: Effect | None) -> Interval | None:
    if effect is None or not math.isfinite(effect.low + effect.mean + effect.high):
        return None
    reach = max(abs(effect.low), abs(effect.high))
    if not reach:
        reading = "It is the same on every seed."
    elif effect.low <= 0 <= effect.high:
        reading = "The interval includes zero, so these seeds do not establish the change."
    else:
        reading = f"The mutant is reliably {'lower' if effect.high < 0 else 'higher'}."
    low, mean, high = (50 + 46 * v / (reach or 1) for v in (effect.low, effect.mean, effect.high))
    return Interval(effect, reading, round(low, 1), round(mean, 1), round(high, 1))
