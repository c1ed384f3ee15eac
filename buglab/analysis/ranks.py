"""Pair the ranks of a job, find the parameters that they replicate, and where those diverge."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from buglab.analysis.run import AnEvent, Run, Step
from buglab.trace.events import Backward, Clear, Clip, Event, Printed, Update
from buglab.trace.model import Trace
from buglab.trace.ranks import (
    Collective,
    Exchange,
    FileAccess,
    History,
    Mark,
    SamplerPass,
    Standing,
    Subject,
    Wrapped,
)
from buglab.trace.sites import Stack

Replicas: TypeAlias = tuple[History, History]  # one parameter, on each rank of a pair
POINT_TO_POINT = (Exchange.SEND, Exchange.RECV)
_FIRST_UPDATES = 3
_ROUNDING = 1e-5  # of a float32 norm, whose order of summation depends on memory alignment
_NORMS: dict[type, tuple[str, ...]] = {
    Backward: ("norm", "held_norm"),
    Clear: ("norm",),
    Clip: ("before", "after"),
    Update: ("grad_norm",),
}
_EventKey = tuple[type, int, int]  # an event's type, its step, and its number within that step


@dataclass(frozen=True)
class Pair:
    """The lowest rank of a group that averages its gradients, and one other rank of that group."""

    ranks: tuple[int, int]
    runs: tuple[Run, Run]

    @cached_property
    def parameters(self) -> list[Replicas]:
        """The parameters that both ranks train, matched by name and size."""
        ours, theirs = (_by_name(run.trace.histories) for run in self.runs)
        return [(history, theirs[key]) for key, history in ours.items() if key in theirs]

    @cached_property
    def steps(self) -> list[tuple[Step, Step]]:
        return list(zip(self.runs[0].steps, self.runs[1].steps, strict=False))

    @cached_property
    def starts_equal(self) -> bool:
        """Whether both train one whole model, from the same weights and with the same settings."""
        first = [
            [(u.lrs, u.settings) for u in step.updates] for both in self.steps[:1] for step in both
        ]
        return (
            0 < len(self.parameters) == len(self.runs[0].trace.histories)
            and all(a.initial == b.initial for a, b in self.parameters)
            and not is_sharded(self.runs[0])
            and first[:1] == first[1:]
        )

    @cached_property
    def is_data_parallel(self) -> bool:
        """Whether the ranks average gradients or weights, so that each needs its own data."""
        run = self.runs[1]
        if run.of(Wrapped):
            return True
        carries_weights = any(c.carries is Subject.WEIGHTS and c.step for c in own_collectives(run))
        return self.starts_equal and (carries_weights or bool(gradient_exchanges(run)))


def pairs_of(job: Run) -> list[Pair]:
    pairs = []
    for rank, run in enumerate(job.ranks[1:], 1):
        averaging: list[Wrapped | Collective] = [*run.of(Wrapped), *gradient_exchanges(run)]
        lowest = min(averaging[0].group) if averaging else 0
        if lowest < rank:
            pairs.append(Pair((lowest, rank), (job.ranks[lowest], run)))
    return pairs


def is_sharded(run: Run) -> bool:
    return any(history.standing is Standing.SHARDED for history in run.trace.histories)


def own_collectives(run: Run) -> list[Collective]:
    """The collectives that the script made itself, without barriers."""
    return [each for each in run.of(Collective) if each.values and not each.by_wrapper]


def gradient_exchanges(run: Run) -> list[Collective]:
    """The script's own collectives on gradients, or on a flat copy of them, before an update."""
    own = own_collectives(run)
    if carrying := [each for each in own if each.carries is Subject.GRADIENTS]:
        return carrying
    late = [
        each
        for each in own
        if each.step < len(run.steps) and each.kind not in POINT_TO_POINT
        if (passes := run.steps[each.step].backwards)
        and run.position(passes[-1]) < run.position(each)
    ]
    trained = sum(history.values for history in run.trace.histories)
    in_first = sum(each.values for each in late if each.step == late[0].step)
    return late if in_first >= trained else []


def lines_in(stack: Stack) -> tuple[str, ...]:
    """A stack's files and lines, which can be compared between ranks."""
    return tuple(site.place for site in stack)


