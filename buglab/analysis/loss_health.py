"""The terms of a loss that have no graph, and the update at which a run stops being finite."""

import itertools
import math
from collections import Counter, defaultdict

from buglab.analysis.run import Run, Step
from buglab.trace.events import Checkpoint, Read, Sum, Update
from buglab.trace.sites import Stack

Term = list[Sum]  # one addition, on each of the first steps
_Key = tuple[Stack, int]  # its place, and which of that place's calls in a step

_ROUNDING = 1e-6  # relative, of a few operations in float32
_LEAST_STEPS = 3  # one to fix a factor, and two that it must then predict


def terms_of(run: Run) -> dict[_Key, Term]:
    terms: dict[_Key, Term] = defaultdict(list)
    calls: Counter[tuple[Stack, int]] = Counter()
    for event in run.of(Sum):
        calls[event.stack, event.step] += 1
        if event.in_loss and event.constant is not None:
            terms[event.stack, calls[event.stack, event.step]].append(event)
    return terms


def cut_behind(run: Run, term: Term) -> Read | None:
    """Find the scalar that the script took out of its graph, if the term is a multiple of it."""
    series: dict[int, dict[int, Read]] = defaultdict(dict)
    for read in run.of(Read):
        if read.value:
            series[id(read.stack)].setdefault(read.step, read)
    constants = [each.constant or 0.0 for each in term]
    if len(term) < _LEAST_STEPS or math.isclose(min(constants), max(constants), rel_tol=1e-4):
        return None
    for reads in series.values():
        if all(e.step in reads and run.position(reads[e.step]) < run.position(e) for e in term):
            factors = [(e.constant or 0.0) / (reads[e.step].value or 1.0) for e in term]
            if math.isclose(min(factors), max(factors), rel_tol=_ROUNDING):
                return reads[term[0].step]
    return None


def open_terms(run: Run) -> dict[_Key, Term]:
    """The terms that change from step to step, and that this run cannot trace to a graph."""
    return {
        key: term
        for key, term in terms_of(run).items()
        if len({each.constant for each in term}) > 1 and cut_behind(run, term) is None
    }


def broken_steps(run: Run) -> list[Step]:
    """The steps from which on the loss is never finite, if there are two or more."""
    last = itertools.takewhile(lambda step: not math.isfinite(step.loss or 0), reversed(run.steps))
    steps = list(last)[::-1]
    return steps if len(steps) > 1 else []


def spoiled_the_weights(run: Run) -> Update | None:
    """Find the update after which an optimizer's weights were never finite, nor loaded again."""
    for uses in run.ledger.uses_by_optimizer():
        updates = [use.update for use in uses if not use.update.skipped]
        spoiled = list(itertools.takewhile(_is_spoiled, reversed(updates)))
        # Weights may hold -inf from the start, as the forbidden transitions of a CRF do.
        if not spoiled or (len(spoiled) == len(updates) and math.isfinite(updates[0].grad_norm)):
            continue
        last = spoiled[0]
        if not any(c.params & last.params and c.step >= last.step for c in run.of(Checkpoint)):
            return spoiled[-1]
    return None


def _is_spoiled(update: Update) -> bool:
    """The size comes from a sample of the weights, which may miss those that a NaN has reached."""
    return not math.isfinite(update.size) or (math.isnan(update.grad_norm) and update.size > 0)


def first_broken_update(run: Run) -> int | None:
    update = spoiled_the_weights(run)
    numbers = [step.number for step in broken_steps(run)[:1]] + ([update.step] if update else [])
    return min(numbers, default=None)
