"""Decides which files a throw-away copy of the project holds, and which it only links to."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from buglab.execution.isolation.paths import MOST_DATA_BYTES, MOST_DATA_FILES, is_within
from buglab.execution.isolation.plan import make_writable
from buglab.execution.job import digest
from buglab.execution.settings import settings_for
from buglab.execution.target import Target
from buglab.lab.job_store import FOLDER
from buglab.suite.write_guard import CopyPaths

LARGE_FILE = 4 * 2**20
# Tests overwrite these most often, some with programs that the hook cannot guard.
_WEIGHTS, _MOST_WEIGHTS_BYTES = (".pt", ".pth", ".ckpt", ".safetensors", ".h5"), 512 * 2**20
_SOURCE = (".py", ".ipynb")
_SHARED_NAMES = (".git", ".hg", ".tox", ".nox", "node_modules", "site-packages", "dist-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")


@dataclass
class _Contents:
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    size: int = 0
    has_source: bool = False

    def add(self, other: "_Contents") -> None:
        self.folders += other.folders
        self.files += other.files
        self.links += other.links
        self.size += other.size
        self.has_source |= other.has_source

    @property
    def is_data(self) -> bool:
        entries = len(self.folders) + len(self.files) + len(self.links)
        return not self.has_source and (entries > MOST_DATA_FILES or self.size > MOST_DATA_BYTES)


class Layout:
    """The project is scanned once, and copied for each run. Folders above it hold only links."""

    def __init__(self, target: Target, out: Path) -> None:
        self._out = os.path.realpath(out)
        scope, cwd = target.project.scope, target.cwd.resolve()
        self._too_wide = {Path.home().resolve(), Path(tempfile.gettempdir()).resolve(), Path("/")}
        self.copied = [str(scope)]
        if not cwd.is_relative_to(scope) and cwd not in self._too_wide:
            self.copied.append(str(cwd))
        self.shared: list[str] = []
        self.writable = list(make_writable(settings_for(target), ()))
        self._ancestors = {str(f) for path in (scope, cwd) for f in (path, *path.parents)}
        self._weights_bytes = 0
        self._contents = self._survey("/")

    def build(self, paths: CopyPaths) -> None:
        tree = paths.tree
        for folder in self._contents.folders:
            os.makedirs(f"{tree}{folder}", exist_ok=True)
        for file in self._contents.files:
            # One that has gone, or that cannot be read, is of no use to the tests either.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                shutil.copy2(file, f"{tree}{file}")
        for link in self._contents.links:
            is_users_link = os.path.islink(link) and paths.in_copy(link) != f"{tree}{link}"
            os.symlink(paths.in_copy(link) if is_users_link else link, f"{tree}{link}")

    def fingerprint(self) -> str:
        """A hash that changes when any file that the tests could read does, apart from results."""
        facts = []
        for path in (*self._contents.files, *self._contents.links):
            is_result = is_within(path, self._out) and self._out not in self._ancestors
            if self._is_copied(path) and path not in self.shared and not is_result:
                with contextlib.suppress(OSError):
                    status = os.stat(path)
                    facts.append((path, status.st_size, status.st_mtime_ns))
        return digest(repr(sorted(facts)).encode())

    def _is_copied(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.copied)

    def _survey(self, folder: str) -> _Contents:
        if os.path.isfile(folder):  # an installed module that is in no package
            return _Contents(files=[folder], has_source=True)
        is_needed, is_copied = folder in self._ancestors, self._is_copied(folder)
        is_copied &= not (is_needed and self._is_in_environment(folder))
        contents = _Contents([folder])
        entries = _entries(folder)
        contents.has_source = is_needed or any(e.name.endswith(_SOURCE) for e in entries)
        for entry in entries:
            if entry.path in self._ancestors or entry.name in _CACHES:
                continue
            if is_copied:
                self._add(entry, contents)
            elif len(entries) <= MOST_DATA_FILES and not self._would_widen_project(entry):
                contents.links.append(entry.path)
            if contents.is_data:
                return _Contents(links=[folder])
        for path in sorted(self._ancestors - {folder}):
            if os.path.dirname(path) == folder:
                contents.add(self._survey(path))
        return contents

    def _add(self, entry: os.DirEntry[str], contents: _Contents) -> None:
        if entry.path == os.path.join(self._out, FOLDER):
            return
        if _is_shared(entry.path) or entry.path in self.writable:
            self.shared.append(entry.path)
            contents.links.append(entry.path)
        # A script that lies directly in a home directory does not make all of it a project.
        elif entry.is_dir(follow_symlinks=False) and Path(entry.path).parent not in self._too_wide:
            contents.add(self._survey(entry.path))
        elif entry.is_file(follow_symlinks=False):
            with contextlib.suppress(FileNotFoundError):
                self._add_file(entry.path, entry.stat().st_size, contents)
        else:
            contents.links.append(entry.path)

    def _add_file(self, path: str, size: int, contents: _Contents) -> None:
        if size <= LARGE_FILE or path.endswith(_SOURCE):
            contents.files.append(path)
            contents.size += size
        elif path.endswith(_WEIGHTS) and self._weights_bytes + size <= _MOST_WEIGHTS_BYTES:
            contents.files.append(path)
            self._weights_bytes += size
        else:
            contents.links.append(path)

    def _is_in_environment(self, folder: str) -> bool:
        """Whether the folder is in a venv under the working directory, as an installed one is."""
        if is_within(folder, self.copied[0]):
            return False
        if _is_shared(folder) and folder not in self.copied:
            self.shared.append(folder)
        return any(is_within(folder, shared) for shared in self.shared)

    def _would_widen_project(self, entry: os.DirEntry[str]) -> bool:
        # A home directory never counts as a project's root, but its copy would if it had these
        # files.
        is_mark = entry.name in (".git", "pyproject.toml", "setup.py")
        return is_mark and Path(entry.path).parent in self._too_wide


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def _is_shared(path: str) -> bool:
    return os.path.basename(path) in _SHARED_NAMES or any(
        os.path.exists(os.path.join(path, mark)) for mark in _ENVIRONMENT_MARKS
    )