def _by_name(histories: Sequence[History]) -> dict[tuple[str, int, int], History]:
    found, seen = {}, Counter[tuple[str, int]]()
    for history in histories:
        seen[key := (history.name, history.values)] += 1
        found[*key, seen[key]] = history
    return found


@dataclass(frozen=True)
class Divergence:
    """The first update at which two ranks' replicas differ."""

    pair: Pair
    step: int
    parameters: list[Replicas]  # those that differ then
    marks: tuple[Mark, Mark]  # of the first of them

    @property
    def history(self) -> History:
        """The first parameter that differs, on the lower rank."""
        return self.parameters[0][0]

    @property
    def steps(self) -> tuple[Step, Step]:
        return self.pair.steps[self.step - 1]

    @property
    def from_the_start(self) -> bool:
        return _start_unequal(self.parameters[0])

    @property
    def is_resynchronised(self) -> bool:
        """Whether the ranks exchange weights afterwards, as in local SGD."""
        return _is_resynchronised(self.pair, self.parameters[0], self.step)

    def until(self, kind: type[AnEvent]) -> list[list[AnEvent]]:
        """Each rank's events of one kind, up to this update."""
        return [[e for e in run.of(kind) if e.step < self.step] for run in self.pair.runs]

    def in_step(self, kind: type[AnEvent]) -> list[list[AnEvent]]:
        """Each rank's events of one kind, since the update before this one."""
        return [[e for e in step.events if isinstance(e, kind)] for step in self.steps]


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


def divergences(job: Run) -> Iterator[Divergence]:
    for pair in pairs_of(job):
        firsts = [(each, marks) for each in replicated(pair) if (marks := _first_difference(each))]
        if firsts:
            step = min(marks[0].step for _, marks in firsts)
            firsts = [(each, marks) for each, marks in firsts if marks[0].step == step]
            firsts = [(each, marks) for each, marks in firsts if _start_unequal(each)] or firsts
            yield Divergence(pair, step, [each for each, _ in firsts], firsts[0][1])


def replicated(pair: Pair) -> list[Replicas]:
    """The parameters that the script evidently means to keep equal on the two ranks."""
    run = pair.runs[1]
    outside = [replicas for replicas in pair.parameters if replicas[0].standing is Standing.OUTSIDE]
    routes = (*POINT_TO_POINT, Exchange.ALL_TO_ALL)  # between stages, or to experts
    is_routed = any(each.kind in routes for each in own_collectives(run))
    if not is_routed and is_sharded(run):
        meant = outside
    elif not is_routed and (run.of(Wrapped) or gradient_exchanges(run)):
        # Where activations are exchanged, a layer may be split by hand. A scalar cannot be.
        is_split = _exchanges_activations(run)
        meant = [replicas for replicas in outside if replicas[0].values == 1 or not is_split]
    else:
        meant = outside if _is_meant_as_data_parallel(pair) else []
    exchanges_early = any(each.values and each.step < _FIRST_UPDATES for each in run.of(Collective))
    one_gradient = (each for each in outside if exchanges_early and _get_one_gradient(each))
    chosen = set(map(id, (*meant, *one_gradient)))
    wrapped = (Standing.AVERAGED, Standing.FROZEN)
    return [each for each in pair.parameters if each[0].standing in wrapped or id(each) in chosen]


def is_same_norm(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING) or not math.isfinite(one + other)


def side_by_side(replicas: Replicas) -> list[tuple[Mark, Mark]]:
    ours, theirs = (history.marks() for history in replicas)
    return [(mark, theirs[step]) for step, mark in ours.items() if step in theirs]


def _sketches_of_all(run: Run) -> Iterator[np.ndarray]:
    """After each step, a sketch of all the weights, of which the step may have updated a part."""
    latest: dict[int, np.ndarray] = {}
    for step in run.steps:
        latest |= {update.params: np.frombuffer(update.sketch, "<f4") for update in step.updates}
        yield np.asarray(np.sum(list(latest.values()), axis=0, dtype=np.float64))


