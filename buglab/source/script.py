"""Finds the statements of the user's script that caused each event of a run."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import libcst as cst
from libcst.metadata import Scope

from buglab.analysis.run import Run, by_call_site
from buglab.errors import CannotJudge
from buglab.source.edits import NotApplicable
from buglab.source.file import Position, SourceFile, Statement
from buglab.source.syntax import called_name
from buglab.trace.events import Event
from buglab.trace.sites import Stack

AnEvent = TypeVar("AnEvent", bound=Event)
_ANONYMOUS = ("<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_SAMPLED_EVENTS = 32
Lines = tuple[tuple[str, int], ...]  # file names and line numbers
Witness = Callable[[Lines], Container[tuple[str, int]]]  # runs the script, to see which of them run


@dataclass(frozen=True)
class Frame:
    """One entry of a call stack: the code that one function was running."""

    file: SourceFile
    node: cst.CSTNode  # the start of the expression that was being evaluated
    detached: bool = False  # in a lambda or generator that is run by a different statement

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
        """The calls that start at this position. For `a.b().c()`: `a.b()`, then the whole."""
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
        """The first of `calls` whose function or method has one of these names."""
        return next((call for call in self.calls if called_name(call) in names), None)


@dataclass(frozen=True)
class Level:
    """One of the nested statements on a call path: a loop, a branch, a `with` or a call."""

    file: SourceFile
    statement: Statement
    frame: int = field(compare=False)  # the index of its frame in the path
    repeats: bool = field(compare=False)  # it is a loop or comprehension around the path


@dataclass(frozen=True)
class CallPath:
    """A call stack, found in the source. A depth is an index into its `levels`."""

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

    @property
    def caller(self) -> "CallPath":
        """The path to the call of the innermost function. It needs at least two frames."""
        return CallPath(self.frames[:-1])

    @property
    def with_callers(self) -> list["CallPath"]:
        """This path, then its caller's, and so on out to the top level of the script."""
        return [CallPath(self.frames[:size]) for size in range(len(self.frames), 0, -1)]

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
        """The depths of the loops around the code."""
        return [depth for depth, level in enumerate(self.levels) if level.repeats]

    def up_to(self, depth: int, statement: Statement | None = None) -> "CallPath":
        """Cut the path at this depth. With `statement`, end it there in the same function."""
        level = self.levels[depth]
        return CallPath(
            (*self.frames[: level.frame], Frame(level.file, statement or level.statement))
        )

    def at(self, node: cst.CSTNode) -> "CallPath":
        """The path to other code in the same call of the same function."""
        return CallPath((*self.frames[:-1], Frame(self.file, node)))

    def shared(self, other: "CallPath") -> int:
        """The number of outer levels that the two paths have in common."""
        pairs = list(zip(self.levels, other.levels, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    def shared_loops(self, other: "CallPath") -> list[int]:
        return [index for index in range(self.shared(other)) if self.levels[index].repeats]

    def precedes(self, other: "CallPath") -> bool:
        """Whether this path comes first, in the block where the two diverge."""
        depth = self.shared(other)
        if depth in (len(self.levels), len(other.levels)):
            return False
        a, b = self.levels[depth], other.levels[depth]
        first, second = self.frames[a.frame], other.frames[b.frame]
        if first.file is second.file and first.function is second.function:
            return a.file.start(a.statement) < b.file.start(b.statement)
        return depth > 0 and self._stage(depth) < other._stage(depth)

    def _stage(self, depth: int) -> int:
        """Order code under a `with`: 0 for entering its manager, 1 for its body, 2 for leaving."""
        outer, level = self.levels[depth - 1 : depth + 1]
        frame = self.frames[level.frame]
        if level.frame == outer.frame or not isinstance(outer.statement, cst.With):
            return 1
        if frame.function is None or frame.function.name.value == "__exit__":
            return 2
        yields = (node for node in frame.file.walk(frame.function) if isinstance(node, cst.Yield))
        return 2 if any(frame.file.start(y) < frame.file.start(frame.node) for y in yields) else 0

    def inside(self, statement: Statement) -> bool:
        """Whether the code ran within this statement or function, directly or through calls."""
        return any(frame.file.holds(statement, frame.node) for frame in self.frames)


@dataclass
class Span:
    """The statement, or the few adjacent ones, that an edit acts on, with their events."""

    path: CallPath
    statements: list[Statement]
    events: list[Event]

    @property
    def file(self) -> SourceFile:
        return self.path.file

    def of(self, kind: type[AnEvent]) -> list[AnEvent]:
        return [event for event in self.events if isinstance(event, kind)]


@dataclass(frozen=True)
class Slot:
    """The gap just before or just after a statement, where code can be inserted."""

    path: CallPath  # to that statement
    after: bool

    @property
    def file(self) -> SourceFile:
        return self.path.file

    @property
    def position(self) -> Position:
        return (self.file.end if self.after else self.file.start)(self.path.statement)


class Script:
    """The user's source files, parsed on demand, together with one run of them."""

    def __init__(
        self,
        root: Path,
        run: Run,
        witness: Witness = frozenset,
        replaced: Mapping[str, bytes | None] | None = None,
    ) -> None:
        """Without `witness`, a statement that the trace says nothing about is assumed to have run.

        `replaced` holds the files that the run was given in place of those under `root`.
        """
        self.run, self._root, self.witness = run, root, cache(witness)
        self._replaced = replaced or {}
        self.files: dict[str, SourceFile] = {}
        self._paths: dict[int, CallPath | None] = {}

    def locate(self, event: Event) -> CallPath | None:
        return self.resolve(event.stack)

    def resolve(self, stack: Stack) -> CallPath | None:
        """Find a recorded stack in the source. None if none of the user's code was running."""
        if id(stack) not in self._paths:  # a trace holds each stack once
            self._paths[id(stack)] = self._resolve(stack)
        return self._paths[id(stack)]

    def by_path(self, events: Iterable[AnEvent]) -> dict[CallPath, list[AnEvent]]:
        """Group events by call path, in the order in which the paths first ran."""
        found: dict[CallPath, list[AnEvent]] = {}
        for group in by_call_site(events):
            if (path := self.locate(group[0])) is not None:
                found.setdefault(path, []).extend(group)
        return found

    @cached_property
    def all_paths(self) -> dict[CallPath, list[Event]]:
        return self.by_path(self.run.trace.events)

    def kinds_at(self, statement: Statement) -> set[type]:
        """The types of event that the statement caused, itself or through a library."""
        return self._kinds.get(statement, set())

    def after(self, event: Event, kind: type[AnEvent]) -> Iterator[AnEvent]:
        events = self.run.of(kind)
        return islice(events, self._index(events, self.run.position(event) + 1), None)

    def before(self, event: Event, kind: type[AnEvent]) -> Iterator[AnEvent]:
        """The earlier events of this kind, latest first."""
        events = self.run.of(kind)
        return (events[i] for i in reversed(range(self._index(events, self.run.position(event)))))

    def usual(
        self, events: Sequence[AnEvent], partner: Callable[[AnEvent], Event | None]
    ) -> CallPath | None:
        """The call path that `partner(event)` has most often, for events like the first one."""
        same_path = (event for event in events if event.stack is events[0].stack)
        partners = map(partner, islice(same_path, _SAMPLED_EVENTS))
        votes = Counter(path for event in partners if event and (path := self.locate(event)))
        return max(votes, key=votes.__getitem__, default=None)

    def _index(self, events: Sequence[Event], position: int) -> int:
        return bisect_left(events, position, key=self.run.position)

    @cached_property
    def _kinds(self) -> dict[Statement, set[type]]:
        kinds: dict[Statement, set[type]] = defaultdict(set)
        for path, events in self.all_paths.items():
            kinds[path.statement].update(map(type, events))
        return kinds

    def _resolve(self, stack: Stack) -> CallPath | None:
        frames: list[Frame] = []
        for site in stack:
            file = self.file_named(site.file)
            node = file.node_at(site) if file else None
            if file is None or node is None:
                frames.clear()  # no path leads through code that has no source
                continue
            frame = Frame(file, node)
            if site.function not in _ANONYMOUS:
                frames.append(frame)
            elif frames and frames[-1].statement is frame.statement and not frames[-1].detached:
                frames[-1] = frame
            else:
                frames.append(Frame(file, node, detached=True))
        return CallPath(tuple(frames)) if frames else None

    def files_with(self, word: bytes) -> list[SourceFile]:
        """The user's files that contain this text. The others are not parsed."""
        on_disk = (name for name in self.run.trace.user_files if (self._root / name).is_file())
        names = (name for name in on_disk if word in self._read(name))
        return list(filter(None, map(self.file_named, names)))

    def file_named(self, name: str) -> SourceFile | None:
        if name not in self.files:
            try:
                self.files[name] = SourceFile(name, self._read(name))
            except FileNotFoundError:
                return None  # generated code, or a file that only the job could see
            except OSError as error:
                raise CannotJudge(f"cannot read {name}: {error.strerror}") from None
        return self.files[name]

    def _read(self, name: str) -> bytes:
        return self._replaced.get(name) or (self._root / name).read_bytes()


def path_to(file: SourceFile, node: cst.CSTNode) -> CallPath:
    """A path without callers, for code that was found in the source and not through an event."""
    return CallPath((Frame(file, node),))


def first_call(path: CallPath) -> cst.Call | None:
    """The call that a recorded stack points at. In `a.b().c()`, that is `a.b()`."""
    return next(iter(path.frame.calls), None)


def block_around(path: CallPath) -> cst.CSTNode:
    return path.file.block_of(path.statement)


def span_at(path: CallPath, events: Iterable[Event] = ()) -> Span:
    return Span(path, [path.statement], list(events))


def sites_of(script: Script, events: Iterable[Event], missing: str) -> list[Span]:
    """One span for each statement that caused these events. `missing` is the error if none did."""
    return distinct((span_at(path, own) for path, own in script.by_path(events).items()), missing)


def distinct(spans: Iterable[Span], missing: str) -> list[Span]:
    """Merge spans that start at the same statement, keeping the path with the most events.

    Raises `NotApplicable(missing)` if there are no spans.
    """
    found: dict[Statement, Span] = {}
    for span in sorted(spans, key=lambda span: -len(span.events)):
        first = found.setdefault(span.statements[0], span)
        if first is not span:
            first.events += span.events
    if not found:
        raise NotApplicable(missing)
    return list(found.values())


def grouped(paths: Iterable[CallPath], key: Callable[[CallPath], Hashable]) -> list[Span]:
    """One span for each group of statements that share a key, and so are edited together."""
    spans: dict[Hashable, Span] = {}
    for path in paths:
        span = spans.setdefault(key(path), Span(path, [], []))
        if path.statement not in span.statements:
            span.statements.append(path.statement)
    return list(spans.values())


def _repeats(frame: Frame, statement: Statement) -> bool:
    if isinstance(statement, cst.For | cst.While):
        return frame.file.holds(statement.body, frame.node)
    return statement is frame.statement and any(
        isinstance(outer, cst.BaseComp) for outer in frame.file.outward(frame.node)
    )
