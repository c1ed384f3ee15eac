"""The edited lines that never ran, and that a pass therefore says nothing about.

The main runs carry a witness before each statement that is known to be edited, so this costs no
run. Only what could not be foreseen, or is to be compiled, takes another one.
"""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from buglab.analysis.endings import ending
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.commands import details
from buglab.commands.details import Edit
from buglab.commands.diff import changes
from buglab.commands.diff.changes import ChangedFile
from buglab.commands.diff.sides import Live, Side
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.source.versions import Replacement, Text, Version
from buglab.trace.events import Event
from buglab.trace.model import Trace

Witness = tuple[str, int]
WHOLE_RUN = Event.__name__, 1  # as `Job.witness_until`: no event has just this class


@dataclass
class Unexercised:
    edits: list[Edit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)


class Coverage:
    """Which witnesses ran, from the last one back."""

    def __init__(self, trace: Trace) -> None:
        self._ranks = {label: rank for rank, label in enumerate(trace.witnessed)}
        self._used, self.count = trace.user_files, len(trace.witnessed)

    def rank(self, text: Text | None, line: int) -> int | None:
        """How many witnessed statements ran after this line. None if it did not run."""
        if text is None:
            return None
        # What is read or given to `exec`, and not imported, has no witnesses. All of it counts.
        is_read = text.name in self._used and f"{text.name}:0" not in self._ranks
        if is_read or not isinstance(text, Version):
            return self.count
        return self._ranks.get(f"{text.name}:{text.witness_of(line)}")

    def first_ran_after(self, code: Version, line: int, step: int) -> bool:
        """Whether the line first ran between this update and the next."""
        return f"{code.name}:{code.witness_of(line)}@{step}" in self._ranks


def witnesses(files: Iterable[ChangedFile]) -> tuple[set[Witness], set[Witness]]:
    """For OLD and for NEW, the statements that show whether the changes ran."""
    old: set[Witness] = set()
    new: set[Witness] = set()
    for file in files:
        for change in file.changes:
            lines = change.added
            if _deletes(change):
                old.update(_witnesses_of(file.old, change.removed))
                lines = (*lines, *_around(file, change))
            new.update(_witnesses_of(file.new, lines))
    return old, new


def with_witnesses(old: Side, new: Side) -> tuple[Side, Side]:
    """The sides, with witnesses on the edits that show before they run."""
    if not isinstance(new, Live) or new.job.compile:  # a witness would break the graph
        return old, new
    # Modules may be imported by a computed name, so take every one that may have changed.
    known = old.job.files if isinstance(old, Live) else old.run.trace.line_digests
    code = [name for name in known if name.endswith(".py")]

    def names(job: Job) -> list[str]:
        return list(dict.fromkeys([*changes.imported_names(job, changes.code_names(job)), *code]))

    old_names = names(old.job) if isinstance(old, Live) else ()
    in_old, in_new = witnesses(changes.changed_code(old, new, old_names, names(new.job)))
    if isinstance(old, Live):
        old = replace(old, job=_witnessing(old.job, in_old))
    return old, replace(new, job=_witnessing(new.job, in_new))


def find(old: Side, new: Side, runs: tuple[Run, Run], runner: Runner) -> Unexercised:
    """The sides are as they ran, with any witnesses."""
    before, after = (run.trace for run in runs)
    if not isinstance(new, Live) or not after.outcome.completed:
        return Unexercised()
    files = list(_edited_code(old, new, before, after))
    in_old, in_new = witnesses(files)
    traces = _witnessed(new, after, in_new, runner), _witnessed(old, before, in_old, runner)
    for outcome in (trace.outcome for trace in traces if not trace.outcome.completed):
        why = f"which edited lines ran, since a run that was to find out {ending(outcome)}"
        return Unexercised(uncompared=[why])
    ran, ran_before = map(Coverage, traces)

    def never_ran(file: ChangedFile, change: Replacement) -> Replacement | None:
        if added := tuple(n for n in change.added if ran.rank(file.new, n) is None):
            if added == change.added:
                return change
            return Replacement((), added, added[0] - 1)
        if not _deletes(change):
            return None
        if file.old is not None:
            removed = tuple(n for n in change.removed if ran_before.rank(file.old, n) is None)
        else:  # a baseline shows the lines that called torch, and neighbours must tell the rest
            around = _around(file, change)
            is_passed = all(ran.rank(file.new, n) is not None for n in around)
            is_passed &= runs[1].ran_to_its_end or max(around, default=0) > change.follows
            is_known = change.added or any(n in file.old_text for n in change.removed)
            removed = () if is_passed or is_known else change.removed
        return Replacement(removed, (), change.follows) if removed else None

    root, found = new.job.target.project.root, Unexercised()
    for file in files:
        for group in changes.neighbours(
            filter(None, (never_ran(file, c) for c in file.changes)), 0
        ):
            line = min(group[0].added, default=group[0].follows)
            found.edits.append(changes.present(root, file, group, line))
            for name, use in _caches(file.new, group, after.input_files):
                place = changes.present(root, file, group, use).location
                found.notes.append(
                    f"{found.edits[-1].location} names {name}, which existed already and was read "
                    f"(see {place}); if it is a cache, delete it and compare again"
                )
    return found


