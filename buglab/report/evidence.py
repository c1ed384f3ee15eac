"""Measurements made visible: a leak's line and an effect's interval."""

import itertools
import math
from dataclasses import dataclass

from buglab.analysis.wording import count
from buglab.lab.claims.cases import Case
from buglab.lab.claims.core import LARGE_MEMORY
from buglab.lab.results import Effect, Fit, Series
from buglab.report.charts import Chart, Charts

_OF_TRAINING = (
    "The large chart shows the memory held at each update, counted from the first. "
    "Both runs rise a little at the start, as torch allocates what it needs once."
)
_OF_EVALUATION = (
    "The large chart shows the memory in use before one evaluation, and then its peak in each "
    "forward pass. A short last batch needs less."
)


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


def memory_caption(case: Case) -> str:
    """Say how to read the memory chart that leads a panel. Empty where another chart leads."""
    if case.row.telling_curve == "evaluation_memory":
        return _OF_EVALUATION
    if case.row.telling_curve != "memory":
        return ""
    sentences, leak = [_OF_TRAINING], case.mutant.measures.leak
    if leak and leak.drops:
        sentences.append(
            "The mutant's curve drops as an epoch begins, when the script lets go of one epoch's "
            "graphs. A longer epoch would climb higher."
            if leak.drops_between_epochs
            else "The mutant's curve drops wherever the script lets go of graphs that it kept."
        )
        kept = itertools.pairwise(y or 0 for y in case.mutant.curves.get("kept_steps", Series()).y)
        if left := round(min((after for before, after in kept if after < before), default=0)):
            sentences.append(f"After a drop, it still holds the graphs of {count(left, 'step')}.")
    return " ".join(sentences)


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
