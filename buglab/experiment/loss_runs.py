"""Short further runs that settle what one run leaves open about its loss.

Each is made only for a run that shows the symptom, and writes its answer into that run's trace.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from buglab.analysis.loss_health import first_broken_update, open_terms, terms_of
from buglab.analysis.run import Run
from buglab.experiment.runs import LiveRun
from buglab.trace.experiments import Attempt, Experiment, Obstacle

_NUDGE = 1e-3  # far above float32's rounding, and too little to change what a model chooses


def examine_loss(first: LiveRun, run: Run) -> None:
    if run.trace.outcome.completed:
        _nudge_weights(first, run.ranks)
        _trace_not_finite(first, run.ranks)


def _again(first: LiveRun, steps: int, **watch: Any) -> list[Run]:
    job = replace(first.job, max_steps=steps, watch=replace(first.job.watch, **watch))
    trace = LiveRun(replace(job, experiments=False), first.runner).run.trace
    return list(map(Run, trace.ranks))


def _nudge_weights(first: LiveRun, ranks: Sequence[Run]) -> None:
    """Mark the terms with no graph that change when the trained weights do, on the same batch."""
    suspects = [open_terms(rank) for rank in ranks]
    if not any(suspects):
        return
    # The steps before the nudge show that the term repeats.
    step = 1 + max(term[0].step for terms in suspects for term in terms.values())
    nudged = _again(first, step + 1, nudge=_NUDGE, nudge_from=step)
    for rank, terms, other in zip(ranks, suspects, nudged, strict=False):
        again, obstacle = terms_of(other), None
        for key, term in terms.items():
            pairs = list(zip(term, again.get(key, []), strict=False))
            changed = [mine.step for mine, theirs in pairs if mine.constant != theirs.constant]
            if not pairs or pairs[-1][0].step < step or min(changed, default=step) < step:
                obstacle = Obstacle.RUN_NOT_REPEATABLE
            elif changed:
                term[0].of_weights = True
        rank.trace.attempts.append(Attempt(Experiment.LOSS_TERMS, obstacle))


def _trace_not_finite(first: LiveRun, ranks: Sequence[Run]) -> None:
    if updates := list(filter(None, map(first_broken_update, ranks))):
        again = _again(first, min(updates), not_finite_at=min(updates))
        # One rank's NaN reaches the others with its gradients.
        origin = next((each.trace.not_finite_at for each in again if each.trace.not_finite_at), ())
        for rank in ranks:
            rank.trace.not_finite_at = origin
