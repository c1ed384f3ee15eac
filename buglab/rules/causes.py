"""Merge the sightings of one rule that have one cause, and move them to the line to fix.

A missing `no_grad` or `eval()` shows at each layer that an evaluation calls, and a misplaced
`set_seed()` at each generator that it seeds. So calls that one function makes together, directly
or through helpers, give one finding. So do optimizers that step together and need the same fix.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from buglab.analysis.run import Run, union
from buglab.analysis.wording import count
from buglab.rules.findings import Sighting
from buglab.trace.events import (
    Backward,
    Batch,
    Checkpoint,
    Clear,
    Event,
    Forward,
    GeneratorSeeded,
    LoaderPass,
    ModeSet,
    Printed,
    Read,
    Seed,
    Update,
)
from buglab.trace.sites import Stack

_CALLS = (Forward, Seed, GeneratorSeeded)
_BOUNDARIES = (Update, Backward, ModeSet, LoaderPass, Printed, Checkpoint)
# What the loop does around the calls. A function that does none of it is only a helper.
_BOOKKEEPING = (*_BOUNDARIES, Read, Batch, Clear)


class Causes:
    def __init__(self, run: Run) -> None:
        self._run = run

    def merged(self, sightings: Sequence[Sighting]) -> list[Sighting]:
        if len(sightings) < 2:
            return list(sightings)
        groups: dict[object, list[tuple[Stack, Sighting]]] = {}
        for sighting in sightings:
            stack, key = sighting.stack, object()
            if stack and (stretch := self._first_stretches.get(id(stack))) is not None:
                stack = _out_of_helpers(stack, stretch)
                key = id(stretch), stack[:-1], stack[-1].function, sighting.fix, sighting.severity
            elif stack and (step := self._first_steps.get(id(stack))) is not None:
                key = step, sighting.fix, sighting.severity
            groups.setdefault(key, []).append((stack, sighting))
        return [_as_one(group) for group in groups.values()]

    @cached_property
    def _first_steps(self) -> dict[int, int]:
        return {id(update.stack): update.step for update in reversed(self._run.of(Update))}

    @cached_property
    def _first_stretches(self) -> dict[int, list[Event]]:
        """For each call site, the bookkeeping between the two boundaries around its first call."""
        stretches: dict[int, list[Event]] = {}
        stretch: list[Event] = []
        for event in self._run.trace.events:
            if isinstance(event, _CALLS):
                stretches.setdefault(id(event.stack), stretch)
            elif isinstance(event, _BOOKKEEPING):
                stretch.append(event)
                stretch = [event] if isinstance(event, _BOUNDARIES) else stretch
        return stretches


def _out_of_helpers(stack: Stack, bookkeeping: list[Event]) -> Stack:
    others = {id(event.stack): event.stack for event in bookkeeping}.values()
    return stack[: max((_shared_frames(stack, other) for other in others), default=0) or None]


def _shared_frames(one: Stack, other: Stack) -> int:
    for depth, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return depth + ((mine.file, mine.function) == (theirs.file, theirs.function))
    return min(len(one), len(other))


def _as_one(group: list[tuple[Stack, Sighting]]) -> Sighting:
    (stack, first), sightings = group[0], [sighting for _, sighting in group]
    more = len({sighting.stack[-1].place for sighting in sightings if sighting.stack}) - 1
    if more < 1:
        return first
    return replace(
        first,
        stack=stack,
        seen=f"{first.seen}; likewise on {count(more, 'more line')}",
        related=tuple(each for one in sightings for each in (one.stack, *one.related)),
        params=union(sighting.params for sighting in sightings),
    )
