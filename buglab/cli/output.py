"""What the command line prints: progress, results, and errors with their exit codes."""

import contextlib
import io
import os
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from buglab.analysis.wording import count
from buglab.errors import BuglabError, UsageError
from buglab.report.printable import printable

if TYPE_CHECKING:
    from buglab.commands.results import Result

FORMATS = ("text", "json", "github", "junit")
_SECONDS_BETWEEN_LINES = 20
OK, FOUND, BAD_USAGE, CANNOT_JUDGE = 0, 1, 2, 3
# As a shell reports the signals.
INTERRUPTED, PIPE_CLOSED = 130, 141


def run_guarded(command: Callable[[], int], format: str) -> int:
    _prepare_streams()
    try:
        code = _run(command, format)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except OSError as error:
        _discard_output()
        return _fail(f"cannot write the output: {error.strerror}", CANNOT_JUDGE, "text")
    return code


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the caller closed it
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _run(command: Callable[[], int], format: str) -> int:
    try:
        return command()
    except SystemExit as request:  # --help and --version
        return request.code if isinstance(request.code, int) else OK
    except BuglabError as error:
        code = BAD_USAGE if isinstance(error, UsageError) else CANNOT_JUDGE
        return _fail(str(error), code, format)
    except KeyboardInterrupt:
        return _fail("interrupted", INTERRUPTED, format)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(str(error), CANNOT_JUDGE, format)
    except Exception as error:
        # Python would exit with 1, which here means that the script has a mistake.
        traceback.print_exc()
        return _fail(f"buglab itself failed, with {error!r}", CANNOT_JUDGE, format)


def _fail(message: str, code: int, format: str) -> int:
    from buglab.commands.formats import render_error

    # GitHub reads commands from both streams, so there the message appears only escaped.
    if format != "github":
        print(render_error(message, code, "text"), file=sys.stderr)
    if format != "text" and format in FORMATS:
        print(render_error(message, code, format))
    return code


def _discard_output() -> None:
    """Drop what is left to print, so that Python does not fail to flush it at exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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


def print_result(result: "Result", format: str) -> None:
    from buglab.commands.formats import render

    print(render(result, format))


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_aside(line: str, format: str) -> None:
    """Print a line that goes with the result, but must stay out of a JSON document."""
    print(printable(line), file=sys.stderr if format == "json" else sys.stdout)
