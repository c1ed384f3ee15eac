"""Copies a project to a Ray node, and translates paths to the copy and back.

The copy of /a/b is BASE/a/b. So relative paths still work, and removing BASE from the trace gives
the user's own paths back.
"""

import collections
import dataclasses
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from buglab.analysis.wording import some_of
from buglab.errors import UsageError
from buglab.execution import processes
from buglab.execution.job import Job
from buglab.execution.target import PACKAGE_FOLDER, Project, Target
from buglab.trace.events import Checkpoint, Printed, Warned
from buglab.trace.model import Trace

DEFAULT_LIMIT_MIB = 256
LIMIT_SWITCH = "BUGLAB_RAY_LIMIT_MIB"
_LEFT_OUT = {"__pycache__", "node_modules", "site-packages", "dist-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclasses.dataclass(frozen=True)
class Shipment:
    run: str  # names the folder of one run's copies on a node
    name: str  # of this project's copy in that folder
    packed: Any  # Ray's reference to what `pack` returned; a node fetches it only once
    note: str = ""  # on what was left out


def folder_to_ship(target: Target) -> Path:
    if target.function is not None:
        raise UsageError(f"{target.label} is a function, and only scripts and modules run on Ray")
    # The reference loops need nothing from the checkout that holds them.
    is_built_in = target.file.is_relative_to(PACKAGE_FOLDER)
    return target.file.parent if is_built_in else target.project.scope


def pack(folder: Path, wanted: Sequence[Path] = ()) -> tuple[bytes, str]:
    """Returns the archive, and a note on the ignored files that are not `wanted` and stay here."""
    withheld: list[Path] = []
    limit, sizes = _limit_mib(), collections.Counter[str]()
    packed = io.BytesIO()
    try:
        paths = []
        for path in _contents(folder, _ignored_by_git(folder), wanted, withheld):
            paths.append(path)
            size = path.stat().st_size if path.is_file() else 0
            top = path.name if path == folder else path.relative_to(folder).parts[0]
            sizes[top] += tarfile.BLOCKSIZE + size
            if sizes.total() > limit * 2**20:
                raise UsageError(
                    f"{folder} holds more than the {limit} MiB that buglab ships to Ray, much of "
                    f"it in {sizes.most_common(1)[0][0]}; move large data to storage that the "
                    f"nodes share, or raise {LIMIT_SWITCH}"
                )
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for path in paths:
                name = str(path.relative_to(path.anchor))
                if path.is_symlink() and (link := _link(path, folder)):
                    entry = tarfile.TarInfo(name)
                    entry.type, entry.linkname = tarfile.SYMTYPE, link
                    archive.addfile(entry)
                else:
                    archive.add(path, name, recursive=False)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename} to ship it: {error.strerror}") from None
    note = (
        f"what Git ignores was not copied to Ray: {some_of(map(os.path.relpath, withheld))}; list "
        "what the script needs as `ship` under [tool.buglab] in pyproject.toml"
        if withheld
        else ""
    )
    return packed.getvalue(), note


def unpack(packed: bytes, base: Path) -> None:
    """Extract the project into `base`. Several workers of one node may do this at once."""
    base.parent.mkdir(mode=0o700, exist_ok=True)
    staged = tempfile.mkdtemp(dir=base.parent)
    try:
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            # `pack` made it, and its links may lead to shared storage.
            archive.extraction_filter = lambda entry, _: entry
            archive.extractall(staged)
        os.rename(staged, base)
    except OSError:
        if not base.exists():
            raise
    finally:
        processes.remove_folder(staged)


def with_import_path(job: Job) -> Job:
    """Add the project folders that PYTHONPATH or an editable install makes importable here."""
    project = job.target.project
    inside = [
        str(path)
        for entry in (*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path[1:])
        if entry and (path := Path(entry).resolve()).is_relative_to(project.root)
    ]
    if any((project.root / name).exists() for name in ("pyproject.toml", "setup.py")):
        inside += [str(project.root), str(project.root / "src")]
    path_there = tuple(dict.fromkeys(inside))
    return dataclasses.replace(job, target=dataclasses.replace(job.target, import_path=path_there))


