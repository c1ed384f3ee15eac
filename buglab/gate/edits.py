"""The edited lines that had run when a difference showed.

A trace has only the lines that call torch. So the script runs once more, as far as the difference,
with a witness before each edited statement.
"""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from buglab.analysis.compare import Cause, Difference
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.gate.diff_inputs import Live, Side
from buglab.gate.presenting import shown_path
from buglab.gate.results import Edit, EditedLine, Location
from buglab.source.versions import Replacement, Version, read_digests, replacements
from buglab.trace.events import Checkpoint, Event, Forward, LoggedScalar, Printed
from buglab.trace.model import Trace
from buglab.trace.sites import Site, innermost

_CONTEXT = 2
_MOST_LINES = 14  # of one edit
_BEFORE_FORWARD = (Cause.INITIAL_WEIGHTS, Cause.BATCH)
_BEFORE_BACKWARD = (Cause.RNG, Cause.MODE, Cause.FORWARD)
_BEFORE_UPDATE = (Cause.GRADIENT, Cause.LR, Cause.UPDATE)


@dataclass(frozen=True)
class _File:
    """A file of the new version, beside what is known of the old one."""

    new: Version
    old: Version | None  # None against a baseline, and for a file that is new
    old_text: Mapping[int, str]
    changes: Sequence[Replacement]


def line_digests(job: Job, trace: Trace) -> dict[str, str]:
    """What a baseline keeps of the code that ran, so that later edits can be found."""
    return {name: version.stored_digests for name, version in _versions(job, trace).items()}


def edits_before(
    symptom: Difference, old: Side, new: Side, runs: tuple[Run, Run], runner: Runner
) -> tuple[Edit, ...]:
    """The edits whose lines had run by `symptom`, the one that ran last first."""
    if not isinstance(new, Live) or runs[1].trace.outcome.status in ("timeout", "memory"):
        return ()
    files = list(_edited_files(old, new, runs))
    in_new = [(f.new, n) for f in files for c in f.changes for n in (*c.added, c.follows)]
    in_old = [(f.old, n) for f in files for c in f.changes if not c.added for n in c.removed]
    ranks = _witnessed(new, in_new, runs[1], symptom, symptom.new_site, runner)
    old_ranks = _witnessed(old, in_old, runs[0], symptom, symptom.old_site, runner)

    def rank_in(file: _File, change: Replacement) -> tuple[int, int] | None:
        """How many edited statements ran after it, and the line of it that ran last."""
        found = [(ranks.get(_label(file.new, n)), n) for n in change.added or [change.follows]]
        nearest = min(((rank, n) for rank, n in found if rank is not None), default=None)
        if change.added:
            return nearest
        deleted = nearest or (len(ranks), change.follows)
        if file.old is None:  # only the line before it can tell
            return deleted if nearest or not change.follows else None
        return deleted if any(_label(file.old, n) in old_ranks for n in change.removed) else None

    edits = []
    for file in files:
        ran = {change: rank for change in file.changes if (rank := rank_in(file, change))}
        for group in _neighbours(ran):
            later, line = min(ran[change] for change in group)
            edits.append((later, _edit(new.job, file, group, line)))
    return tuple(edit for _, edit in sorted(edits, key=lambda pair: pair[0]))


def _versions(job: Job, trace: Trace) -> dict[str, Version]:
    """The user's code that ran, the script first."""
    script = os.path.relpath(job.target.file, job.target.project.root).replace(os.sep, "/")
    versions = {}
    for name in dict.fromkeys([script, *trace.user_files]):
        with contextlib.suppress(SyntaxError, ValueError):
            versions[name] = Version(name, job.contents_of(name) or b"")
    return versions


def _edited_files(old: Side, new: Live, runs: tuple[Run, Run]) -> Iterator[_File]:
    before, after = (run.trace for run in runs)
    versions = _versions(new.job, after)
    known = _versions(old.job, before) if isinstance(old, Live) else {}
    if not (old_names := list(known or before.line_digests)):
        return
    for name, old_name in _counterparts(list(versions), old_names).items():
        version, previous = versions[name], known.get(old_name or "")
        if previous is not None:
            text, changes = previous.text, replacements(previous.code, version.code)
        else:
            text = {s.line: s.text for e in before.events for s in e.stack if s.file == old_name}
            digests = read_digests(before.line_digests.get(old_name or "", ""))
            changes = replacements(digests, version.digests)
        yield _File(version, previous, text, list(changes))