def _hold_one_model(pair: Pair) -> bool:
    run = pair.runs[0]
    is_whole = not is_sharded(run) and len(pair.parameters) == len(run.trace.histories) > 0
    return is_whole and (pair.is_data_parallel or bool(replicated(pair)))


def _start_unequal(replicas: Replicas) -> bool:
    return replicas[0].initial != replicas[1].initial


def _first_difference(replicas: Replicas) -> tuple[Mark, Mark] | None:
    if _start_unequal(replicas):
        return next(iter(side_by_side(replicas)), None)
    if replicas[0].packed == replicas[1].packed:
        return None
    marks = *_on_one_rank(replicas), *side_by_side(replicas)
    return next(((a, b) for a, b in marks if a.after != b.after), None)


def _on_one_rank(replicas: Replicas) -> list[tuple[Mark, Mark]]:
    """The first update, if only one rank made it. A history begins with its first gradient."""
    ours, theirs = (next(iter(history.marks().values())) for history in replicas)
    first = min(ours, theirs)
    if ours.step == theirs.step or not (first.applied and first.before):
        return []
    idle = Mark(first.step, first.before, 0.0, 0.0, first.before)
    return [(first, idle) if first is ours else (idle, first)]


def _get_one_gradient(replicas: Replicas) -> bool:
    first = side_by_side(replicas)[:_FIRST_UPDATES]
    # A constant norm proves nothing: sign descent or clipping gives that on every rank.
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


def _is_meant_as_data_parallel(pair: Pair) -> bool:
    """Guess whether ranks that average nothing were meant to, and are no ensemble or folds."""
    run = pair.runs[1]
    if not (pair.starts_equal and run.ran_to_its_end and run.training):
        return False
    # Predictions or weights that are pooled at the end make it an ensemble.
    at_the_end = (each for each in own_collectives(run) if each.step == run.trace.steps)
    if any(c.values >= run.training[0].rows for c in at_the_end) or _exchanges_activations(run):
        return False
    if run.of(SamplerPass) or any(c.kind is Exchange.BROADCAST for c in own_collectives(run)):
        return True
    ours, theirs = ([f.inputs for e in each.evaluations for f in e.forwards] for each in pair.runs)
    reports = any(event.step for event in (*run.of(Printed), *run.of(FileAccess)))
    has_own_data = any(
        a.inputs != b.inputs for a, b in zip(*(r.training for r in pair.runs), strict=False)
    )
    return has_own_data and not reports and theirs in ([], ours)


def _is_resynchronised(pair: Pair, replicas: Replicas, since: int) -> bool:
    """Whether the ranks later exchange these weights, or overwrite them so that they agree."""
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
    for earlier, now in itertools.pairwise(side_by_side(replicas)):
        step = now[0].step
        is_rewritten = any(a.after != b.before for a, b in zip(earlier, now, strict=True))
        if step >= since and step == earlier[0].step + 1 and is_rewritten:
            is_equal_again = step > since and now[0].before == now[1].before
            if is_equal_again or sent[step - 1] >= replicas[0].values > 0:
                return True
    return False


def make_norms_whole(job: Trace) -> None:
    """Replace each rank's share of a gradient's norm by the norm of the whole gradient."""
    for mesh in {rank.norms_shared_by for rank in job.ranks} - {()}:
        sharing = [rank for rank in job.ranks if rank.norms_shared_by == mesh]
        by_rank = [_events_with_norms(rank) for rank in sharing]
        for key in {key for events in by_rank for key in events}:
            shares = [events[key] for events in by_rank if key in events]
            for name in _NORMS[key[0]]:
                # The share of a rank that made no such call is taken to be like the others'.
                whole = math.hypot(*(getattr(event, name) for event in shares))
                whole *= math.sqrt(len(mesh) / len(shares))
                for event in shares:
                    setattr(event, name, whole)
        for rank in sharing:
            rank.norms_shared_by = ()


def _events_with_norms(rank: Trace) -> dict[_EventKey, Event]:
    seen: Counter[tuple[type, int]] = Counter()
    found = {}
    for event in rank.events:
        if (kind := type(event)) in _NORMS:
            seen[kind, event.step] += 1
            found[kind, event.step, seen[kind, event.step]] = event
    return found
