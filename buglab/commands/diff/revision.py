"""Reading a git revision without touching the work tree or the index."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.job import Link
from buglab.execution.target import Target, check_syntax

_ABSENT, _LINK, _SUBMODULE = "000000", "120000", "160000"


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
