"""The user's source files, with the place in them of each event of the reference run."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from buglab.analysis.run import Run, by_place
from buglab.errors import CannotJudge
from buglab.source.file import SourceFile, Statement
from buglab.source.place import AnEvent, Frame, Place
from buglab.trace.events import Event
from buglab.trace.sites import Stack

_ANONYMOUS = ("<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")
_VOTERS = 32
Lines = tuple[tuple[str, int], ...]  # each as its file and its number
Witness = Callable[[Lines], Container[tuple[str, int]]]  # runs the script, to see which of them run


class Script:
    def __init__(
        self,
        root: Path,
        run: Run,
        witness: Witness = frozenset,
        replaced: Mapping[str, bytes | None] | None = None,
    ) -> None:
        """With no `witness`, a statement that the trace says nothing about counts as run.

        `replaced` holds the files that the run was given in place of those under `root`.
        """
        self.run, self._root, self.witness = run, root, cache(witness)
        self._replaced = replaced or {}
        self.files: dict[str, SourceFile] = {}
        self._places: dict[int, Place | None] = {}

    def place(self, event: Event) -> Place | None:
        return self.place_of(event.stack)

    def place_of(self, stack: Stack) -> Place | None:
        """Resolve a recorded stack. None if no code of the user's was running."""
        if id(stack) not in self._places:  # a trace holds each stack once
            self._places[id(stack)] = self._resolve(stack)
        return self._places[id(stack)]

    def places(self, events: Iterable[AnEvent]) -> dict[Place, list[AnEvent]]:
        """Group events by place, in the order in which the places first ran."""
        found: dict[Place, list[AnEvent]] = {}
        for group in by_place(events):
            if (place := self.place(group[0])) is not None:
                found.setdefault(place, []).extend(group)
        return found

    @cached_property
    def all_places(self) -> dict[Place, list[Event]]:
        return self.places(self.run.trace.events)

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
    ) -> Place | None:
        """The most common place of `partner(event)`, over events with the first one's stack."""
        same_path = (event for event in events if event.stack is events[0].stack)
        partners = map(partner, islice(same_path, _VOTERS))
        votes = Counter(place for event in partners if event and (place := self.place(event)))
        return max(votes, key=votes.__getitem__, default=None)

    def _index(self, events: Sequence[Event], position: int) -> int:
        return bisect_left(events, position, key=self.run.position)

    @cached_property
    def _kinds(self) -> dict[Statement, set[type]]:
        kinds: dict[Statement, set[type]] = defaultdict(set)
        for place, events in self.all_places.items():
            kinds[place.statement].update(map(type, events))
        return kinds

    def _resolve(self, stack: Stack) -> Place | None:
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
        return Place(tuple(frames)) if frames else None

    def files_with(self, word: bytes) -> list[SourceFile]:
        """The user's files that hold this word. The others are not parsed."""
        on_disk = (name for name in self.run.trace.user_files if (self._root / name).is_file())
        names = (name for name in on_disk if word in self._read(name))
        return list(filter(None, map(self.file_named, names)))

    def file_named(self, name: str) -> SourceFile | None:
        if name not in self.files:
            try:
                self.files[name] = SourceFile(name, self._read(name))
            except FileNotFoundError:
                return None  # the script made it up, or wrote it in its private area
            except OSError as error:
                raise CannotJudge(f"cannot read {name}: {error.strerror}") from None
        return self.files[name]

    def _read(self, name: str) -> bytes:
        return self._replaced.get(name) or (self._root / name).read_bytes()
