"""The two things that a diff compares."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from buglab.errors import UsageError
from buglab.execution.job import Job
from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment import scrub
from buglab.experiment.options import RunOptions
from buglab.gate.revision import read_revision
from buglab.gate.targets import Named, baseline_path, resolve, script_arguments
from buglab.trace import storage
from buglab.trace.model import Trace


@dataclass(frozen=True)
class Live:
    """A side that has yet to run."""

    label: str
    job: Job
    notes: tuple[str, ...] = ()

    def start(self, runner: Runner, *, fast_clock: bool = False) -> Future[Trace]:
        return runner.submit(replace(self.job, fast_clock=fast_clock))

    def finish(self, pending: Future[Trace]) -> Trace:
        trace = pending.result()
        scrub.make_portable(trace, self.job.target)
        return trace


@dataclass(frozen=True)
class Recorded:
    """A side that comes from a baseline."""

    label: str
    trace: Trace

    def start(self, runner: Runner) -> Future[Trace]:
        done: Future[Trace] = Future()
        done.set_result(self.trace)
        return done

    def finish(self, pending: Future[Trace]) -> Trace:
        return pending.result()


Side: TypeAlias = Live | Recorded


def pair(
    old: Named, new: Named, args: Sequence[str] | None, limits: RunOptions
) -> tuple[Side, Side]:
    """`args` and `limits.steps` default to a baseline's, if either side is one."""
    stored = [_recorded(baseline_path(named)) for named in (old, new)]
    if all(stored) and (args is not None or limits.steps is not None):
        raise UsageError("both sides are baselines, so there is no script to take steps or args")
    return (
        stored[0] or _live(old, args, limits, stored[1]),
        stored[1] or _live(new, args, limits, stored[0]),
    )


def against(name: str, target: Target, limits: RunOptions) -> tuple[Side, Side]:
    revision, job = read_revision(name, target), limits.job(target)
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
    return Recorded(str(path), trace)


def _live(
    named: Named, args: Sequence[str] | None, limits: RunOptions, other: Recorded | None
) -> Live:
    target = resolve(named, script_arguments(args or ()))
    if other is None:
        return Live(target.label, limits.job(target))
    setup, notes = other.trace.setup, []
    recorded_args = scrub.stored_args(other.trace, target)
    if args is None and target.function is None:
        target = replace(target, args=recorded_args)
    if recorded_args:
        used = "also used here" if target.args == recorded_args else "not those used here"
        notes.append(f"{other.label} was recorded with arguments, {used}: {' '.join(setup.args)}")
    elif target.args:
        notes.append(f"{other.label} was recorded with no arguments, unlike this run")
    job = replace(
        limits.job(target),
        max_steps=limits.steps or setup.max_steps,
        seed=setup.seed,
        threads=setup.threads,
    )
    return Live(target.label, job, tuple(notes))