def _caches(
    code: Text | None, skipped: Sequence[Replacement], read: Iterable[str]
) -> Iterator[tuple[str, int]]:
    """The files that were read and that skipped lines name, each with the next line to name it."""
    lines = [n for change in skipped for n in change.added]
    if not isinstance(code, Version) or not lines:
        return
    for name in read:
        literal = posixpath.basename(name)
        variables = {word for n, word in code.bindings if literal in code.text[n] and n < lines[0]}
        mention = re.compile("|".join(rf"\b{re.escape(word)}\b" for word in {literal, *variables}))
        named = [n for n, line in code.code.items() if mention.search(line)]
        if not set(named).isdisjoint(lines) and named[-1] > lines[-1]:
            yield name, next(n for n in named if n > lines[-1])


def require_exercised(edits: Sequence[Edit], new: Live, run: Run) -> None:
    """A run that buglab cut short by itself is no pass for the edits that it did not reach."""
    trace = run.trace
    is_own_cap = new.has_default_cap or trace.steps != new.job.max_steps
    if edits and trace.outcome.status == "capped" and is_own_cap:
        short = "" if new.job.short else ", or reach them sooner with --short"
        raise CannotJudge(
            f"cannot tell: the runs are the same for {count(trace.steps, 'update')}, where buglab "
            f"stopped them, and some edited lines had not run by then. Run further with --steps"
            f"{short}. With --steps, lines that never run are only listed.\n"
            + "\n".join(details.edit_lines(edits))
        )


def _edited_code(old: Side, new: Live, before: Trace, after: Trace) -> Iterator[ChangedFile]:
    """The edited code that ran, and the edited modules that it could have imported."""
    ran = changes.code_names(new.job, after)
    old_ran = changes.code_names(old.job, before) if isinstance(old, Live) else []
    files = list(changes.changed_code(old, new, old_ran, ran))
    if isinstance(old, Live):
        reached = [n for n in changes.imported_names(new.job, ran) if n not in ran]
        old_reached = changes.imported_names(old.job, old_ran)
        idle = changes.changed_code(old, new, old_reached, [*ran, *reached])
        files += (file for file in idle if file.name in reached)
    for file in files:
        # A module that only NEW imports may have been there all along.
        if file.old or not isinstance(old, Live) or old.job.contents_of(file.name) is None:
            yield file


def _witnessed(side: Side, trace: Trace, wanted: set[Witness], runner: Runner) -> Trace:
    if not isinstance(side, Live) or wanted <= set(side.job.witnesses):
        return trace
    return runner.submit(replace(_witnessing(side.job, wanted), compile=False)).result()


def _witnessing(job: Job, wanted: Collection[Witness]) -> Job:
    return replace(job, witnesses=tuple(sorted(wanted)), witness_until=WHOLE_RUN) if wanted else job


def _witnesses_of(text: Text | None, lines: Iterable[int]) -> Iterator[Witness]:
    if isinstance(text, Version):
        yield from ((text.name, start) for n in lines if (start := text.witness_of(n)))


def _deletes(change: Replacement) -> bool:
    return len(change.removed) > len(change.added)


def _around(file: ChangedFile, change: Replacement) -> list[int]:
    """NEW's lines of code just before and after the change."""
    code = file.new.code if file.new else {}
    following = next((n for n in code if n > max((change.follows, *change.added))), 0)
    return [n for n in (change.follows, following) if n]
