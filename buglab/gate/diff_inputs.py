"""The two things that a diff compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from buglab.analysis.run import Run
from buglab.errors import UsageError
from buglab.execution.job import Job
from buglab.execution.target import Target
from buglab.experiment import scrub
from buglab.experiment.options import RunOptions
from buglab.gate.revision import read_revision
from buglab.gate.targets import Named, baseline_path, resolve, script_arguments
from buglab.trace import storage


@dataclass(frozen=True)
class Live:
    """A side that has yet to run."""

    label: str
    job: Job
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recorded:
    """A side that comes from a baseline."""

    label: str
    run: Run


Side: TypeAlias = Live | Recorded


def pair(
    old: Named, new: Named, args: Sequence[str] | None, options: RunOptions
) -> tuple[Side, Side]:
    """`args` and `options.steps` default to a baseline's, if either side is one."""
    stored = [_recorded(baseline_path(named)) for named in (old, new)]
    if all(stored) and (args is not None or options.steps is not None):
        raise UsageError("both sides are baselines, so there is no script to take steps or args")
    return (
        stored[0] or _live(old, args, options, stored[1]),
        stored[1] or _live(new, args, options, stored[0]),
    )


def against(name: str, target: Target, options: RunOptions) -> tuple[Side, Side]:
    revision, job = read_revision(name, target), options.job(target)
    old = Live(
        f"{target.label} at {name}", replace(job, files=revision.files), tuple(revision.notes)
    )
    return old, Live(target.label, job)


def _recorded(path: Path | None) -> Recorded | None:
    if path is None:
        return None
    trace = storage.load(path)
    if not trace.outcome.completed:
        raise UsageError(f"{path} holds a run that failed; record it again")
    return Recorded(str(path), Run(trace))


def _live(
    named: Named, args: Sequence[str] | None, options: RunOptions, other: Recorded | None
) -> Live:
    target = resolve(named, script_arguments(args or ()))
    if other is None:
        return Live(target.label, options.job(target))
    setup, notes = other.run.trace.setup, []
    recorded_args = scrub.stored_args(other.run.trace, target)
    if args is None and target.function is None:
        target = replace(target, args=recorded_args)
    if recorded_args:
        used = "also used here" if target.args == recorded_args else "not those used here"
        notes.append(f"{other.label} was recorded with arguments, {used}: {' '.join(setup.args)}")
    elif target.args:
        notes.append(f"{other.label} was recorded with no arguments, unlike this run")
    job = replace(
        options.job(target),
        max_steps=options.steps or setup.max_steps,
        seed=setup.seed,
        threads=setup.threads,
    )
    return Live(target.label, job, tuple(notes))
