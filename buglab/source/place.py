"""A call stack, as a path through the source: which statements an event happened inside."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import libcst as cst
from libcst.metadata import Scope

from buglab.source.file import SourceFile, Statement
from buglab.source.names import called_name
from buglab.trace.events import Event

AnEvent = TypeVar("AnEvent", bound=Event)


@dataclass(frozen=True)
class Frame:
    file: SourceFile
    node: cst.CSTNode  # the start of the expression that was being evaluated
    detached: bool = False  # in a lambda or generator that runs far from where it is written

    @cached_property
    def statement(self) -> Statement:
        return self.file.statement_of(self.node)

    @cached_property
    def function(self) -> cst.FunctionDef | None:
        return self.file.function_of(self.node)

    @cached_property
    def scope(self) -> Scope:
        return self.file.scope_of(self.statement)

    @cached_property
    def calls(self) -> list[cst.Call]:
        """Every call of a chain such as `a.b().c()` starts at one column. The first comes first."""
        node = self.file.parent(self.node) if isinstance(self.node, cst.LeftParen) else self.node
        if isinstance(node, cst.With):  # its managers are being entered or left
            return [item.item for item in node.items if isinstance(item.item, cst.Call)]
        found = []
        while True:
            parent = self.file.parent(node)
            if isinstance(parent, cst.Call) and parent.func is node:
                found.append(parent)
            elif not isinstance(parent, cst.Attribute | cst.Subscript):
                return found
            node = parent

    def call(self, *names: str) -> cst.Call | None:
        return next((call for call in self.calls if called_name(call) in names), None)


@dataclass(frozen=True)
class Level:
    """One of the nested statements that a place runs inside."""

    file: SourceFile
    statement: Statement
    frame: int = field(compare=False)
    repeats: bool = field(compare=False)  # a loop, or a comprehension, that the path runs inside


@dataclass(frozen=True)
class Place:
    frames: tuple[Frame, ...]  # outermost first

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def file(self) -> SourceFile:
        return self.frame.file

    @property
    def statement(self) -> Statement:
        return self.frame.statement

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        """The enclosing statements, outermost first, through loops, branches and calls."""
        return tuple(
            Level(frame.file, statement, index, _repeats(frame, statement))
            for index, frame in enumerate(self.frames)
            if not frame.detached
            for statement in reversed(frame.file.statements_around(frame.node))
        )

    @property
    def loops(self) -> list[int]:
        return [depth for depth, level in enumerate(self.levels) if level.repeats]

    def up_to(self, depth: int, statement: Statement | None = None) -> "Place":
        """The path cut at this level, ending at its statement or at another of that function."""
        level = self.levels[depth]
        return Place((*self.frames[: level.frame], Frame(level.file, statement or level.statement)))

    def at(self, statement: Statement) -> "Place":
        """Another statement of the same function, in the same call of it."""
        return Place((*self.frames[:-1], Frame(self.file, statement)))

    def shared(self, other: "Place") -> int:
        """The number of levels before the two paths part."""
        pairs = list(zip(self.levels, other.levels, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def shared_loops(self, other: "Place") -> list[int]:
        return [index for index in range(self.shared(other)) if self.levels[index].repeats]

    def precedes(self, other: "Place") -> bool:
        """Does it come before the other, where their paths part?"""
        depth = self.shared(other)
        if depth in (len(self.levels), len(other.levels)):
            return False
        a, b = self.levels[depth], other.levels[depth]
        first, second = self.frames[a.frame], other.frames[b.frame]
        if first.file is second.file and first.function is second.function:
            return a.file.start(a.statement) < b.file.start(b.statement)
        return depth > 0 and self._stage(depth) < other._stage(depth)

    def _stage(self, depth: int) -> int:
        """Below a `with`: 0 while its manager is entered, 1 in its body, 2 while it is left."""
        outer, level = self.levels[depth - 1 : depth + 1]
        frame = self.frames[level.frame]
        if level.frame == outer.frame or not isinstance(outer.statement, cst.With):
            return 1
        if frame.function is None or frame.function.name.value == "__exit__":
            return 2
        yields = (node for node in frame.file.walk(frame.function) if isinstance(node, cst.Yield))
        return 2 if any(frame.file.start(y) < frame.file.start(frame.node) for y in yields) else 0

    def inside(self, statement: Statement) -> bool:
        """Did it run within this block, or within this function?"""
        return any(frame.file.holds(statement, frame.node) for frame in self.frames)


@dataclass
class Span:
    """The neighbouring statements that play one role, and the events that they caused."""

    place: Place
    statements: list[Statement]
    events: list[Event]

    @property
    def file(self) -> SourceFile:
        return self.place.file

    def of(self, kind: type[AnEvent]) -> list[AnEvent]:
        return [event for event in self.events if isinstance(event, kind)]


def span_at(place: Place, events: Iterable[Event] = ()) -> Span:
    return Span(place, [place.statement], list(events))


def _repeats(frame: Frame, statement: Statement) -> bool:
    if isinstance(statement, cst.For | cst.While):
        return frame.file.holds(statement.body, frame.node)
    return statement is frame.statement and any(
        isinstance(outer, cst.BaseComp) for outer in frame.file.outward(frame.node)
    )
