"""Whether two runs trained alike, and if not, where they part."""

from collections.abc import Collection

from buglab.analysis.compare.after_rounding import follow
from buglab.analysis.compare.checkpoints import checkpoint_difference, noisy_scalars
from buglab.analysis.compare.difference import (
    Cause,
    Comparison,
    Difference,
    Ignored,
    Shown,
    between,
    site_of,
)
from buglab.analysis.compare.evaluations import evaluation_difference
from buglab.analysis.compare.first_step import first_parting, judge
from buglab.analysis.compare.memory import memory_difference
from buglab.analysis.compare.printed import noisy_numbers, printed_difference
from buglab.analysis.run import Run
from buglab.trace.events import Update

__all__ = ["Cause", "Comparison", "Difference", "Ignored", "Shown", "compare", "noisy_lines"]

_SAME_WEIGHTS = 2e-5  # for a metric that is computed in another order
_CLOSE_WEIGHTS = 5e-3


def compare(old: Run, new: Run, *, exact: bool = False, noisy: Collection[str] = ()) -> Comparison:
    result = Comparison(
        steps=min(old.trace.steps, new.trace.steps), evaluations=len(new.evaluations)
    )
    parting = first_parting(old, new)
    training, comparable_until = None, result.steps
    if parting is not None:
        result.weights_identical, comparable_until = False, parting - 1
        training = judge(old, new, parting, exact)
        if training is None:
            aftermath = follow(old, new, parting)
            result.rounding_from, result.uncompared = parting, aftermath.uncompared
            training, comparable_until = aftermath.difference, aftermath.close_until
    training = training or _length_difference(old, new, result)

    def tolerance_at(step: int) -> float | None:
        if step > comparable_until:
            return None
        if parting is not None and step >= parting:
            return _CLOSE_WEIGHTS
        return 0.0 if exact else _SAME_WEIGHTS

    found = [
        training,
        evaluation_difference(old, new, tolerance_at),
        printed_difference(old, new, tolerance_at, noisy),
        memory_difference(old, new),
    ]
    if training is None and _equally_capped(old, new):
        found.append(checkpoint_difference(old, new, tolerance_at, noisy))
    result.differences = sorted(filter(None, found), key=lambda difference: difference.order)
    return result


def noisy_lines(run: Run, rerun: Run) -> set[str]:
    return noisy_numbers(run, rerun) | noisy_scalars(run, rerun)


def _equally_capped(old: Run, new: Run) -> bool:
    return old.trace.steps == new.trace.steps or (old.ran_to_its_end and new.ran_to_its_end)


def _length_difference(old: Run, new: Run, result: Comparison) -> Difference | None:
    if old.trace.steps == new.trace.steps or len(old.of(Update)) == len(new.of(Update)):
        return None
    shorter = min(old, new, key=lambda run: run.trace.steps)
    if not shorter.ran_to_its_end and shorter.trace.steps == shorter.trace.setup.max_steps:
        result.uncompared.append(f"updates after {result.steps:,}, where one run was stopped")
        return None
    counts = [f"{r.trace.steps:,}{'' if r.ran_to_its_end else ' or more'}" for r in (old, new)]
    sites = [site_of(*run.of(Update)[-1:]) for run in (old, new)]
    return between(result.steps + 1, Cause.UPDATE, "the number of updates", counts, sites)
