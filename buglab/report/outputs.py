"""The four files that a lab run leaves."""

import contextlib
import os
import signal
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from buglab.errors import UsageError
from buglab.lab.results import Results
from buglab.report import results_file
from buglab.report.lab_page import lab_page
from buglab.report.markdown import summary_markdown
from buglab.report.tables import as_csv

PAGE_NAME = "report.html"


def write_outputs(results: Results, out: Path) -> Path:
    """Returns the path of the page."""
    replace_files(out, {results_file.FILE_NAME: results_file.dumps(results), **rendered(results)})
    return out / PAGE_NAME


def rendered(results: Results) -> dict[str, str]:
    """Everything that is derived from `results.json`, by file name."""
    return {
        "results.csv": as_csv(results),
        "summary.md": summary_markdown(results),
        PAGE_NAME: lab_page(results),
    }


def replace_files(folder: Path, texts: Mapping[str, str]) -> None:
    """No file is replaced until all have been written."""
    unfinished = {folder / name: folder / f".buglab-{uuid.uuid4().hex}" for name in texts}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for (path, temporary), text in zip(unfinished.items(), texts.values(), strict=True):
            if path.is_dir():
                raise UsageError(f"cannot write {path}: it is a directory")
            temporary.write_bytes(text.encode(errors="backslashreplace"))
        with _interrupt_deferred():
            for path, temporary in unfinished.items():
                os.replace(temporary, path)
    except OSError as error:
        raise UsageError(f"cannot write into {folder}: {error.strerror}") from None
    finally:
        for temporary in unfinished.values():
            with contextlib.suppress(OSError):
                temporary.unlink()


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
