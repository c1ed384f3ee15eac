"""A finding as the source shows it, and the edits that several repairs are built from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import libcst as cst

from buglab.analysis.run import Run, by_call_site
from buglab.rules.findings import Finding
from buglab.source.calls import class_around
from buglab.source.edits import Edit, Insert, NotApplicable, parse_line
from buglab.source.moves import move
from buglab.source.renaming import Carrier
from buglab.source.roles import roles_of
from buglab.source.script import AnEvent, CallPath, Script, Slot, Span
from buglab.source.syntax import dotted
from buglab.trace.events import Event


@dataclass(frozen=True)
class Candidate:
    edits: Sequence[Edit]  # tried together; a candidate with none is skipped
    doubt: str = ""  # why the author may not want them. They are then shown, and never applied


Candidates: TypeAlias = Iterator[Candidate]
Repair: TypeAlias = Callable[["Mistake"], Candidates]
REPAIRS: dict[str, list[Repair]] = defaultdict(list)


def repairs(*rules: str) -> Callable[[Repair], Repair]:
    """Declare a source of candidates for these rules' findings. It yields the neatest first."""

    def register(repair: Repair) -> Repair:
        for rule in rules:
            REPAIRS[rule].append(repair)
        return repair

    return register


@dataclass(frozen=True)
class Mistake:
    script: Script
    finding: Finding

    @property
    def run(self) -> Run:
        return self.script.run

    @cached_property
    def paths(self) -> list[CallPath]:
        """Where the finding is, and then the lines that it names as related."""
        first, *related = map(self.script.resolve, self.finding.stacks)
        if first is None:
            raise NotApplicable("the mistake is not in the project's own code")
        return [first, *filter(None, related)]

    @property
    def path(self) -> CallPath:
        return self.paths[0]

    def events(self, kind: type[AnEvent]) -> list[AnEvent]:
        """The first event of this kind on each of the finding's lines that has one."""
        firsts = {events[0].stack: events[0] for events in by_call_site(self.run.of(kind))}
        if firsts.keys().isdisjoint(self.finding.stacks):
            raise NotApplicable(f"the finding names no {kind.__name__} event")
        return [firsts[stack] for stack in dict.fromkeys(self.finding.stacks) if stack in firsts]

    def event(self, kind: type[AnEvent]) -> AnEvent:
        return self.events(kind)[0]

    def statements(self, events: Sequence[Event]) -> list[Span]:
        return roles_of(self.script, events, "") if self.script.by_path(events) else []

    def locate(self, event: Event) -> CallPath:
        if (path := self.script.locate(event)) is None:
            raise NotApplicable("a library makes the call")
        return path

    def moved(self, span: Span, slots: Sequence[Slot], *, as_often: bool = False) -> list[Edit]:
        """Move statements to the first slot that can take them. Empty if none can."""
        with suppress(NotApplicable):
            return move(self.script, span, slots, as_often)
        return []


class Variable(NamedTuple):
    """An object of the script, known by the expression that names it at one place."""

    path: CallPath
    expression: cst.CSTNode | None

    def name_at(self, slot: Slot) -> str:
        if not (parts := dotted(self.expression)):
            raise NotApplicable("the object has no name")
        classes = {class_around(path.file, path.statement) for path in (self.path, slot.path)}
        if parts[0] == "self" and len(classes) == 1:
            return ".".join(parts)
        return Carrier(self.path, slot).spell(parts)


def inserted(slots: Sequence[Slot], template: str, **variables: Variable) -> list[Edit]:
    """Add a line at the first slot where all its variables are in scope. Empty if there is none."""
    for slot in slots:
        with suppress(NotApplicable):
            code = template.format_map({key: each.name_at(slot) for key, each in variables.items()})
            line = parse_line(slot.file, code)
            return [Insert(slot.file, slot.path.statement, [line], slot.after)]
    return []
