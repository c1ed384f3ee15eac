"""Measurements made visible: a leak's line and an effect's interval."""

import math
from dataclasses import dataclass

from buglab.lab.claims.cases import Case
from buglab.lab.claims.claim_checks import LARGE_MEMORY
from buglab.lab.results import Effect, Fit, Series
from buglab.report.charts import Chart, Charts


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
