"""The findings, differences and edits that a result holds, and how each reads as text.

These types are public: a field may be added, but never renamed or removed.
"""

import itertools
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from buglab.analysis.wording import count, ranks_among, ranks_named, some_of
from buglab.report.patches import patch_lines

_INDENT = " " * len("  seen: ")
_MOST_EDITS, _MOST_LOCATIONS = 4, 20
_SIGNS = {"removed": "-", "added": "+", "context": " "}
NEVER_RAN = "Edited lines that never ran, and so were not tested:"

Severity: TypeAlias = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Location:
    """A line of the user's code."""

    file: str  # relative to the working directory
    line: int | None  # in a notebook, within the cell; None if no line of the user's was running
    cell: int | None = None
    source: str = ""

    def __str__(self) -> str:
        cell = "" if self.cell is None else f":cell {self.cell}"
        return self.file if self.line is None else f"{self.file}{cell}:{self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A mistake that a run showed."""

    rule: str
    location: Location
    message: str
    seen: str
    fix: str
    related: tuple[Location, ...] = ()
    consequences: tuple["Finding", ...] = ()
    severity: Severity = "error"  # proven harm; a warning is waste, or a likely mistake
    ranks: tuple[int, ...] = (0,)  # that show it; a lone process is rank 0
    world_size: int = 1  # how many ranks there were
    # With `fix` or `diff`: a unified diff that a rerun has proven, and what it changes in the run.
    patch: str | None = None
    effect: str | None = None
    # Or else why there is none, and any proven patches that train differently from each other.
    not_fixed: str | None = None
    alternatives: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Difference:
    """Something that two runs did differently."""

    step: int
    cause: str
    detail: str
    old: str
    new: str
    old_location: Location | None = None
    new_location: Location | None = None
    layer: str | None = None  # the first that differs, as `named_modules()` calls it
    parameter: str | None = None  # as `named_parameters()` calls it
    ranks: tuple[int, ...] = ()  # on which it shows first, if there are several and it has a rank


@dataclass(frozen=True, kw_only=True)
class EditedLine:
    kind: Literal["removed", "added", "context"]
    line: int  # in the old version if it was removed, and otherwise in the new one
    source: str | None  # None for a removed line whose text the baseline does not hold


@dataclass(frozen=True, kw_only=True)
class Edit:
    """Neighbouring lines that were edited, with their context."""

    location: Location  # in the new version
    lines: tuple[EditedLine, ...]


@dataclass(frozen=True, kw_only=True)
class Blame:
    """An edit that changes the run, or several that work only together."""

    edits: tuple[Edit, ...]
    effect: Difference | None  # the first, when these edits are applied to the old version
    undecided: str | None = None  # with no `effect`: why buglab cannot tell whether there is one


def finding_text(found: Finding, status: str = "") -> str:
    heading = f"{found.location}: {found.rule}: {found.message} [{status or found.severity}]"
    lines = [heading, *_source_lines(found)]
    if found.world_size > 1:
        lines.append(labelled("on", ranks_among(found.ranks, found.world_size)))
    lines.append(labelled("seen", found.seen))
    lines.append(labelled("fix", _edited_lines(found.patch) if found.patch else found.fix))
    outcomes = ("effect", found.effect), ("not fixed", found.not_fixed)
    lines += (labelled(label, text) for label, text in outcomes if text)
    for number, patch in enumerate(found.alternatives):
        lines.append(labelled("or" if number else "use", _edited_lines(patch)))
    lines += [
        labelled("also", f"{each.location}: {each.rule}: {each.message}")
        for each in _consequences(found)
    ]
    return "\n".join(lines)


def _edited_lines(patch: str) -> str:
    """The lines that a patch adds and removes, each with one line of context on either side."""
    lines = [line for line in patch_lines(patch) if line.text.strip()]
    edited = [index for index, line in enumerate(lines) if line.kind in ("added", "removed")]
    near = {index + offset for index in edited for offset in (-1, 0, 1)}
    shown = [
        f"{_SIGNS[line.kind]} {line.text}" if index in near and line.kind != "hunk" else ""
        for index, line in enumerate(lines)
    ]
    return re.sub(r"\n\n+", "\n  ...\n", "\n".join(shown).strip("\n"))


def _consequences(found: Finding) -> list[Finding]:
    return [each for direct in found.consequences for each in (direct, *_consequences(direct))]


def _source_lines(found: Finding) -> list[str]:
    """The finding's own file and cell first, with bare line numbers. Then the others."""
    home = (found.location.file, found.location.cell)
    known = {each for each in (found.location, *found.related) if each.line and each.source}
    ordered = sorted(known, key=lambda each: (each.file, each.cell or 0, each.line))
    near = [each for each in ordered if (each.file, each.cell) == home]
    sources = textwrap.dedent("\n".join(each.source for each in near)).split("\n")
    lines = [f"{each.line:5} | {source}" for each, source in zip(near, sources, strict=False)]
    return lines + [f"   {each} | {each.source.strip()}" for each in ordered if each not in near]


def blame_text(group: Blame) -> str:
    label = "effect" if len(group.edits) == 1 else "together"
    return "\n".join([*edit_lines(group.edits), f"  {labelled(label, effect_text(group))}"])


def effect_text(group: Blame) -> str:
    return f"unknown: {group.undecided}" if group.effect is None else with_values(group.effect)


def edit_lines(edits: Sequence[Edit]) -> list[str]:
    """The first few edits with their lines, and the locations of the others."""
    lines = []
    for edit in edits[:_MOST_EDITS]:
        changed = "" if edit.lines else " has changed"
        lines.append(f"  {edit.location}{changed}")
        for source, alike in itertools.groupby(edit.lines, lambda each: each.source):
            rows = list(alike)
            if source is None:
                source, rows = f"({count(len(rows), 'line')} whose text is not stored)", rows[:1]
            lines += (f"  {_SIGNS[each.kind]} {each.line:4} | {source}" for each in rows)
    if more := edits[_MOST_EDITS:]:
        lines.append(f"  and at {some_of((str(edit.location) for edit in more), _MOST_LOCATIONS)}")
    return lines


def with_values(each: Difference) -> str:
    return headline(each) + (f" (old: {each.old}; new: {each.new})" if each.old or each.new else "")


def headline(difference: Difference) -> str:
    where = f", {ranks_named(difference.ranks)}" if difference.ranks else ""
    return f"step {difference.step}{where}: {difference.cause}: a change in {difference.detail}"


def labelled(label: str, text: str) -> str:
    return f"  {label + ':':5} " + text.replace("\n", f"\n{_INDENT}")


def side_lines(label: str, value: str, location: Location | None) -> list[str]:
    lines = [labelled(label, value)] if value else []
    if location is not None:
        line = f"{location} | {location.source.strip()}"
        lines.append(_INDENT + line if lines else labelled(label, line))
    return lines
