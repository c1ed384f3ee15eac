"""Writing buglab's own outputs, so that a failure or Ctrl-C leaves the old files whole."""

import contextlib
import os
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from buglab.errors import UsageError

_LOCK = ".lock"


def require_writable(path: Path) -> None:
    """Raise UsageError now, so that a mistyped path does not waste a run."""
    with _as_usage_error(path):
        _require_file(path)
        folder = next(each for each in Path(os.path.realpath(path)).parents if each.exists())
        tempfile.TemporaryFile(dir=folder).close()


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """Write the files atomically. None is replaced until all have been written."""
    unfinished: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            with _as_usage_error(path):
                _require_file(path)
                real = Path(os.path.realpath(path))
                real.parent.mkdir(parents=True, exist_ok=True)
                unfinished[real] = real.with_name(f".buglab-{uuid.uuid4().hex}")
                encoded = data.encode(errors="backslashreplace") if isinstance(data, str) else data
                unfinished[real].write_bytes(encoded)
        with _interrupt_deferred():
            for path, temporary in unfinished.items():
                with _as_usage_error(path):
                    os.replace(temporary, path)
    finally:
        for temporary in unfinished.values():
            with contextlib.suppress(OSError):
                temporary.unlink()


@contextlib.contextmanager
def locked_folder(out: Path) -> Iterator[None]:
    """Keep other runs out of `--out`. The system drops the lock however the process ends."""
    import fcntl  # not on Windows, where the runner's refusal must get its turn

    with contextlib.ExitStack() as held:
        try:
            out.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((out / _LOCK).open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with tempfile.TemporaryFile(dir=out, buffering=0) as trial:
                trial.write(b"\n")
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {out}; wait, or give another --out"
            ) from None
        except OSError as error:
            reason = "it is a file" if out.is_file() else error.strerror
            raise UsageError(f"cannot write to --out {out}: {reason}") from None
        yield


def _require_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise UsageError(f"cannot write {path}: it is {kind}")


@contextlib.contextmanager
def _as_usage_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)
