"""Reading a git revision without touching the work tree or the index."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from buglab.analysis.wording import some_of
from buglab.errors import UsageError
from buglab.execution.target import Target, check_syntax

_ABSENT = "000000"
_PLAIN_MODES = (_ABSENT, "100644", "100755")  # as opposed to links and submodules


@dataclass
class Revision:
    files: dict[str, bytes | None] = field(default_factory=dict)  # as `Job.files` takes them
    notes: list[str] = field(default_factory=list)


def read_revision(name: str, target: Target) -> Revision:
    outside = f"--against needs a git repository, and {target.label} is not in one"
    top = Path(_line(target.file.parent, outside, "rev-parse", "--show-toplevel")).resolve()
    unknown = f"--against: {name!r} is not a revision of {top}; a shallow clone may lack it"
    commit = _line(top, unknown, "rev-parse", "-q", "--verify", "--end-of-options", f"{name}^{{}}")
    script = target.file.relative_to(top).as_posix()
    revision, unserved = Revision(), []
    failure = f"git cannot list the files of {name}"
    is_new = not _git(top, failure, "--literal-pathspecs", "ls-tree", commit, "--", script)
    for old_mode, new_mode, file in _changes(top, commit):
        path = top / file
        if is_new and file == script:  # it may have been renamed, and have changed
            raise UsageError(f"{script} does not exist in {name}")
        if old_mode not in _PLAIN_MODES or new_mode not in _PLAIN_MODES or path.is_dir():
            unserved.append(file)
            continue
        contents = None
        if old_mode != _ABSENT:
            failure = f"cannot read {file} from {name}"
            contents = _git(top, failure, "cat-file", "--filters", f"{commit}:{file}")
        if contents is not None and path == target.file:
            check_syntax(contents, f"{name}:{file}")
        inside = path.is_relative_to(target.project.root)
        revision.files[str(path.relative_to(target.project.root) if inside else path)] = contents
    # A file that is hidden must go before a folder of the same name is made.
    revision.files = dict(sorted(revision.files.items(), key=lambda item: item[1] is not None))
    if is_new:
        revision.notes.append(f"{script} is untracked, so both runs used the same version of it")
    if unserved:
        named = some_of(unserved)
        revision.notes.append(
            f"both runs saw the work tree's version of these links, folders or submodules: {named}"
        )
    elif not revision.files:
        revision.notes.append(f"no tracked file differs from {name}")
    return revision


def _changes(top: Path, commit: str) -> Iterator[tuple[str, str, str]]:
    failure = "git cannot list the changed files"
    index = top / _line(top, failure, "rev-parse", "--git-path", "index")
    # `git diff` rewrites the index as it goes, so it gets a copy.
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, "index")
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(index, copy)
        listing = _git(
            top, failure, "diff", "--raw", "-z", "--no-renames", commit, "--", index=copy
        )
    parts = os.fsdecode(listing).split("\0")
    for details, file in zip(parts[::2], parts[1::2], strict=False):
        old_mode, new_mode = details.lstrip(":").split()[:2]
        yield old_mode, new_mode, file


def _line(folder: Path, failure: str, *words: str) -> str:
    return os.fsdecode(_git(folder, failure, *words)).removesuffix("\n")


def _git(folder: Path, failure: str, *words: str, index: str | None = None) -> bytes:
    # A hook sets these two, relative to a folder other than this one.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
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
