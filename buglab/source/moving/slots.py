"""The gaps between statements where a moved statement can go. Lists of them come best first."""

from dataclasses import dataclass

import libcst as cst

from buglab.source.file import Position, SourceFile, Statement
from buglab.source.place import Level, Place
from buglab.source.roles import applies_gradient


@dataclass(frozen=True)
class Slot:
    place: Place  # of the statement that it lies beside
    after: bool

    @property
    def file(self) -> SourceFile:
        return self.place.file

    @property
    def position(self) -> Position:
        return (self.file.end if self.after else self.file.start)(self.place.statement)


def beside(anchor: Place, depths: list[int], after: bool) -> list[Slot]:
    """Next to the anchor's statement at each of these levels, where control gets there."""
    slots = []
    for depth in depths:
        level = anchor.levels[depth]
        if not (after and _jumps_over(anchor, depth)):
            slots.append(Slot(anchor.up_to(depth, _edge(level, after)), after))
    return slots


def near(anchor: Place, mover: Place, after: bool) -> list[Slot]:
    """Directly before or after the anchor, and inside no loop that the mover is not in now."""
    depth = anchor.shared(mover)
    if depth == len(mover.levels):
        return []
    depths = _inward(anchor, min(depth, len(anchor.levels) - 1))
    # Under the anchor's own conditions, the mover runs exactly when the anchor does.
    best = next((d for d in depths if not isinstance(anchor.levels[d].statement, cst.If)), depth)
    return beside(anchor, sorted(depths, key=lambda d: d != best), after)


def between(first: Place, second: Place, mover: Place) -> list[Slot]:
    """After one and before the other, as close to the mover's own block as can be."""
    depth = first.shared(second)
    slots = beside(first, _inward(first, depth, mover), after=True)
    if depth < len(first.levels):
        slots += beside(second, _inward(second, depth, mover), after=False)

    def distance(slot: Slot) -> tuple[int, int]:
        levels = len(slot.place.levels)
        return -min(slot.place.shared(mover), levels - 1), levels

    return sorted(slots, key=distance)


def _inward(place: Place, start: int, mover: Place | None = None) -> list[int]:
    """The levels from `start` to the first loop, passing those loops that hold the mover."""
    depths = []
    for depth in range(start, len(place.levels)):
        depths.append(depth)
        if place.levels[depth].repeats and not (mover and place.shared(mover) > depth):
            break
    return depths


def _jumps_over(anchor: Place, depth: int) -> bool:
    level = anchor.levels[depth]
    in_loop = False
    for inner in anchor.levels[depth:]:
        if inner.frame != level.frame:
            break
        last = inner.statement if inner is level else inner.file.siblings(inner.statement)[-1]
        if isinstance(last, cst.Return | cst.Raise):
            return True
        if isinstance(last, cst.Break | cst.Continue) and not in_loop:
            return True
        in_loop |= inner.repeats
    return False


def _edge(level: Level, after: bool) -> Statement:
    """The statement that a slot lies beside: the first or last line of a manual update."""
    file, statement = level.file, level.statement
    siblings = file.siblings(statement)[:: 1 if after else -1]
    for neighbour in siblings[siblings.index(statement) + 1 :]:
        if not (applies_gradient(file, statement) and applies_gradient(file, neighbour)):
            break
        statement = neighbour
    return statement
