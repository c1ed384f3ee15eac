"""Which parameters the ranks each hold a copy of, and where the copies part."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from buglab.analysis.rank_pairs import (
    POINT_TO_POINT,
    Pair,
    Twins,
    gradient_exchanges,
    is_sharded,
    own_collectives,
    pairs_of,
)
from buglab.analysis.run import Run
from buglab.trace.events import Printed
from buglab.trace.ranks import (
    Collective,
    Exchange,
    FileAccess,
    Mark,
    SamplerPass,
    Standing,
    Subject,
    Wrapped,
)

_FIRST_UPDATES = 3
_ROUNDING = 1e-5  # of a norm that is summed in float32, in an order that follows the alignment


@dataclass(frozen=True)
class Parting:
    """The first update at which two ranks' replicas differ."""

    pair: Pair
    step: int
    twins: list[Twins]  # those that differ then
    marks: tuple[Mark, Mark]  # of the first of them
    from_the_start: bool  # they differed before they were first updated
    is_mended: bool  # the ranks exchange weights afterwards, as in local SGD


@np.errstate(all="ignore")
def replica_distance(run: Run) -> list[tuple[int, float]]:
    """For each update, how far the furthest rank's weights are from its replica's, as a share.

    It is estimated from the sketches, and is empty where the ranks do not hold the same model.
    """
    furthest: dict[int, float] = {}
    for pair in pairs_of(run):
        sides = map(_sketches_of_all, pair.runs if _hold_one_model(pair) else ())
        for step, (ours, theirs) in enumerate(zip(*sides, strict=False), 1):
            share = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
            furthest[step] = max(share, furthest.get(step, 0.0))
    return list(furthest.items())


def partings(job: Run) -> Iterator[Parting]:
    for pair in pairs_of(job):
        firsts = [(twins, marks) for twins in replicated(pair) if (marks := _first_apart(twins))]
        if firsts:
            step = min(marks[0].step for _, marks in firsts)
            firsts = [(twins, marks) for twins, marks in firsts if marks[0].step == step]
            unlike = [(twins, m) for twins, m in firsts if twins[0].initial != twins[1].initial]
            twins = [each for each, _ in unlike or firsts]
            is_mended = _is_mended(pair, twins[0], step)
            yield Parting(pair, step, twins, (unlike or firsts)[0][1], bool(unlike), is_mended)


def replicated(pair: Pair) -> list[Twins]:
    """The parameters that the script shows it means to keep equal on the two ranks."""
    run = pair.runs[1]
    outside = [twins for twins in pair.twins if twins[0].standing is Standing.OUTSIDE]
    routes = (*POINT_TO_POINT, Exchange.ALL_TO_ALL)  # between stages, or to experts
    is_routed = any(each.kind in routes for each in own_collectives(run))
    if not is_routed and is_sharded(run):
        meant = outside
    elif not is_routed and (run.of(Wrapped) or gradient_exchanges(run)):
        # Where activations are exchanged, a layer may be split by hand. A scalar cannot be.
        is_split = _exchanges_activations(run)
        meant = [twins for twins in outside if twins[0].values == 1 or not is_split]
    else:
        meant = outside if _is_one_model_untied(pair) else []
    is_tied = any(each.values and each.step < _FIRST_UPDATES for each in run.of(Collective))
    chosen = {id(twins) for twins in meant}
    chosen |= {id(twins) for twins in outside if is_tied and _get_one_gradient(twins)}
    wrapped = (Standing.AVERAGED, Standing.FROZEN)
    return [twins for twins in pair.twins if twins[0].standing in wrapped or id(twins) in chosen]


def is_same_norm(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING) or not math.isfinite(one + other)


def side_by_side(twins: Twins) -> list[tuple[Mark, Mark]]:
    ours, theirs = (history.marks() for history in twins)
    return [(mark, theirs[step]) for step, mark in ours.items() if step in theirs]


def _sketches_of_all(run: Run) -> Iterator[np.ndarray]:
    """After each step, a sketch of all the weights, of which the step may have updated a part."""
    latest: dict[int, np.ndarray] = {}
    for step in run.steps:
        latest |= {update.params: np.frombuffer(update.sketch, "<f4") for update in step.updates}
        yield np.asarray(np.sum(list(latest.values()), axis=0, dtype=np.float64))


