"""Writing a file that the user named, without losing what was there."""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from buglab.errors import UsageError


def require_writable(path: Path) -> None:
    """For use before a run, so that a mistyped path does not waste it."""
    with _as_usage_error(path):
        if path.exists() and not path.is_file():
            kind = "a directory" if path.is_dir() else "not a regular file"
            raise UsageError(f"cannot write {path}: it is {kind}")
        folder = next(each for each in Path(os.path.realpath(path)).parents if each.exists())
        tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` if the block succeeds."""
    real = Path(os.path.realpath(path))
    unfinished = real.with_name(f".buglab-{uuid.uuid4().hex}{real.suffix}")
    with _as_usage_error(path):
        real.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield unfinished
            unfinished.replace(real)
        finally:
            unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def _as_usage_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
