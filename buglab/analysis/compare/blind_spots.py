"""Why two runs that show no difference may still not be called the same."""

import math

import numpy as np

from buglab.analysis.compare.closeness import sketch_of
from buglab.analysis.run import Run
from buglab.trace.watch import BlindSpot

_REASONS = {
    BlindSpot.UNREADABLE_WEIGHTS: "it trains weights that buglab cannot read",
    BlindSpot.OTHER_THREAD: "it trains in a thread other than the main one, where nothing is seen",
    BlindSpot.OTHER_PROCESS: "it also trains in another process, where nothing is seen",
    BlindSpot.UNCOUNTED_UPDATES: "it began to update by hand, which an accelerator shows too late",
}


def why_unfit(run: Run) -> str | None:
    """Why agreeing with this run would prove nothing."""
    return next(filter(None, map(_why_unfit, run.ranks)), None)


def _why_unfit(run: Run) -> str | None:
    for spot in run.trace.blind_spots:
        return _REASONS[spot]
    for step in run.steps:
        if np.isnan(sketch_of(step)).any() or (
            math.isnan(step.grad_norm) and not step.skipped and _stays_lost(run)
        ):
            return f"it computes NaN from update {step.number:,} on, and one NaN equals any other"
    return None


def _stays_lost(run: Run) -> bool:
    """The sketch is a sample, and can miss a NaN that the gradient shows to the end."""
    return math.isnan(run.steps[-1].grad_norm) and not run.steps[-1].skipped
