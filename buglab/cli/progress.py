"""What a command says beside its result: progress, and remarks."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator

from buglab.analysis.wording import count
from buglab.report.printable import printable

_SECONDS_BETWEEN_LINES = 20


@contextlib.contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, or an occasional line where that is no terminal."""
    if not sys.stderr.isatty():
        yield _now_and_then(lambda done, known: f"{done} of {known} {unit} done")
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


def _now_and_then(line: Callable[..., str]) -> Callable[..., None]:
    last = time.monotonic()

    def show(*counts: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(line(*counts), file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[Callable[[int], None]]:
    """Tell a person at a terminal what is taking time.

    Gives a function that adds the number of updates so far, which a log gets now and then.
    """

    def status(updates: int) -> str:
        so_far = f" {count(updates, 'update')}" if updates else ""
        return printable(f"running {what} ...{so_far}")

    if not sys.stderr.isatty():
        yield _now_and_then(status)
        return
    width = shutil.get_terminal_size().columns - 1

    def show(updates: int) -> None:
        print(f"\r{status(updates):{width}.{width}}", end="\r", file=sys.stderr, flush=True)

    show(0)
    try:
        yield show
    finally:
        print("\r" + " " * width, end="\r", file=sys.stderr, flush=True)


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_aside(line: str, format: str) -> None:
    """Print a line that goes with the result, but must stay out of a JSON document."""
    print(printable(line), file=sys.stderr if format == "json" else sys.stdout)
