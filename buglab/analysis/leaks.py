"""Autograd graphs that are built for nothing, or kept alive after their update."""

from buglab.analysis.run import Run, by_call_site
from buglab.trace.events import Backward, Event, Forward, GraphHeld, Sum, Update

_LEAST_KEPT_STEPS = 3


def first_leaking_update(run: Run) -> Update | None:
    """The first update at which more old graphs are alive than a loop's variables account for."""
    # A variable such as `loss` holds one old graph for each call site that builds one.
    sites = len(by_call_site(forward for forward in run.of(Forward) if forward.graph))
    least = max(_LEAST_KEPT_STEPS, min(sites, 8) + 1)
    return next((update for update in run.of(Update) if update.kept_steps >= least), None)


def most_kept_steps(run: Run) -> int:
    return max((update.kept_steps for update in run.of(Update)), default=0)


def evaluation_graphs(run: Run) -> list[Forward]:
    return [f for evaluation in run.evaluations for f in evaluation.forwards if f.graph]


def needless_graphs(run: Run) -> list[Forward]:
    """The evaluation passes that built a graph for nothing."""
    return [forward for forward in evaluation_graphs(run) if not is_cut_short(run, forward)]


def is_cut_short(run: Run, forward: Forward) -> bool:
    """Whether the step limit may have ended the run between this forward pass and its backward."""
    at_the_cap = not run.ran_to_its_end and forward.step == run.trace.steps > 0
    return at_the_cap and forward.graph and forward.training


def likely_holder(run: Run, leaking: Update) -> Event:
    """The event whose line most likely keeps the graphs of earlier steps alive."""
    sums = [event for event in run.of(Sum) if not event.consumed]
    chains = [group for group in by_call_site(sums) if any(s.constant is None for s in group)]
    # A running total starts as a plain number, and has a graph from then on.
    totals = [chain[0] for chain in chains if chain[0].constant is not None]
    others = [chain[0] for chain in chains]
    return [*totals, *run.of(GraphHeld), *others, *run.of(Backward), leaking][0]
