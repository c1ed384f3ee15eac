"""What a command says beside its result: progress, and remarks."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from buglab.report.printable import printable

_SECONDS_BETWEEN_LINES = 20


@contextlib.contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, or an occasional line where that is no terminal."""
    if not sys.stderr.isatty():
        yield _lines(unit)
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(unit, total=None)
        yield lambda done, known: bar.update(task, completed=done, total=known)


def _lines(unit: str) -> Callable[[int, int], None]:
    last = time.monotonic()

    def show(done: int, known: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{done} of {known} {unit} done", file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Tell a person at a terminal what is taking time."""
    if not sys.stderr.isatty():
        yield
        return
    line = printable(f"running {what} ...")[: shutil.get_terminal_size().columns - 1]
    print(line, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r" + " " * (len(line) + len("^C")), end="\r", file=sys.stderr, flush=True)


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_aside(line: str, format: str) -> None:
    """Print a line that goes with the result, but must stay out of a JSON document."""
    print(printable(line), file=sys.stderr if format == "json" else sys.stdout)
