"""Putting what a job leaves behind into its trace: its files, and what its function returned."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from buglab.analysis.outputs.contents import (
    columns_in,
    contents_of,
    folded,
    joined,
    table_in,
    unread,
)
from buglab.analysis.outputs.settings import settings_in
from buglab.execution.isolation import real
from buglab.execution.isolation.paths import SHARED_MEMORY, files_in, is_within
from buglab.execution.network.policy import Policy
from buglab.execution.network.uploads import Uploads
from buglab.execution.status import (
    JOB_FILE,
)
from buglab.execution.worker import file_formats
from buglab.execution.worker.workspace import Workspace
from buglab.probe.observers.files import FileWriteObserver
from buglab.trace.model import (
    COMMIT,
    HOST,
    OTHER_OUTPUT,
    RETURNED,
    TEMPORARY,
    TENSORBOARD_LOGS,
    UNREAD,
    Contents,
    Trace,
    Write,
)

# Past these limits a trace has less detail, but still changes with every value.
_LONGEST_TEXT, _MOST_TEXT = 2**20, 4 * 2**20  # characters kept of one file, and of all
_LONGEST_PARSED = 64 * 2**20  # bytes; longer text is compared by its bytes
_MOST_ARRAYS = 20_000
_MOST_FILES, _CROWD = 1_000, 100
_LONGEST_CONFIGURATION = 2**18
_COMPILED = ("compiled", "extensions")  # in the temporary folder: see `compiler_switches`


class WrittenFiles:
    def __init__(self, workspace: Workspace, observer: FileWriteObserver | None) -> None:
        """Without an `observer`, only short texts and NumPy's arrays are read."""
        self._workspace, self._observer = workspace, observer
        self._root = os.path.realpath(workspace.job.target.project.root)
        self._temporary = os.path.realpath(tempfile.gettempdir())
        self._shared = workspace.plan.writable
        self._since = (workspace.folder / JOB_FILE).stat().st_mtime_ns
        self._writes = observer.writes if observer else {}
        self._early: dict[str, tuple[int, int] | None] | None = None
        self._deleted: dict[str, str | Contents] = {}
        if observer is not None:
            observer.before_deleting = self._before_deleting

    def before_first_pass(self) -> None:
        self._early = {path: _version(path) for path in self._paths()} if self._observer else {}

    def add_to(self, trace: Trace, output: str, returned: object, *, is_last: bool) -> None:
        """Only the job's process that ends last reads the files, which all of them share."""
        try:
            self._add_to(trace, output, returned, is_last)
        except Exception:
            trace.files[UNREAD] = ""  # or a comparison would pass without them
            raise

    def _add_to(self, trace: Trace, output: str, returned: object, is_last: bool) -> None:
        early = [path for path, was in (self._early or {}).items() if was == _version(path)]
        self._mark_early(early)
        kept = self._read_all(self._paths()) if is_last else {}
        if is_last and self._observer:
            uploads = Uploads(Policy(self._workspace.plan.folder)).files().items()
            kept |= {url: held for url, path in uploads if (held := self._read(path)) is not None}
        gone = {path: held for path, held in self._deleted.items() if not os.path.exists(path)}
        found = {self._portable(path): held for path, held in (gone | kept).items()}
        trace.deleted = sorted(map(self._portable, gone))
        writes = {self._portable(path): write for path, write in self._writes.items()}
        trace.writes = {path: writes[path] for path in writes if path in found or not is_last}
        if is_last and self._observer:
            trace.writes |= {self._portable(path): self._writes[path] for path in early}
        if self._observer and (found or writes):
            trace.settings = sorted(set(self._settings(trace)))
        if output.strip():
            found[OTHER_OUTPUT] = output
        if numbers := "\n".join(_numbers(returned, "result")):
            found[RETURNED] = numbers
        self._keep(found, trace)

    def _mark_early(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._writes[path] = replace(self._writes.get(path, Write()), is_early=True)

    def _paths(self) -> list[str]:
        paths = set(self._workspace.written())
        if self._observer:
            paths.update(files_in(self._temporary))
            paths.update(self._writes)  # a copy can keep the time of its original
        return sorted(path for path in paths if self._is_private(path) and os.path.isfile(path))

    def _is_private(self, path: str) -> bool:
        """Other jobs write to the same real file in a shared folder, such as a download cache."""
        if is_within(path, self._temporary):
            return not any(is_within(path, f"{self._temporary}/{name}") for name in _COMPILED)
        # Segments of shared memory, which native code makes, are no files of the script's.
        is_in_memory = is_within(path, SHARED_MEMORY) and path in self._writes
        places = (*self._shared, *(() if is_in_memory else ("/dev", "/proc", "/sys")))
        is_bytecode = os.path.basename(os.path.dirname(path)) == "__pycache__"
        return not (is_bytecode or any(is_within(path, place) for place in places))

    def _before_deleting(self, path: str) -> None:
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        paths = [
            each
            for each in (sorted(inside) or [path])
            if self._is_private(each) and os.path.isfile(each)
            if each not in self._workspace.replaced
            if each in self._writes or os.stat(each).st_mtime_ns >= self._since
        ]
        if self._early is None:
            self._mark_early(paths)
        self._deleted |= self._read_all(paths)
        for oldest in list(self._deleted)[:-_MOST_FILES]:
            del self._deleted[oldest]

    def _read_all(self, paths: list[str]) -> dict[str, str | Contents]:
        found: dict[str, str | Contents] = {}
        logged: dict[str, list[str]] = defaultdict(list)
        crowds = _crowds(paths)
        for folder, inside in crowds.items() if self._observer else ():
            parts = [unread(self._chunks(path, path.removeprefix(folder))) for path in inside]
            found[f"{folder}/*"] = Contents(arrays={"": (joined(parts),)})
        for path in sorted(set(paths).difference(*crowds.values())):
            with contextlib.suppress(OSError):
                if file_formats.is_tensorboard_log(path):
                    for tag, value in file_formats.summaries_in(path) if self._observer else ():
                        logged[tag].append(value)
                elif (held := self._read(path)) is not None:
                    found[path] = held
        if logged:
            found[TENSORBOARD_LOGS] = replace(contents_of(logged), is_text=True)
        return found

    def _read(self, path: str) -> str | Contents | None:
        """Large files are reduced at once, so that only one is in memory at a time."""
        text = self._text(path)
        if text is not None and len(text) <= _LONGEST_TEXT:
            return text
        if self._observer is None and not path.endswith((".npy", ".npz")):
            return None
        if text is not None:
            return self._reduced(path, text)
        locate = getattr(self._workspace.overlay, "for_reading", str)  # for native code
        return file_formats.read(locate(path)) or contents_of(unread(self._chunks(path)))

    def _chunks(self, path: str, name: str = "") -> Iterator[bytes]:
        yield os.fsencode(name)
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(2**20), b"")

    def _text(self, path: str) -> str | None:
        """A file's text, less what it held before if the script appended to it."""
        with open(path, "rb") as file, contextlib.suppress(UnicodeDecodeError):
            if b"\0" in (start := file.read(4096)) or start.startswith(b"\x80"):
                return None
            file.seek(self._appended_at(path, file))
            most = _LONGEST_PARSED if self._observer else 4 * _LONGEST_TEXT
            if len(data := file.read(most + 1)) <= most:
                return data.decode()
        return None

    def _appended_at(self, path: str, copy: Any) -> int:
        write = self._writes.get(path)
        if is_within(path, self._temporary) or (write is not None and not write.appends):
            return 0
        copy.seek(0)
        with contextlib.suppress(OSError), real.FileIO(self._workspace.beneath + path) as original:
            size = os.fstat(original.fileno()).st_size
            chunks = iter(lambda: original.read(2**20), b"")
            if size < os.path.getsize(path) and all(copy.read(len(c)) == c for c in chunks):
                return size
        return 0

    def _reduced(self, path: str, text: str) -> Contents:
        text = text.replace(self._root, "<root>")
        return table_in(path, text) or columns_in(text)

    def _keep(self, found: Mapping[str, str | Contents], trace: Trace) -> None:
        """The files that were written last keep the most detail."""
        characters = arrays = 0
        for path in sorted(found, key=lambda path: -trace.writes.get(path, Write(2**62)).step):
            held = found[path]
            if isinstance(held, str) and characters + len(held) <= _MOST_TEXT:
                characters, trace.files[path] = characters + len(held), held
                continue
            held = self._reduced(path, held) if isinstance(held, str) else held
            arrays += sum(map(len, held.arrays.values()))
            trace.contents[path] = held if arrays <= _MOST_ARRAYS else folded(held)

    def _portable(self, path: str) -> str:
        if is_within(path, self._temporary):
            return TEMPORARY + path.removeprefix(self._temporary)
        return os.path.relpath(path, self._root) if is_within(path, self._root) else path

    def _settings(self, trace: Trace) -> Iterator[tuple[str, str]]:
        names = (*trace.user_files, *trace.input_files)
        for path in {self._workspace.job.target.file, *(Path(self._root, name) for name in names)}:
            with contextlib.suppress(OSError, UnicodeDecodeError):
                if path.stat().st_size <= _LONGEST_CONFIGURATION:
                    yield from settings_in(path.read_text(encoding="utf-8"))
        yield HOST, socket.gethostname()
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            git = "git", "-C", self._root, "rev-parse", "HEAD"
            yield COMMIT, subprocess.check_output(git, stderr=subprocess.DEVNULL, text=True).strip()


def _version(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns, os.stat(path).st_size
    return None


def _crowds(paths: list[str]) -> dict[str, list[str]]:
    """Where there are too many files to list, the deepest folders that hold a crowd of them."""
    crowds: dict[str, list[str]] = {}
    folders = {path: os.path.dirname(path) for path in paths}
    while len(folders) > _MOST_FILES:
        depth = max(folder.count("/") for folder in folders.values())
        sizes = Counter(folders.values())
        for path, folder in list(folders.items()):
            if folder.count("/") == depth and (sizes[folder] > _CROWD or depth == 1):
                crowds.setdefault(folder, []).append(path)
                del folders[path]
            elif folder.count("/") == depth:
                folders[path] = os.path.dirname(folder)
    return crowds


def _numbers(value: Any, path: str) -> Iterator[str]:
    if hasattr(value, "tolist"):
        value = value.tolist() if len(getattr(value, "shape", ())) <= 1 else None
    if isinstance(value, int | float):
        # Six digits, like a metric that a person would print.
        yield f"{path} = {value:.6g}"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _numbers(item, f"{path}[{index}]")
