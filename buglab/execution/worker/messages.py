"""Leaving files in a job's folder for its other processes, whatever a script has patched."""

import os
from pathlib import Path
from typing import NoReturn

from buglab.execution import protocol
from buglab.execution.isolation import real as unredirected

exit_now = os._exit  # a worker replaces the one in `os`


def mark(path: Path) -> None:
    unredirected.FileIO(path, "w").close()


def publish(path: Path, text: str) -> None:
    """Write a file that may be read as soon as it exists."""
    unfinished = path.with_suffix(f".{os.getpid()}")
    with unredirected.open_file(unfinished, "w", encoding="utf-8") as file:
        file.write(text)
    unredirected.rename(unfinished, path)


def refuse(job_folder: Path, why: str) -> NoReturn:
    """End the job as unsupported, from any of its processes."""
    publish(job_folder / protocol.UNSUPPORTED_FILE, why)
    exit_now(1)
