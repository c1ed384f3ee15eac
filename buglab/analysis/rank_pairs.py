"""Pairs of ranks that may be replicas of each other, and what their collectives are for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from buglab.analysis.run import Run, Step
from buglab.trace.events import Event
from buglab.trace.ranks import Collective, Exchange, History, Standing, Subject, Wrapped
from buglab.trace.sites import Stack

Twins: TypeAlias = tuple[History, History]
POINT_TO_POINT = (Exchange.SEND, Exchange.RECV)


@dataclass(frozen=True)
class Pair:
    """A rank, after the lowest one of the group that it averages its gradients with."""

    ranks: tuple[int, int]
    runs: tuple[Run, Run]

    @cached_property
    def twins(self) -> list[Twins]:
        """The parameters of one name and size that both ranks train."""
        ours, theirs = (_by_name(run.trace.histories) for run in self.runs)
        return [(history, theirs[key]) for key, history in ours.items() if key in theirs]

    @cached_property
    def steps(self) -> list[tuple[Step, Step]]:
        return list(zip(self.runs[0].steps, self.runs[1].steps, strict=False))

    @cached_property
    def starts_alike(self) -> bool:
        """Whether both train one whole model, from the same weights and with the same settings."""
        first = [
            [(u.lrs, u.settings) for u in step.updates] for both in self.steps[:1] for step in both
        ]
        return (
            0 < len(self.twins) == len(self.runs[0].trace.histories)
            and all(a.initial == b.initial for a, b in self.twins)
            and not is_sharded(self.runs[0])
            and first[:1] == first[1:]
        )

    @cached_property
    def is_data_parallel(self) -> bool:
        """Whether the ranks pool what they learn, so that each should have data of its own."""
        run = self.runs[1]
        if run.of(Wrapped):
            return True
        carries_weights = any(c.carries is Subject.WEIGHTS and c.step for c in own_collectives(run))
        return self.starts_alike and (carries_weights or bool(gradient_exchanges(run)))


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
    """Those that the script made itself, and that carry values."""
    return [each for each in run.of(Collective) if each.values and not each.by_wrapper]


def gradient_exchanges(run: Run) -> list[Collective]:
    """The script's own collectives on gradients, or on a buffer as large, ahead of an update."""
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
    """A stack in a form that compares between ranks."""
    return tuple(site.place for site in stack)


def unmatched(ours: Sequence[Event], theirs: Sequence[Event]) -> Iterator[tuple[int, Event]]:
    """Yield the last event of each line that one side ran more often, with that side's index."""
    sides = ours, theirs
    counts = [Counter(lines_in(event.stack) for event in side) for side in sides]
    for index, side in enumerate(sides):
        for lines, event in {lines_in(event.stack): event for event in side}.items():
            if counts[index][lines] > counts[1 - index][lines]:
                yield index, event


def _by_name(histories: Sequence[History]) -> dict[tuple[str, int, int], History]:
    found, seen = {}, Counter[tuple[str, int]]()
    for history in histories:
        seen[key := (history.name, history.values)] += 1
        found[*key, seen[key]] = history
    return found
