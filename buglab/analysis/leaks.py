"""Graphs that outlive their use."""

from buglab.analysis.run import Run, by_place
from buglab.trace.events import Forward, Update

_LEAST_KEPT_STEPS = 3


def first_leaking_update(run: Run) -> Update | None:
    """A variable such as `loss` holds one old graph for each place that builds one. No more."""
    places = len(by_place(forward for forward in run.of(Forward) if forward.graph))
    least = max(_LEAST_KEPT_STEPS, min(places, 8) + 1)
    return next((update for update in run.of(Update) if update.kept_steps >= least), None)


def most_kept_steps(run: Run) -> int:
    return max((update.kept_steps for update in run.of(Update)), default=0)


def evaluation_graphs(run: Run) -> list[Forward]:
    return [f for evaluation in run.evaluations for f in evaluation.forwards if f.graph]
