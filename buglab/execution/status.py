"""How the processes of one job communicate: through one status log in the job's folder.

The runner, the server, the worker, its ranks and the script's subprocesses all append to that log
and read it. Only bulk data and two fast-changing counters have files of their own.

The network guard loads this module into any Python from 3.8 on, so it uses only the standard
library.
"""

from __future__ import annotations

import contextlib
import enum
import json
import mmap
import os
import signal
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

JOB_FILE = "job"  # the pickled job, its `Determinism` and its `Plan`
# Each rank has these files too, in a folder of its own.
OUTPUT_FILE = "output"
FAULT_FILE = "fault"  # Python's stack at a crash or a hang in native code
TRACE_FILE = "trace"
UPDATES_COUNTER = "updates"
WAITING_COUNTER = "waiting"  # for how many ticks a rank has been waiting in a collective
_COUNTER_BYTES = 8

# Tells a worker to write its trace and exit. It is not SIGUSR1, because scripts use that.
# Windows lacks it, and must still get as far as the runner's error message.
TIMEOUT_SIGNAL = getattr(signal, "SIGVTALRM", signal.SIGTERM)

# Held in an object, where neither the view nor a test's mocks can replace them.
_os = types.SimpleNamespace(
    open=os.open, pread=os.pread, write=os.write, fstat=os.fstat, close=os.close
)
exit_now = os._exit  # a worker replaces `os._exit`, so that it can write its trace first


class Topic(enum.Enum):
    """What an entry of the log is about. The comments say what its value is, if it has one."""

    CONFINED = enum.auto()  # the fields of a `Confinement`, and a descriptor of the real root
    NOTE = enum.auto()  # text for the user
    NO_GPU = enum.auto()  # the model has run, and the script has not touched a GPU
    TRAINED_UNSEEN = enum.auto()  # a process with no probe has trained
    ONLY_IN_VIEW = enum.auto()  # the replaced files of a diff, which subprocesses do not see
    WITNESSED = enum.auto()  # a witness that ran in a forked process, or in a test

    # These carry the folder of the worker or rank.
    STARTED = enum.auto()  # its script has begun, so its time counts
    ENDING = enum.auto()  # its script is over, and it is writing its trace
    ENDED = enum.auto()  # with the rank's outcome status, and its exit code if it left no trace
    # These carry the folder of a launch of ranks.
    STOP = enum.auto()  # every rank must write its trace now
    RELEASE = enum.auto()  # every rank may exit

    # The network guard's state.
    ALLOWED = enum.auto()  # the `reachable` setting, and the pid of the job's first process
    TRAINING = enum.auto()  # training has begun
    HOSTS_CLOSED = enum.auto()  # no unreadable connection may be opened
    HOST_USED = enum.auto()  # the host and port of an unreadable connection before training
    LISTENING = enum.auto()  # the port of a server that the job has started
    UPLOADED = enum.auto()  # a URL that the job has written or deleted
    REPO_CREATED = enum.auto()  # a Hub repository
    COMMITTED = enum.auto()  # a file in a Hub repository

    # Each of these ends the attempt, whatever the script does next.
    REFUSED_WRITE = enum.auto()  # the path
    REFUSED_SEND = enum.auto()  # the error message
    NEEDS_VIEW = enum.auto()  # overlays cannot do what the script asks
    UNSUPPORTED = enum.auto()  # why buglab cannot run the script in this way


_FATAL = (Topic.REFUSED_WRITE, Topic.REFUSED_SEND, Topic.NEEDS_VIEW, Topic.UNSUPPORTED)


class Status:
    """A job's log: one line of JSON for each entry, appended by a single system call.

    It takes no lock, so signal handlers and forked processes can use it.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder, self.file = Path(folder), f"{folder}/status"
        self._parsed: tuple[int, dict[str, list[Any]]] = 0, {}

    def add(self, topic: Topic, value: object = None) -> None:
        file = _os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            _os.write(file, f"{entry(topic, value)}\n".encode())
        finally:
            _os.close(file)

    def add_once(self, topic: Topic, value: object = None) -> None:
        if value not in self.values(topic):
            self.add(topic, value)

    def mark_process(self) -> None:
        """Keep the log open, which shows from outside that this process is watched."""
        _os.open(self.file, os.O_RDONLY | os.O_CREAT, 0o600)

    def abort(self, topic: Topic, value: object = None) -> NoReturn:
        """Add a fatal entry and exit. The supervisor then kills the job's other processes."""
        self.add(topic, value)
        exit_now(1)

    def values(self, topic: Topic) -> list[Any]:
        return self._read().get(topic.name, [])

    def first(self, topic: Topic) -> Any:
        return next(iter(self.values(topic)), None)

    def has(self, topic: Topic) -> bool:
        return topic.name in self._read()

    def has_for(self, topic: Topic, folder: Path) -> bool:
        return str(folder) in self.values(topic)

    def is_aborted(self) -> bool:
        entries = self._read()
        return any(topic.name in entries for topic in _FATAL)

    def notes(self) -> list[str]:
        return sorted(set(self.values(Topic.NOTE)))

    def rank_endings(self) -> dict[Path, tuple[str, int | None]]:
        return {Path(folder): (status, code) for folder, status, code in self.values(Topic.ENDED)}

    def _read(self) -> dict[str, list[Any]]:
        """Parse only the new lines, into a new table, since other threads may hold the old one."""
        offset, entries = self._parsed
        try:
            file = _os.open(self.file, os.O_RDONLY)
        except FileNotFoundError:
            return entries
        try:
            data = _os.pread(file, _os.fstat(file).st_size - offset, offset)
        finally:
            _os.close(file)
        if end := data.rfind(b"\n") + 1:
            entries = {name: list(values) for name, values in entries.items()}
            for line in data[:end].splitlines():
                with contextlib.suppress(ValueError):  # a full disk has cut the line short
                    name, value = json.loads(line)
                    entries.setdefault(name, []).append(value)
            self._parsed = offset + end, entries
        return entries


def entry(topic: Topic, value: object = None) -> str:
    return json.dumps([topic.name, value], default=os.fspath)


def counter(file: Path) -> Callable[[int], None]:
    """Return a function that publishes a count without making a system call."""
    with file.open("a+b") as opened:
        opened.truncate(_COUNTER_BYTES)
        shared = mmap.mmap(opened.fileno(), _COUNTER_BYTES)

    def publish(count: int) -> None:
        shared[:] = count.to_bytes(_COUNTER_BYTES, "big")

    return publish


def read_counter(file: Path) -> int:
    try:
        return int.from_bytes(file.read_bytes(), "big")
    except OSError:  # its process has not started
        return 0


def launch_folder(job_folder: Path, number: int) -> Path:
    """The folder of a set of ranks that start together. Each rank's is inside, by its number."""
    return job_folder / f"launch-{number}"


def rank_folders(job_folder: Path) -> list[list[Path]]:
    """The ranks' folders for each launch so far, in order."""
    launches = range(len(list(job_folder.glob("launch-*"))))
    found = (launch_folder(job_folder, number).glob("[0-9]*") for number in launches)
    return [sorted(folders, key=lambda folder: int(folder.name)) for folders in found]