def _hold_one_model(pair: Pair) -> bool:
    run = pair.runs[0]
    is_whole = not is_sharded(run) and len(pair.twins) == len(run.trace.histories) > 0
    return is_whole and (pair.is_data_parallel or bool(replicated(pair)))


def _first_apart(twins: Twins) -> tuple[Mark, Mark] | None:
    is_unlike = twins[0].initial != twins[1].initial
    if twins[0].packed == twins[1].packed and not is_unlike:
        return None
    marks = side_by_side(twins) if is_unlike else [*_on_one_rank(twins), *side_by_side(twins)]
    return next((m for m in marks if is_unlike or m[0].after != m[1].after), None)


def _on_one_rank(twins: Twins) -> list[tuple[Mark, Mark]]:
    """The first update, if only one rank made it. A history begins with its first gradient."""
    ours, theirs = (next(iter(history.marks().values())) for history in twins)
    first = min(ours, theirs)
    if ours.step == theirs.step or not (first.applied and first.before):
        return []
    idle = Mark(first.step, first.before, 0.0, 0.0, first.before)
    return [(first, idle) if first is ours else (idle, first)]


def _get_one_gradient(twins: Twins) -> bool:
    first = side_by_side(twins)[:_FIRST_UPDATES]
    # One norm throughout is what a sign or a clip gives, on any rank.
    varies = len({ours.applied for ours, _ in first}) == len(first) > 0
    return varies and all(a.applied > 0 and is_same_norm(a.applied, b.applied) for a, b in first)


def _exchanges_activations(run: Run) -> bool:
    """Whether the script sends a value for each row between a forward pass and its backward."""
    for step in run.steps[:_FIRST_UPDATES]:
        if step.forwards and step.backwards:
            start, end = run.position(step.forwards[0]), run.position(step.backwards[-1])
            between = (each for each in own_collectives(run) if start < run.position(each) < end)
            if any(each.values >= max(step.forwards[0].rows, 2) for each in between):
                return True
    return False


def _is_one_model_untied(pair: Pair) -> bool:
    """Whether ranks that average nothing act as one model's, and not as an ensemble's or folds."""
    run = pair.runs[1]
    if not (pair.starts_alike and run.ran_to_its_end and run.training):
        return False
    # Predictions or weights that are pooled at the end make it an ensemble.
    if any(
        c.step == run.trace.steps and c.values >= run.training[0].rows for c in own_collectives(run)
    ):
        return False
    if _exchanges_activations(run):
        return False
    if run.of(SamplerPass) or any(c.kind is Exchange.BROADCAST for c in own_collectives(run)):
        return True
    ours, theirs = ([f.inputs for e in each.evaluations for f in e.forwards] for each in pair.runs)
    reports = any(event.step for event in (*run.of(Printed), *run.of(FileAccess)))
    has_own_data = any(
        a.inputs != b.inputs for a, b in zip(*(r.training for r in pair.runs), strict=False)
    )
    return has_own_data and not reports and theirs in ([], ours)


def _is_mended(pair: Pair, twins: Twins, since: int) -> bool:
    """Whether the weights are later sent, or rewritten to be equal or from what was sent."""
    later = [each for each in own_collectives(pair.runs[1]) if each.step >= since - 1 and each.step]
    if any(each.carries is Subject.WEIGHTS for each in later):
        return True
    sent = Counter[int]()
    for each in later if not gradient_exchanges(pair.runs[1]) else ():
        sent[each.step] += each.values
    trained = sum(history.values for history in pair.runs[1].trace.histories)
    for each in pair.runs[1].of(Collective):  # DDP's `join` ends by sending the last rank's weights
        if each.by_wrapper and each.kind is Exchange.BROADCAST and each.values >= trained:
            sent[each.step] += each.values
    for earlier, now in itertools.pairwise(side_by_side(twins)):
        step = now[0].step
        is_rewritten = any(a.after != b.before for a, b in zip(earlier, now, strict=True))
        if step >= since and step == earlier[0].step + 1 and is_rewritten:
            is_equal_again = step > since and now[0].before == now[1].before
            if is_equal_again or sent[step - 1] >= twins[0].values > 0:
                return True
    return False
