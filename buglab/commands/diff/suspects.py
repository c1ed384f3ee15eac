"""The edits that had run when a difference showed, the likeliest cause first.

A trace has only the lines that call torch. So the script runs once more, as far as the difference,
with a coverage marker before each edited statement. If several edits had run, the likeliest few
are reverted one at a time, in equally short runs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from pathlib import Path

from buglab.analysis.endings import ending
from buglab.analysis.run import Run, Step
from buglab.commands.details import Edit
from buglab.commands.diff import changes
from buglab.commands.diff.changes import ChangedFile
from buglab.commands.diff.sides import Live, Side
from buglab.commands.diff.unexercised import WHOLE_RUN, Coverage, Witness, witnesses
from buglab.comparison import Cause, Difference
from buglab.comparison.first_step import TARGETS, first_divergence, judge_ranks
from buglab.comparison.precision import gap, rounding_of
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.experiment.rounding import watched
from buglab.experiment.runs import LiveRun
from buglab.source.hunks import Patch, is_rename
from buglab.source.versions import Replacement, Version
from buglab.trace import events
from buglab.trace.events import Event
from buglab.trace.model import Trace
from buglab.trace.sites import Site, Stack, innermost

_MOST_TRIALS, _TRIALS_AT_ONCE = 4, 2
_MOST_LIBRARY_EDITS = 10
_IN_TRAINING = tuple(Cause)[: tuple(Cause).index(Cause.UPDATE) + 1]
# The calls that set up what each kind of difference is about.
_SET_UP_BY: dict[Cause, tuple[type[Event], ...]] = {
    Cause.INITIAL_WEIGHTS: (events.Seed,),
    Cause.RNG: (events.Seed,),
    Cause.BATCH: (events.LoaderPass,),
    Cause.MODE: (events.ModeSet,),
    Cause.LR: (events.OptimizerBuilt, events.ScheduleBuilt, events.ScheduleStep),
    Cause.UPDATE: (events.OptimizerBuilt,),
}


class _Likelihood(IntEnum):
    """How likely an edit is to be the cause, by when and where it ran."""

    FRESH = 1  # it first ran after the last update that was the same
    CLOSE = 2  # it sets up what differs, as a layer's constructor does, or is in a file read
    RAN = 3
    COSMETIC = 4


@dataclass
class _Suspect:
    file: ChangedFile
    change: Replacement
    line: int  # of NEW: the one that ran last
    later: int  # how many edited statements ran after it
    likelihood: _Likelihood = _Likelihood.RAN
    proofs: int = 0  # trials that showed it to be a cause, less those that ruled it out


@dataclass
class Explanation:
    edits: tuple[Edit, ...] = ()
    library_site: Site | None = None  # where the difference shows inside a library
    notes: list[str] = field(default_factory=list)


def explain(
    symptom: Difference, old: Side, new: Side, runs: tuple[Run, Run], runner: Runner
) -> Explanation:
    before, after = (run.trace for run in runs)
    if not isinstance(new, Live) or after.outcome.status in ("timeout", "memory"):
        return Explanation()
    own = changes.changed_files(old, new, before, after)
    libraries = [] if isinstance(old, Live) else list(changes.changed_libraries(before, after))
    in_old, in_new = witnesses([*own, *libraries])
    showing = _showing(*runs, symptom)
    frames = tuple(after.library_files.values()) if libraries else ()
    again = _run_up_to(symptom, showing, new, in_new, runner, frames)
    old_showing = _showing(*runs[::-1], replace(symptom, new_site=symptom.old_site))
    old_again = _run_up_to(symptom, old_showing, old, in_old, runner)

    suspects = list(_suspects([*own, *libraries], Coverage(again), Coverage(old_again)))
    _weigh(suspects, symptom, again)
    if isinstance(old, Live) and symptom.cause in _IN_TRAINING and symptom.step <= after.steps:
        patch = changes.patch_between(old, new, own)
        start = partial(_start_without, patch=patch, job=new.job, steps=symptom.step, runner=runner)
        _try_without(suspects, symptom, start, runs[1])
    found = Explanation(tuple(_edits(suspects, new.job.target.project.root)))
    stack = _same_stack(symptom, showing, again)
    if stack and stack[-1].file in frames:
        changed = [site for site in stack if any(site.file == file.name for file in libraries)]
        found.library_site = (changed or stack)[-1]
    if not again.outcome.completed and after.outcome.completed:
        found.notes.append(f"the run that was to find the edited lines {ending(again.outcome)}")
    return found


def _suspects(
    files: Sequence[ChangedFile], ran: Coverage, ran_before: Coverage
) -> Iterator[_Suspect]:
    for file in files:
        for change in file.changes:
            ranks = [(ran.rank(file.new, n), n) for n in change.added or [change.follows]]
            last = min(((rank, n) for rank, n in ranks if rank is not None), default=None)
            if not isinstance(file.new, Version):
                last = 0, min(change.added, default=change.follows)
            elif not change.added:  # against a baseline, only the line before it can tell
                has_run = any(ran_before.rank(file.old, n) is not None for n in change.removed)
                if has_run or (file.old is None and not change.follows):
                    last = last or (ran.count, change.follows)
                elif file.old is not None:
                    last = None
            if last is not None:
                yield _Suspect(file, change, line=last[1], later=last[0])


def _weigh(suspects: Sequence[_Suspect], symptom: Difference, trace: Trace) -> None:
    sites, ran = set(_set_up_at(symptom, trace)), Coverage(trace)
    # What is reported after an update has that update's step.
    last_same = symptom.step - (symptom.cause in _IN_TRAINING)
    for file in dict.fromkeys(suspect.file for suspect in suspects):
        code, own = file.new, [suspect for suspect in suspects if suspect.file is file]
        if not isinstance(code, Version):
            for suspect in own:
                suspect.likelihood = _Likelihood.CLOSE
            continue
        close = {n for site in sites if site.file == file.name for n in code.span(site.line)}
        for suspect in own:
            # A release changes many signatures, mostly for their annotations.
            is_signature = file.is_library and code.is_signature(suspect.line)
            if is_signature or is_rename(file.old, code, suspect.change):
                suspect.likelihood = _Likelihood.COSMETIC
            elif ran.first_ran_after(code, suspect.line, last_same) and last_same:
                suspect.likelihood = _Likelihood.FRESH
            elif suspect.line in close:
                suspect.likelihood = _Likelihood.CLOSE


def _set_up_at(symptom: Difference, trace: Trace) -> Iterator[Site]:
    if symptom.layer and symptom.cause is not Cause.UPDATE:  # which no layer's code can cause
        yield from trace.layer_sites.get(symptom.layer, ())
    for event in trace.events:
        if isinstance(event, _SET_UP_BY.get(symptom.cause, ())):
            yield from (event.built_at if isinstance(event, events.LoaderPass) else event.stack)[
                -1:
            ]


def _try_without(
    suspects: Sequence[_Suspect],
    symptom: Difference,
    start: Callable[[Sequence[_Suspect], int], LiveRun],
    run: Run,
) -> None:
    """Revert the likeliest edits in NEW, until one proves to cause the difference.

    Reverting half of a harmless rewrite would change the run too. So neighbouring lines are
    reverted together, and one by one only once the group has proved to be a cause.
    """
    # A change of the inputs may show as one of the loss.
    latest = max(symptom.order, replace(symptom, cause=Cause.FORWARD).order)
    for apart in (2 * changes.CONTEXT, 0):
        groups = [
            g for g in _groups(suspects, apart) if g[0].likelihood is not _Likelihood.COSMETIC
        ]
        suspects = []
        for first in range(0, min(len(groups), _MOST_TRIALS), _TRIALS_AT_ONCE):
            if suspects or len(groups) == 1:
                suspects = suspects or groups[0]
                break
            batch = groups[first : first + _TRIALS_AT_ONCE]
            for group, trial in [(group, start(group, apart)) for group in batch]:
                if trial.run.trace.steps < symptom.step or len(trial.run.ranks) != len(run.ranks):
                    continue
                effect = judge_ranks(run, trial.run, symptom.step, exact=False)
                is_guilty = effect is not None and effect.order <= latest
                is_cleared = effect is None and first_divergence(run, trial.run) is None
                for suspect in group:
                    suspect.proofs += is_guilty - is_cleared
                suspects = suspects or (group if is_guilty else [])


def _start_without(
    group: Sequence[_Suspect], apart: int, patch: Patch, job: Job, steps: int, runner: Runner
) -> LiveRun:
    """The neighbours that had not run by the difference are reverted too."""
    file, hunks = group[0].file, group[0].file.hunks
    block = next(
        near for near in changes.neighbours(file.changes, apart) if group[0].change in near
    )
    added = {line for change in block for line in change.added}
    removed = {line for change in block for line in change.removed}
    touched = [h for h in hunks if added & set(h.lines.added) or removed & set(h.lines.removed)]
    files = patch.files(patch.without(touched or hunks))
    return LiveRun(watched(replace(job, files=files, max_steps=steps)), runner)


def _groups(suspects: Sequence[_Suspect], apart: int) -> list[list[_Suspect]]:
    """Neighbouring suspects. The likeliest leads each group, and the groups are in its order."""
    groups = []
    for file in dict.fromkeys(suspect.file for suspect in suspects):
        by_change = {suspect.change: suspect for suspect in suspects if suspect.file is file}
        in_order = [change for change in file.changes if change in by_change]
        for group in changes.neighbours(in_order, apart):
            groups.append(sorted((by_change[change] for change in group), key=_order))
    return sorted(groups, key=lambda group: _order(group[0]))


def _order(suspect: _Suspect) -> tuple[int, int, int]:
    return -suspect.proofs, suspect.likelihood, suspect.later


def _edits(suspects: Sequence[_Suspect], root: Path) -> Iterator[Edit]:
    """Changes whose contexts touch make one edit, as the two ends of a short move do."""
    in_libraries = 0
    for group in _groups(suspects, 2 * changes.CONTEXT):
        file, members = group[0].file, {suspect.change for suspect in group}
        in_libraries += file.is_library
        if not file.is_library or in_libraries <= _MOST_LIBRARY_EDITS:
            in_order = [change for change in file.changes if change in members]
            yield changes.present(root, file, in_order, group[0].line, changes.CONTEXT)


def _run_up_to(
    symptom: Difference,
    showing: tuple[type[Event], int] | None,
    side: Side,
    wanted: set[Witness],
    runner: Runner,
    library_frames: tuple[str, ...] = (),
) -> Trace:
    """Run a side as far as the difference, if there is anything to learn from that."""
    if not isinstance(side, Live) or not (wanted or library_frames):
        return Trace()
    layers_at = symptom.step if symptom.layer else None
    job = replace(
        side.job,
        witnesses=tuple(sorted(wanted)),
        witness_until=WHOLE_RUN if showing is None else (showing[0].__name__, showing[1]),
        max_steps=min(symptom.step + 1, side.job.max_steps or symptom.step + 1),
        compile=False,  # a witness would break the graph
        watch=replace(side.job.watch, layers_at=layers_at, library_frames=library_frames),
    )
    return runner.submit(job).result()


def _same_stack(
    symptom: Difference, showing: tuple[type[Event], int] | None, again: Trace
) -> Stack:
    """Where the difference shows in a run whose stacks hold more frames."""
    if symptom.cause is Cause.CRASH:
        return again.outcome.stack
    if showing is None or symptom.cause is Cause.EVALUATION:
        return ()
    kind, number = showing
    alike = _rank_of(symptom, Run(again)).of(kind)
    return alike[number - 1].stack if len(alike) >= number else ()


def _rank_of(symptom: Difference, run: Run) -> Run:
    return run.ranks[min((*symptom.ranks, 0)[0], len(run.ranks) - 1)]


def _showing(other: Run, run: Run, symptom: Difference) -> tuple[type[Event], int] | None:
    """The event of `run` by which the symptom had shown, as its kind and its count.

    None stands for the end of the run.
    """
    run, other = _rank_of(symptom, run), _rank_of(symptom, other)
    steps = [each.steps[max(symptom.step - 1, 0) :][:1] for each in (other, run)]
    if symptom.cause in _IN_TRAINING and all(steps):
        event: Event | None = _first_to_differ(steps[0][0], steps[1][0], symptom)
    else:
        event = _reporting(run, symptom)
    if event is None:
        return None
    return type(event), next(n for n, e in enumerate(run.of(type(event)), 1) if e is event)


def _first_to_differ(other: Step, step: Step, symptom: Difference) -> Event:
    """Edits that ran after this call cannot have caused the difference."""
    cause = symptom.cause
    if cause is Cause.FORWARD or symptom.detail == TARGETS:
        losses = ([e for e in s.events if isinstance(e, events.Loss)] for s in (other, step))
        before, after = ([loss for loss in side if loss.consumed] for side in losses)
        if [(a.function, a.rows) for a in before] == [(b.function, b.rows) for b in after]:
            for a, b in zip(before, after, strict=True):
                if a.targets != b.targets or gap(a.value, b.value) > rounding_of(step.forwards):
                    return b
    elif cause in (Cause.INITIAL_WEIGHTS, Cause.BATCH) and step.forwards:
        return step.forwards[-1]
    if cause in (Cause.GRADIENT, Cause.LR, Cause.UPDATE) or not step.backwards:
        return step.updates[-1]
    return step.backwards[-1]


def _reporting(run: Run, symptom: Difference) -> Event | None:
    """The last event of the symptom's step that comes from its line."""
    if symptom.new_site is None or symptom.cause is Cause.CRASH:
        return None
    found = [event for event in run.trace.events if event.step == symptom.step]
    indices = [i for i, event in enumerate(found) if innermost(event.stack) == symptom.new_site]
    if not indices or symptom.cause is not Cause.EVALUATION:
        return found[indices[-1]] if indices else None
    # An evaluation goes on after its last forward pass, until it is reported or training resumes.
    ends = (events.Forward, events.Printed, events.LoggedScalar, events.Checkpoint)
    return next((event for event in found[indices[-1] + 1 :] if isinstance(event, ends)), None)