def _counterparts(new: Sequence[str], old: Sequence[str]) -> dict[str, str | None]:
    """Pair the scripts, then files at the same place beside them or in the project."""
    paired: dict[str, str | None] = dict.fromkeys(new[:1], old[0])
    for name in new[1:]:
        beside = posixpath.relpath(name, posixpath.dirname(new[0]) or ".")
        moved = posixpath.normpath(posixpath.join(posixpath.dirname(old[0]), beside))
        paired[name] = next((each for each in (moved, name) if each in old), None)
    gone = [name for name in old if name not in paired.values()]
    come = [name for name in new if paired[name] is None]
    if len(gone) == len(come) == 1:
        paired[come[0]] = gone[0]
    return paired


def _label(version: Version, line: int) -> str:
    return f"{version.name}:{version.statements.get(line)}"


def _witnessed(
    side: Side,
    lines: Iterable[tuple[Version | None, int]],
    run: Run,
    symptom: Difference,
    site: Site | None,
    runner: Runner,
) -> dict[str, int]:
    """Rank the statements on `lines` that had run by the symptom, from the last one back."""
    witnesses = {(v.name, v.statements[n]) for v, n in lines if v and n in v.statements}
    if not witnesses or not isinstance(side, Live):
        return {}
    until = Event.__name__, 1  # which never comes
    run = run.ranks[min((*symptom.ranks, 0)[0], len(run.ranks) - 1)]
    if (event := _showing(run, symptom, site)) is not None:
        alike = run.of(type(event))
        until = type(event).__name__, next(n for n, e in enumerate(alike, 1) if e is event)
    job = replace(
        side.job,
        witnesses=tuple(sorted(witnesses)),
        witness_until=until,
        max_steps=min(symptom.step + 1, side.job.max_steps or symptom.step + 1),
        compile=False,  # a witness would break the graph
    )
    return {label: rank for rank, label in enumerate(runner.submit(job).result().witnessed)}


def _showing(run: Run, symptom: Difference, site: Site | None) -> Event | None:
    """The event by which the symptom had shown. None stands for the end of the run."""
    if symptom.cause in (*_BEFORE_FORWARD, *_BEFORE_BACKWARD, *_BEFORE_UPDATE):
        for step in run.steps[max(symptom.step - 1, 0) :][:1]:
            forwards = step.forwards if symptom.cause in _BEFORE_FORWARD else ()
            backwards = step.backwards if symptom.cause not in _BEFORE_UPDATE else ()
            return (forwards or backwards or step.updates)[-1]
    if site is None or symptom.cause is Cause.CRASH:
        return None
    events = [event for event in run.trace.events if event.step == symptom.step]
    last = max((i for i, e in enumerate(events) if innermost(e.stack) == site), default=None)
    if last is None:
        return None
    if symptom.cause is not Cause.EVALUATION:
        return events[last]
    # An evaluation goes on after its last forward pass, until it is reported or training resumes.
    ends = (Forward, Printed, LoggedScalar, Checkpoint)
    return next((event for event in events[last + 1 :] if isinstance(event, ends)), None)


def _neighbours(changes: Iterable[Replacement]) -> list[list[Replacement]]:
    """Group changes whose contexts touch, as the two ends of a short move do."""
    groups: list[list[Replacement]] = []
    end = -2 * _CONTEXT - 1
    for change in changes:
        if change.follows - end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(change)
        end = max((change.follows, *change.added))
    return groups


def _edit(job: Job, file: _File, group: Sequence[Replacement], nearest: int) -> Edit:
    new, old = file.new, file.old
    added = {number for change in file.changes for number in change.added}
    # A removed line stands just before the line that took its place.
    starts = [min(change.added, default=change.follows + 1) for change in group]
    end = max(group[-1].added, default=group[-1].follows)
    rows = [
        (start, EditedLine(kind="removed", line=_shown(old, n), source=file.old_text.get(n)))
        for start, change in zip(starts, group, strict=True)
        for n in change.removed
    ] + [
        (n, EditedLine(kind="added" if n in added else "context", line=_shown(new, n), source=text))
        for n, text in new.text.items()
        if starts[0] - _CONTEXT <= n <= end + _CONTEXT and text
    ]
    rows.sort(key=lambda row: row[0])
    middle = sum(number < nearest for number, _ in rows)
    first = max(0, min(middle - _MOST_LINES // 2, len(rows) - _MOST_LINES))
    line = max(nearest, 1)
    location = Location(
        file=shown_path(job.target.project.root / new.name),
        line=_shown(new, line),
        cell=new.format.cell_of(line)[0],
        source=new.text.get(line, ""),
    )
    return Edit(location=location, lines=tuple(row for _, row in rows[first:][:_MOST_LINES]))


def _shown(version: Version | None, line: int) -> int:
    """In a notebook, a line is counted within its cell."""
    return (version.format.cell_of(line)[1] if version else None) or line
