"""A line that tells a person at a terminal what is taking time."""

import contextlib
import shutil
import sys
from collections.abc import Iterator

from buglab.report.printable import printable


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    line = printable(f"running {what} ...")[: shutil.get_terminal_size().columns - 1]
    print(line, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r" + " " * (len(line) + len("^C")), end="\r", file=sys.stderr, flush=True)
