"""For people. The other formats embed these blocks."""

import itertools
import re
import textwrap
from collections.abc import Sequence

from buglab.analysis.overview import overview_lines
from buglab.analysis.wording import count, extent, ranks_among, ranks_named, some_of
from buglab.gate.results import (
    Blame,
    CheckResult,
    Difference,
    DiffResult,
    Edit,
    Finding,
    Location,
    Result,
)
from buglab.report.patches import patch_lines
from buglab.report.printable import printable

_INDENT = " " * len("  seen: ")
_MOST_EDITS, _MOST_PLACES = 4, 20
NEVER_RAN = "Edited lines that never ran, and so were not tested:"
_SIGNS = {"removed": "-", "added": "+", "context": " "}


def result(result: Result) -> str:
    blocks = []
    if isinstance(result, DiffResult):
        if result.differences:
            blocks.append(differences(result))
        elif result.unexercised:
            blocks.append("\n".join([NEVER_RAN, *edit_lines(result.unexercised)]))
        if result.findings:
            blocks.append(f"Found only in {result.new}:")
        blocks += map(finding, result.findings)
    elif isinstance(result, CheckResult):
        blocks += (finding(each, "fixed" if result.written else "") for each in result.fixes)
        blocks += (finding(each) for each in result.findings if each.patch is None)
    return printable("\n\n".join([*blocks, summary(result)]))


def error(message: str, exit_code: int) -> str:
    return printable(f"buglab: {message}")


def finding(found: Finding, status: str = "") -> str:
    heading = f"{found.location}: {found.rule}: {found.message} [{status or found.severity}]"
    lines = [heading, *_source_lines(found)]
    if found.world_size > 1:
        lines.append(_labelled("on", ranks_among(found.ranks, found.world_size)))
    lines.append(_labelled("seen", found.seen))
    lines.append(_labelled("fix", _edited_lines(found.patch) if found.patch else found.fix))
    outcomes = ("effect", found.effect), ("not fixed", found.not_fixed)
    lines += (_labelled(label, text) for label, text in outcomes if text)
    for number, patch in enumerate(found.alternatives):
        lines.append(_labelled("or" if number else "use", _edited_lines(patch)))
    lines += [
        _labelled("also", f"{each.location}: {each.rule}: {each.message}")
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


def differences(result: DiffResult) -> str:
    first, *later = result.differences
    old, new = first.old_location, first.new_location
    # The same text twice would look like the edit, and it is only where the difference showed.
    shared = new if old and new and old.source.strip() == new.source.strip() else None
    lines = [
        headline(first),
        *_side("old", first.old, None if shared else old),
        *_side("new", first.new, None if shared else new),
        *_side("at", "", shared),
    ]
    for label, name in (("layer", first.layer), ("parameter", first.parameter)):
        if name is not None:
            lines.append(_labelled(label, name or "the model itself"))
    lines += (_labelled("then", _with_values(each)) for each in later)
    if result.blame:
        lines += ["", "Edits that change the run, each with its first effect:"]
        lines += map(blame, result.blame)
    elif result.edits:
        lines += ["", "Edited lines that had run by then, the likeliest cause first:"]
        lines += edit_lines(result.edits)
    return "\n".join(lines)


def blame(group: Blame) -> str:
    label = "effect" if len(group.edits) == 1 else "together"
    return "\n".join([*edit_lines(group.edits), f"  {_labelled(label, effect(group))}"])


def effect(group: Blame) -> str:
    return f"unknown: {group.undecided}" if group.effect is None else _with_values(group.effect)


def edit_lines(edits: Sequence[Edit]) -> list[str]:
    """The first few edits with their lines, and the places of the others."""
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
        lines.append(f"  and at {some_of((str(edit.location) for edit in more), _MOST_PLACES)}")
    return lines


def _with_values(each: Difference) -> str:
    return headline(each) + (f" (old: {each.old}; new: {each.new})" if each.old or each.new else "")


def headline(difference: Difference) -> str:
    where = f", {ranks_named(difference.ranks)}" if difference.ranks else ""
    return f"step {difference.step}{where}: {difference.cause}: a change in {difference.detail}"


def summary(result: Result) -> str:
    seen = extent(result.steps, result.evaluations)
    if isinstance(result, CheckResult):
        found = count(len(result.findings), "finding") if result.findings else "no findings"
        lines = [f"{result.target}: {found} in {seen}{_suppressed(result.suppressed)}"]
        if result.findings and result.clean:
            lines[0] += "; no error, so it passes"
        if result.written:
            files = ", ".join(result.written)
            lines.append(_labelled("fixed", f"{count(len(result.fixes), 'finding')}, in {files}"))
        if result.summary is not None:
            lines += (_labelled(*line) for line in overview_lines(result.summary))
        lines += (_labelled("not reached", each) for each in result.not_reached)
    elif isinstance(result, DiffResult):
        lines = [f"{_verdict(result)}; compared {seen}{_suppressed(result.suppressed)}"]
        if result.unexercised:
            places = some_of(str(edit.location) for edit in result.unexercised)
            lines.append(_labelled("never ran", places))
        lines += (_labelled("not compared", each) for each in result.uncompared)
    elif result.changed:
        lines = [f"{result.out}: recorded {seen} of {result.target}"]
    else:
        lines = [f"{result.out}: unchanged; it already holds these {seen} of {result.target}"]
    return "\n".join([*lines, *(_labelled("note", note) for note in result.notes)])


def _verdict(result: DiffResult) -> str:
    if not result.same:
        return f"{result.new} differs from {result.old}, first at step {result.first_step}"
    same = f"{result.new} trains the same as {result.old}"
    if result.rounding_from is None:
        return same
    return f"{same}, apart from rounding from step {result.rounding_from}"


def _suppressed(number: int) -> str:
    return f" ({count(number, 'finding')} suppressed)" if number else ""


def _labelled(label: str, text: str) -> str:
    return f"  {label + ':':5} " + text.replace("\n", f"\n{_INDENT}")


def _side(label: str, value: str, location: Location | None) -> list[str]:
    lines = [_labelled(label, value)] if value else []
    if location is not None:
        place = f"{location} | {location.source.strip()}"
        lines.append(_INDENT + place if lines else _labelled(label, place))
    return lines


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
