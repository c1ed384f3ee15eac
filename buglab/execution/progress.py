"""How many updates a running job has made, from its worker to whoever submitted it."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from buglab.execution.protocol import PROGRESS_FILE

_BYTES = 8
_listener: ContextVar[Callable[[int], None]] = ContextVar("progress", default=lambda _: None)


@contextlib.contextmanager
def reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """Local jobs submitted in this block call `listener` now and then, from another thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def counter(folder: Path, name: str = PROGRESS_FILE) -> Callable[[int], None]:
    """Make the worker's function that publishes the count, with no system call for each update."""
    with (folder / name).open("a+b") as file:
        file.truncate(_BYTES)
        shared = mmap.mmap(file.fileno(), _BYTES)

    def publish(updates: int) -> None:
        shared[:] = updates.to_bytes(_BYTES)

    return publish


def updates_made(folder: Path) -> int:
    return count_in(folder / PROGRESS_FILE)


def count_in(file: Path) -> int:
    try:
        return int.from_bytes(file.read_bytes())
    except OSError:  # the worker has not started
        return 0


def report(folder: Path) -> None:
    _listener.get()(updates_made(folder))
