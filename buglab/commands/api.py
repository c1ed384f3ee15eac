"""The public functions."""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path

from buglab.commands.check import check_target
from buglab.commands.details import Severity
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.commands.record import record_target
from buglab.commands.results import CheckResult, DiffResult, RecordResult
from buglab.commands.targets import resolve
from buglab.execution.runner import Runner
from buglab.experiment.options import RunOptions

# Set by the pytest fixture, so that torch is imported once for all the tests.
shared_runner: ContextVar[Runner | None] = ContextVar("shared_runner", default=None)


def check(
    target: str | os.PathLike[str] | Callable[[], object],
    *,
    args: Sequence[str] = (),
    steps: int | None = None,
    timeout: float | None = None,
    ignore: Sequence[str] = (),
    fail_on: Severity = "warning",
    resume_args: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    compile: bool = False,
    threads: int | None = None,
    device: str | None = None,
    nproc: int | None = None,
    short: bool = False,
    as_gpu: bool = False,
    fix: bool = False,
    diff: bool = False,
) -> CheckResult:
    """Run a training loop once, in another process, and find its mistakes.

    `target` is the path of a script or notebook, "-m package.module", or a function that takes no
    arguments. `args` is a script's command line. The run stops after `steps` updates, and is given
    up after `timeout` seconds. `ignore` names rules to suppress. What the script gives to
    `torch.compile` runs eagerly, unless `compile` is set. `threads` sets torch's number of threads.
    As `device`, "cpu" hides the GPUs from the loop, and "cuda" gives it one. `nproc` starts that
    many ranks, as torchrun would; a loop that calls `mp.spawn` needs none. `short` shortens a long
    run, so that it soon evaluates and saves. `as_gpu` tells the loop that it has a GPU, and runs
    that path on the CPU.

    With `fail_on="error"`, a result that has only warnings is `clean`. `out` is a page to write.
    With `resume_args`, which may be empty, the loop is also started with these further arguments
    on one of its checkpoints, and must go on as the unbroken run did.

    With `diff`, edits that may mend the findings are tried, and the result has the proven ones as
    patches. With `fix` they are also written to the files, and the result is the mended script's.

    Raises UsageError for bad input, and CannotJudge if the loop fails, does no training, or times
    out before anything is found.
    """
    options = RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu)
    page = None if out is None else Path(out)
    return check_target(
        resolve(target, args),
        options,
        ignore=ignore,
        fail_on=fail_on,
        resume_args=resume_args,
        page=page,
        fix=fix,
        diff=diff,
        runner=shared_runner.get(),
    )


def diff(
    old: str | os.PathLike[str] | Callable[[], object],
    new: str | os.PathLike[str] | Callable[[], object] | None = None,
    *,
    args: Sequence[str] | None = None,
    old_args: Sequence[str] | None = None,
    new_args: Sequence[str] | None = None,
    against: str | None = None,
    steps: int | None = None,
    timeout: float | None = None,
    exact: bool = False,
    blame: bool = False,
    ignore: Sequence[str] = (),
    compile: bool = False,
    threads: int | None = None,
    device: str | None = None,
    nproc: int | None = None,
    short: bool = False,
    as_gpu: bool = False,
    old_nproc: int | None = None,
) -> DiffResult:
    """Say whether two versions of a loop train alike, and if not, where they diverge.

    Each side is a target as for `check`, or the path of a baseline, whose `args`, `steps`,
    `threads`, `device`, `nproc`, `short` and `as_gpu` then are the defaults.
    Two loops share the cores.
    `old_args` and `new_args` are added to one side's arguments, and `old_nproc` is OLD's number of
    ranks. With any of them, or with a git revision as `against`, one target stands for both sides.

    With `exact`, a difference at rounding level counts too. `ignore` names kinds of difference
    that do not count: "autocast", "printed", "checkpoint" or "memory".

    With `blame`, the edits are tried one at a time, and the result's `blame` has each that changes
    the run. That takes two loops, and no baseline.

    Raises UsageError for bad input, and CannotJudge if `old` fails or does not repeat, if neither
    side trains, or if the default `steps` end the runs before every edited line has run. A crash of
    `new` alone is a difference.
    """
    options = RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu)
    sides = resolve_sides(
        old,
        new,
        options,
        args=args,
        old_args=old_args,
        new_args=new_args,
        against=against,
        old_nproc=old_nproc,
    )
    return diff_sides(*sides, exact=exact, ignore=ignore, blame=blame, runner=shared_runner.get())


def record(
    target: str | os.PathLike[str] | Callable[[], object],
    out: str | os.PathLike[str],
    *,
    args: Sequence[str] = (),
    steps: int | None = None,
    timeout: float | None = None,
    compile: bool = False,
    threads: int | None = None,
    device: str | None = None,
    nproc: int | None = None,
    short: bool = False,
    as_gpu: bool = False,
) -> RecordResult:
    """Store a run in the file `out`, as a baseline for `diff`. The options are those of `check`.

    Raises UsageError for bad input, and CannotJudge if the loop fails, does no training or does
    not repeat. `out` is then left as it was.
    """
    options = RunOptions(steps, timeout, compile, threads, device, nproc, short, as_gpu)
    return record_target(resolve(target, args), Path(out), options, runner=shared_runner.get())
