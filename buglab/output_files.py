"""Writing buglab's outputs: over nothing but its own, and so that a failure leaves those whole."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
import zlib
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path

from buglab.errors import UsageError

RESULTS_NAME, PAGE_NAME = "results.json", "report.html"
_LOCK = ".lock"
_SIGNATURE_BYTES = 2**16


class Output(Enum):
    """Each kind of file that buglab writes, by how it has begun in every release."""

    PAGE = r"\s*<!doctype html>(?s:.*?)<title>[^<]* · buglab</title>"
    RESULTS = r'\{"format":\d+,"environment":\{'
    RESULTS_TABLE = r"loop,mutant,device,precision,verdict,looks,first_step,"
    SUMMARY = r"# buglab results\r?\n"
    VERDICTS = r"loop,mutant,device,precision,verdict(,catalogue)?\r?\n"
    ORDERINGS = r'\{"format":\d+,"orders":\d+,"run":'
    # On any line, so that a baseline that a merge has mangled can be recorded again.
    BASELINE = r'(?ms:.*^)\{"buglab":"trace"'
    # git and diff add more to these three lines: a command, dates, the function's name.
    PATCH = r'--- "?a/[^\t\n]+\n\+\+\+ "?b/[^\t\n]+\n@@ -\d+,\d+ \+\d+,\d+ @@\r?\n'
    JOB_MANIFEST = r'\{\s*"conditions": \{\s*"the arguments"'

    def describes(self, path: Path) -> bool:
        with _as_usage_error(path), path.open(encoding="utf-8-sig", errors="replace") as file:
            return bool(re.match(self.value, file.read(_SIGNATURE_BYTES)))


def lab_outputs(out: Path, *, with_results: bool = True) -> dict[Path, Output]:
    """The files that `run` and `report` leave in `out`."""
    return {
        **({out / RESULTS_NAME: Output.RESULTS} if with_results else {}),
        out / "results.csv": Output.RESULTS_TABLE,
        out / "summary.md": Output.SUMMARY,
        out / PAGE_NAME: Output.PAGE,
    }


def require_replaceable(outputs: Mapping[Path, Output]) -> None:
    """Raise UsageError unless each path can be written, with nothing of the user's lost.

    Call it before a run, so that a mistyped path does not waste one.
    """
    for path, kind in outputs.items():
        with _as_usage_error(path):
            _require_file(path)
            if path.exists() and path.stat().st_size and not kind.describes(path):
                raise UsageError(
                    f"{path} exists, and is not a {kind.name.lower().replace('_', ' ')} file that "
                    "buglab wrote; move it away, or choose another place"
                )
            folder = next(each for each in Path(os.path.realpath(path)).parents if each.exists())
            if not folder.is_dir():
                raise UsageError(f"cannot write in {os.path.relpath(folder)}: it is a file")
            tempfile.TemporaryFile(dir=folder).close()


def replace_outputs(contents: Mapping[Path, str | bytes]) -> None:
    """Write files that the user may edit, first keeping a copy of any that was edited.

    A table or a patch has no room for a checksum, so it goes into the microseconds of the file's
    modification time. Saving the file in any program changes that time.
    """
    for path, data in contents.items():
        keep_if_edited(path, _encoded(data))
    write_files(contents)
    for path in contents:
        with contextlib.suppress(OSError):  # then the next run keeps a needless copy
            stamp = int(path.stat().st_mtime - 1) * 10**9 + _checksum_ns(path.read_bytes())
            os.utime(path, ns=(stamp, stamp))


def keep_if_edited(path: Path, replacement: bytes = b"") -> None:
    """Copy the file to `kept-N.NAME`, unless it is as buglab wrote it or as Git has it."""
    with _as_usage_error(path):
        data = path.read_bytes() if path.is_file() else b""
        if data in (b"", replacement) or path.stat().st_mtime_ns % 10**9 == _checksum_ns(data):
            return
        with contextlib.suppress(FileNotFoundError):  # Git is not installed
            show = "git", "-C", path.parent, "show", f"HEAD:./{path.name}"
            if subprocess.run(show, capture_output=True).stdout == data:
                return
        names = (path.with_name(f"kept-{number}.{path.name}") for number in itertools.count(1))
        kept = shutil.copy2(path, next(name for name in names if not os.path.lexists(name)))
    print(f"buglab: {path} may have been edited, so it was kept as {kept}", file=sys.stderr)


def _encoded(data: str | bytes) -> bytes:
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data


def _checksum_ns(data: bytes) -> int:
    return zlib.crc32(data) % 10**6 * 1000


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
                unfinished[real].write_bytes(_encoded(data))
                if real.exists():
                    shutil.copymode(real, unfinished[real])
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
            raise UsageError(f"cannot write to --out {out}: {error.strerror}") from None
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
