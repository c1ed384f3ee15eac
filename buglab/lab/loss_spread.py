"""What a person who watches one run's loss would make of it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from buglab.analysis.run import Run
from buglab.lab.measures import final_loss, loss_is_finite
from buglab.lab.results import Effect

_LEAST_PROGRESS = 0.1  # as a share of the reference's
_LEAST_MARGIN = 0.01  # as a share of the mean, for seeds that vary little or not at all


@dataclass(frozen=True)
class Spread:
    """Where the reference's final loss falls, over seeds."""

    start: float | None  # the loss before any training
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, finals: Sequence[float | None], start: float | None) -> "Spread | None":
        values = [value for value in finals if value is not None and math.isfinite(value)]
        if not values:
            return None
        mean = statistics.fmean(values)
        margin = max(2 * statistics.stdev(values) if values[1:] else 0, _LEAST_MARGIN * abs(mean))
        return cls(start, mean, min(*values, mean - margin), max(*values, mean + margin))

    def looks(self, finals: Sequence[float | None]) -> str | None:
        """Of the middle run, where there are several."""
        values = sorted(v if math.isfinite(v) else math.inf for v in finals if v is not None)
        if not values:
            return None
        final = values[len(values) // 2]
        if final < self.low:
            return "better"
        if final <= self.high:
            return "normal"
        progress = 0.0 if self.start is None else self.start - self.mean
        learned_nothing = progress > 0 and final - self.mean > (1 - _LEAST_PROGRESS) * progress
        return "broken" if math.isinf(final) or learned_nothing else "worse"


def looks_of(runs: Sequence[Run], spread: Spread, metric: str) -> str | None:
    """Weights that never moved are broken, even where the seeds' spread reaches their loss."""
    return spread.looks(
        [
            final_loss(run, metric) if run.trace.moved and loss_is_finite(run, metric) else math.inf
            for run in runs
        ]
    )


def paired_effect(
    reference: Sequence[float | None], mutant: Sequence[float | None]
) -> Effect | None:
    pairs = list(zip(reference, mutant, strict=False))
    changes = [b - a for a, b in pairs if a is not None and b is not None]
    # Leaving out the seeds that broke would flatter the mutant.
    if len(changes) < max(len(pairs), 2) or not all(map(math.isfinite, changes)):
        return None
    from scipy.special import stdtrit

    mean, seeds = statistics.fmean(changes), len(changes)
    margin = float(stdtrit(seeds - 1, 0.975)) * statistics.stdev(changes) / math.sqrt(seeds)
    return Effect(seeds, mean, mean - margin, mean + margin)