def relocate(job: Job, base: Path) -> Job:
    def moved(path: str | Path) -> Path:
        return Path(f"{base}{path}")

    def moved_argument(text: str) -> str:
        option, equals, value = ("", "", text) if text.startswith("/") else text.partition("=")
        is_shipped = value.startswith("/") and Path(value).is_relative_to(target.project.scope)
        return f"{option}{equals}{base}{value}" if is_shipped else text

    target = job.target
    there = dataclasses.replace(
        target,
        label=moved_argument(target.label),
        file=moved(target.file),
        project=Project(moved(target.project.root), moved(target.project.scope)),
        cwd=moved(target.cwd),
        args=tuple(map(moved_argument, target.args)),
        import_path=tuple(str(moved(entry)) for entry in target.import_path),
    )
    there.cwd.mkdir(parents=True, exist_ok=True)
    return dataclasses.replace(job, target=there)


def restore_paths(trace: Trace, job: Job, base: Path) -> None:
    for rank in trace.ranks:
        rank.setup = dataclasses.replace(
            job.setup, rank=rank.setup.rank, world_size=len(trace.ranks)
        )
        rank.files = {name: text.replace(str(base), "") for name, text in rank.files.items()}
        texts = (event for event in rank.events if isinstance(event, Printed | Warned | Checkpoint))
        record: Any
        for record in (rank, rank.outcome, *texts):
            for field in dataclasses.fields(record):
                if isinstance(value := getattr(record, field.name), str):
                    setattr(record, field.name, value.replace(str(base), ""))


def _limit_mib() -> int:
    text = os.environ.get(LIMIT_SWITCH) or str(DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        raise UsageError(f"{LIMIT_SWITCH} is {text!r}; it must be a whole number")
    return int(text)


def _ignored_by_git(folder: Path) -> set[Path]:
    """Ignored files often hold secrets. A folder that is ignored whole is listed once."""
    tops = (folder, *folder.parents) if folder.is_dir() else ()
    if not any((top / ".git/config").exists() or (top / ".git").is_file() for top in tops):
        return set()

    def git(*words: str) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(["git", "-C", folder, *words], capture_output=True, check=False)
        except OSError as error:
            raise UsageError(f"cannot ship {folder}, since git does not start: {error}") from None

    # An installed package may lie in an ignored environment, and must still be shipped. There Git
    # lists the folder itself, or fails.
    listed = git("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if listed.returncode and git("check-ignore", "-q", ".").returncode:
        why = os.fsdecode(listed.stderr).strip()
        raise UsageError(f"cannot ship {folder}, since `git ls-files` fails: {why}")
    return {folder / os.fsdecode(name) for name in listed.stdout.split(b"\0")} - {folder}


def _contents(
    folder: Path, ignored: set[Path], wanted: Sequence[Path], withheld: list[Path]
) -> Iterator[Path]:
    if not folder.is_dir():
        yield folder  # an installed module that is a single file
        return
    for path in sorted(folder.iterdir()):
        if _is_left_out(path):
            continue
        is_wanted = any(path.is_relative_to(each) or each.is_relative_to(path) for each in wanted)
        if not is_wanted and not ignored.isdisjoint((path, *path.parents)):
            withheld.append(path)
            continue
        yield path
        if path.is_dir() and not path.is_symlink():
            nested = _ignored_by_git(path) if (path / ".git").exists() else set()  # a submodule
            yield from _contents(path, ignored | nested, wanted, withheld)


def _is_left_out(path: Path) -> bool:
    if path.is_symlink() or path.is_file():
        return path.name.startswith(".env")
    if not path.is_dir() or path.name.startswith(".") or path.name in _LEFT_OUT:
        return True
    return any((path / mark).exists() for mark in _ENVIRONMENT_MARKS)


def _link(path: Path, folder: Path) -> str | None:
    """Where a symlink's copy should point. None for an outside file, which is copied instead."""
    end = Path(os.path.realpath(path))
    if end.is_relative_to(folder):
        return os.path.relpath(end, path.parent)
    return None if end.is_file() else str(end)
