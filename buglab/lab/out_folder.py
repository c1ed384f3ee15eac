"""Claiming the output folder before any training."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from buglab.errors import UsageError

if sys.platform != "win32":
    import fcntl

_LOCK = ".lock"


@contextlib.contextmanager
def claimed(out: Path) -> Iterator[None]:
    """The system drops the lock however the process ends, so it never goes stale."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        probe = out / f"{_LOCK}.test"
        lock = (out / _LOCK).open("ab")
    except OSError as error:
        reason = "it is a file" if out.is_file() else error.strerror
        raise UsageError(f"cannot write to --out {out}: {reason}") from None
    with lock:
        try:
            if sys.platform != "win32":
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            probe.write_bytes(b"\n")
            probe.unlink()
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {out}; wait, or give another --out"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to --out {out}: {error.strerror}") from None
        yield
