"""Adds a job's results to its trace: the files that it wrote, and what its function returned."""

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

from buglab.comparison.contents import columns_in, contents_of, folded, joined, table_in, unread
from buglab.comparison.settings import settings_in
from buglab.execution.isolation import real
from buglab.execution.isolation.paths import SHARED_MEMORY, files_in, is_within
from buglab.execution.network.policy import Policy
from buglab.execution.network.uploads import Uploads
from buglab.execution.status import JOB_FILE
from buglab.execution.worker import file_formats
from buglab.execution.worker.workspace import Workspace
from buglab.probe.observers.files import FileWriteObserver
from buglab.trace.model import (
    BRANCH,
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
_MOST_FILES, _FILES_IN_CROWDED_FOLDER = 1_000, 100
_LONGEST_CONFIGURATION = 2**18
_COMPILED = ("compiled", "extensions")  # compiler caches in the temporary folder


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
        """Only the last of a job's processes to end reads the files, since they all share them."""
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
            kept |= {
                url: contents for url, path in uploads if (contents := self._read(path)) is not None
            }
        gone = {
            path: contents for path, contents in self._deleted.items() if not os.path.exists(path)
        }
        found = {self._trace_name(path): contents for path, contents in (gone | kept).items()}
        trace.deleted = sorted(map(self._trace_name, gone))
        writes = {self._trace_name(path): write for path, write in self._writes.items()}
        trace.writes = {path: writes[path] for path in writes if path in found or not is_last}
        if is_last and self._observer:
            trace.writes |= {self._trace_name(path): self._writes[path] for path in early}
        if self._observer:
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
        """Whether this is the job's own result, and not a shared file such as a download."""
        if is_within(path, self._temporary):
            return not any(is_within(path, f"{self._temporary}/{name}") for name in _COMPILED)
        # Shared memory segments that native code makes are not the script's files.
        is_in_memory = is_within(path, SHARED_MEMORY) and path in self._writes
        folders = (*self._shared, *(() if is_in_memory else ("/dev", "/proc", "/sys")))
        is_bytecode = os.path.basename(os.path.dirname(path)) == "__pycache__"
        return not (is_bytecode or any(is_within(path, folder) for folder in folders))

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
        crowded = _crowded_folders(paths)
        for folder, inside in crowded.items() if self._observer else ():
            parts = [unread(self._chunks(path, path.removeprefix(folder))) for path in inside]
            found[f"{folder}/*"] = Contents(arrays={"": (joined(parts),)})
        for path in sorted(set(paths).difference(*crowded.values())):
            with contextlib.suppress(OSError):
                if file_formats.is_tensorboard_log(path):
                    for tag, value in file_formats.summaries_in(path) if self._observer else ():
                        logged[tag].append(value)
                elif (contents := self._read(path)) is not None:
                    found[path] = contents
        if logged:
            found[TENSORBOARD_LOGS] = replace(contents_of(logged), is_text=True)
        return found

    def _read(self, path: str) -> str | Contents | None:
        """Read one file. A large one is summarised at once, so that only one is in memory."""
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
        """A file's text, or only the new part if the script appended to it."""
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
        with (
            contextlib.suppress(OSError),
            real.FileIO(self._workspace.real_prefix + path) as original,
        ):
            size = os.fstat(original.fileno()).st_size
            chunks = iter(lambda: original.read(2**20), b"")
            if size < os.path.getsize(path) and all(copy.read(len(c)) == c for c in chunks):
                return size
        return 0

    def _reduced(self, path: str, text: str) -> Contents:
        text = text.replace(self._root, "<root>")
        return table_in(path, text) or columns_in(text)

    def _keep(self, found: Mapping[str, str | Contents], trace: Trace) -> None:
        """Store the files in the trace. Those that were written last keep the most detail."""
        characters = arrays = 0
        for path in sorted(found, key=lambda path: -trace.writes.get(path, Write(2**62)).step):
            contents = found[path]
            if isinstance(contents, str) and characters + len(contents) <= _MOST_TEXT:
                characters, trace.files[path] = characters + len(contents), contents
                continue
            contents = self._reduced(path, contents) if isinstance(contents, str) else contents
            arrays += sum(map(len, contents.arrays.values()))
            trace.contents[path] = contents if arrays <= _MOST_ARRAYS else folded(contents)

    def _trace_name(self, path: str) -> str:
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
            git = "git", "-C", self._root, "rev-parse", "HEAD", "--abbrev-ref", "HEAD"
            head = os.fsdecode(subprocess.check_output(git, stderr=subprocess.DEVNULL))
            yield from zip((COMMIT, BRANCH), head.split(), strict=False)


def _version(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns, os.stat(path).st_size
    return None


def _crowded_folders(paths: list[str]) -> dict[str, list[str]]:
    """If there are too many files to list, group them by the deepest folders that hold many."""
    crowded: dict[str, list[str]] = {}
    folders = {path: os.path.dirname(path) for path in paths}
    while len(folders) > _MOST_FILES:
        depth = max(folder.count("/") for folder in folders.values())
        sizes = Counter(folders.values())
        for path, folder in list(folders.items()):
            if folder.count("/") == depth and (
                sizes[folder] > _FILES_IN_CROWDED_FOLDER or depth == 1
            ):
                crowded.setdefault(folder, []).append(path)
                del folders[path]
            elif folder.count("/") == depth:
                folders[path] = os.path.dirname(folder)
    return crowded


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
