"""Works out the two sides of a diff, OLD and NEW: a script, a git revision of it, or a baseline."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from buglab.analysis.endings import stood_in
from buglab.analysis.run import Run
from buglab.analysis.wording import count
from buglab.commands.targets import (
    FUNCTIONS_TAKE_NO_ARGS,
    Named,
    baseline_path,
    resolve,
    script_arguments,
)
from buglab.errors import UsageError
from buglab.execution.defaults import DEFAULT_STEPS, MAX_RANKS
from buglab.execution.job import Job, Link
from buglab.execution.target import Target, check_syntax
from buglab.experiment import scrub
from buglab.experiment.options import RunOptions, require_count
from buglab.trace import storage

_ABSENT, _LINK, _SUBMODULE = "000000", "120000", "160000"


@dataclass(frozen=True)
class Live:
    """A side that has yet to run."""

    label: str
    job: Job
    notes: tuple[str, ...] = ()
    has_default_cap: bool = False  # the user did not choose the job's `max_steps`


@dataclass(frozen=True)
class Recorded:
    """A side that comes from a baseline."""

    label: str
    run: Run


Side: TypeAlias = Live | Recorded


def resolve_sides(
    old: Named,
    new: Named | None,
    options: RunOptions,
    *,
    args: Sequence[str] | None = None,
    old_args: Sequence[str] | None = None,
    new_args: Sequence[str] | None = None,
    against: str | None = None,
    old_nproc: int | None = None,
) -> tuple[Side, Side]:
    """Resolve OLD and NEW. One script stands for both with a revision, or a side's own options.

    `args` and the options, but for the time-out, default to a baseline's, if either side is one.
    """
    if against is not None and new is None:
        before, after = _against(against, resolve(old, args or ()), options)
    elif against is None and (new, old_args, new_args, old_nproc) != (None,) * 4:
        before, after = _pair(old, old if new is None else new, args, options)
    else:
        raise wrong_sides([old] if new is None else [old, new])
    before, after = _with_args(before, old_args), _with_args(after, new_args)
    if isinstance(after, Live) and options.steps is None and after.job.max_steps == DEFAULT_STEPS:
        after = replace(after, has_default_cap=True)
    if old_nproc is None:
        return before, after
    if isinstance(before, Recorded):
        raise UsageError(f"{before.label} is a baseline, so its number of ranks cannot be set")
    require_count("old_nproc", old_nproc, MAX_RANKS)
    before = replace(before, job=replace(before.job, nproc=old_nproc, as_rank=True))
    return _with_size(before), _with_size(after)


def _with_size(side: Side) -> Side:
    if isinstance(side, Recorded) or side.job.setup.nproc is None:
        return side
    return replace(side, label=f"{side.label} on {count(side.job.nproc, 'rank')}")


def wrong_sides(given: Sequence[Named]) -> UsageError:
    return UsageError(
        "diff takes OLD and NEW, or one script with --against, --old-args, --new-args or "
        "--old-nproc, but got " + (", ".join(map(str, given)) or "no script")
    )


def _pair(
    old: Named, new: Named, args: Sequence[str] | None, options: RunOptions
) -> tuple[Side, Side]:
    stored = [_recorded(baseline_path(named)) for named in (old, new)]
    if all(stored) and (args is not None or options.steps is not None or options.compile):
        raise UsageError(
            "both sides are baselines, so there is no script to take steps or args, or to compile"
        )
    if all(stored) and (options.threads or options.device or options.nproc):
        raise UsageError(
            "both sides are baselines, so there is no script for threads, ranks or a device"
        )
    _require_same_flags([side for side in stored if side], options)
    return (
        stored[0] or _live(old, args, options, stored[1]),
        stored[1] or _live(new, args, options, stored[0]),
    )


def _require_same_flags(baselines: Sequence[Recorded], options: RunOptions) -> None:
    """These flags change what a script does, so both sides must have them, or neither."""
    for flag, name in (("--short", "short"), ("--as-gpu", "as_gpu")):
        without = [side for side in baselines if not getattr(side.run.trace.setup, name)]
        if without and (getattr(options, name) or len(without) < len(baselines)):
            raise UsageError(
                f"{without[0].label} was recorded without {flag}, so it cannot be compared with "
                f"a run that has it; record it again with {flag}"
            )


def _against(name: str, target: Target, options: RunOptions) -> tuple[Side, Side]:
    revision, job = read_revision(name, target), options.paired_job(target)
    old = replace(job, files=revision.files)
    if target.module is None and target.function is None:  # the script's path may hold a link
        old = replace(old, target=replace(target, file=old.resolve(target.cwd / target.label)))
    return Live(f"{target.label} at {name}", old, tuple(revision.notes)), Live(target.label, job)


def _with_args(side: Side, added: Sequence[str] | None) -> Side:
    if not (words := script_arguments(added or ())):
        return side
    if isinstance(side, Recorded):
        raise UsageError(f"{side.label} is a baseline, so no arguments can be added to it")
    target = side.job.target
    if target.function is not None:
        raise UsageError(FUNCTIONS_TAKE_NO_ARGS)
    job = replace(side.job, target=replace(target, args=(*target.args, *words)))
    return replace(side, label=f"{side.label} {shlex.join(words)}", job=job)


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
        return Live(target.label, options.paired_job(target))
    setup, notes = other.run.trace.setup, []
    recorded_args = scrub.stored_args(other.run.trace, target)
    if args is None and target.function is None:
        target = replace(target, args=recorded_args)
    if recorded_args:
        used = "also used here" if target.args == recorded_args else "not those used here"
        notes.append(f"{other.label} was recorded with arguments, {used}: {' '.join(setup.args)}")
    elif target.args:
        notes.append(f"{other.label} was recorded with no arguments, unlike this run")
    options = replace(
        options,
        device=options.device or ("cpu" if stood_in(other.run.trace) else setup.device),
        nproc=options.nproc or setup.nproc,
        short=setup.short,
        as_gpu=setup.as_gpu,
    )
    job = replace(
        options.job(target, threads=setup.threads),
        max_steps=options.steps or setup.max_steps,
        seed=setup.seed,
        compile=options.compile or setup.compile,
    )
    return Live(target.label, job, tuple(notes))


@dataclass
class Revision:
    files: dict[str, bytes | None] = field(default_factory=dict)  # as `Job.files` takes them
    notes: list[str] = field(default_factory=list)


def read_revision(name: str, target: Target) -> Revision:
    outside = f"--against needs a git repository, and {target.label} is not in one"
    top = Path(_line(target.file.parent, outside, "rev-parse", "--show-toplevel")).resolve()
    unknown = f"--against: {name!r} is not a revision of {top}; a shallow clone may lack it"
    commit = _line(top, unknown, "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{}}")
    script, root = target.file.relative_to(top).as_posix(), target.project.root
    revision = Revision()
    files = dict(_old_files(top, commit, revision.notes))
    failure = f"git cannot list the files of {name}"
    is_new = not _git(top, failure, "--literal-pathspecs", "ls-tree", commit, "--", script)
    # A script that a link now points to may be new, since OLD follows the old link.
    if is_new and target.file in files and not os.path.islink(target.label):
        raise UsageError(f"{script} does not exist in {name}")
    if (source := files.get(target.file)) is not None and not isinstance(source, Link):
        check_syntax(source, f"{name}:{script}")
    # A file that is hidden must go before a folder of the same name is made.
    for path in sorted(files, key=lambda path: files[path] is not None):
        revision.files[os.path.relpath(path, root)] = files[path]
    if is_new and target.file not in files:
        revision.notes.append(f"{script} is untracked, so both runs used the same version of it")
    if not revision.files:
        revision.notes.append(f"no tracked file differs from {name}")
    return revision


def _old_files(top: Path, commit: str, notes: list[str]) -> Iterator[tuple[Path, bytes | None]]:
    """What `commit` holds at each path where the work tree differs, inside submodules too."""
    for old_mode, new_mode, old_object, file in _changes(top, commit):
        path, failure = top / file, f"cannot read {file} from {commit}"
        if old_mode in (_SUBMODULE, _ABSENT) and _SUBMODULE in (old_mode, new_mode):
            if not (path / ".git").exists():
                notes.append(f"the submodule {file} has changed and is not checked out")
                continue
            if old_mode == _ABSENT:
                old_object = _line(path, failure, "hash-object", "-t", "tree", "--stdin")
            lacking = f"the submodule {file} lacks {old_object}, its old commit; fetch it there"
            _git(path, lacking, "cat-file", "-e", old_object)
            yield from _old_files(path, old_object, notes)
        elif old_mode == _SUBMODULE:
            notes.append(f"{file} was a submodule, and its old files cannot be read")
        elif old_mode == _ABSENT:
            yield path, None
        elif old_mode == _LINK:
            yield path, Link(_git(top, failure, "cat-file", "blob", old_object))
        else:
            yield path, _git(top, failure, "cat-file", "--filters", f"{commit}:{file}")


def _changes(top: Path, commit: str) -> Iterator[tuple[str, str, str, str]]:
    """For each changed path: its old mode, its new mode, its old object and its name."""
    failure = "git cannot list the changed files"
    index = top / _line(top, failure, "rev-parse", "--git-path", "index")
    options = "--raw", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=untracked"
    # `git diff` rewrites the index as it goes, so it gets a copy.
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, "index")
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(index, copy)
        listing = _git(top, failure, "diff", *options, commit, "--", index=copy)
    parts = os.fsdecode(listing).split("\0")
    for details, file in zip(parts[::2], parts[1::2], strict=False):
        old_mode, new_mode, old_object = details.lstrip(":").split()[:3]
        yield old_mode, new_mode, old_object, file


def _line(folder: Path, failure: str, *words: str) -> str:
    return os.fsdecode(_git(folder, failure, *words)).removesuffix("\n")


def _git(folder: Path, failure: str, *words: str, index: str | None = None) -> bytes:
    # A hook sets these two, relative to a folder other than this one.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    environment["GIT_OPTIONAL_LOCKS"] = "0"  # or looking into a submodule rewrites its index
    if index is not None:
        environment["GIT_INDEX_FILE"] = index
    try:
        done = subprocess.run(
            ["git", *words],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise UsageError(f"--against needs git, which cannot be run: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"{failure} (git: {said.removeprefix('fatal: ')})" if said else failure)
    return done.stdout
