"""Turning however a command ends into an exit code and a message."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable

from buglab.errors import BuglabError, UsageError
from buglab.gate.formats import FORMATS, render_error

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
    # GitHub reads commands from both streams, so there the message appears only escaped.
    if format != "github":
        print(render_error(message, code, "text"), file=sys.stderr)
    if format != "text" and format in FORMATS:
        print(render_error(message, code, format))
    return code


def _discard_output() -> None:
    """Or Python would complain when it flushes standard output on its way out."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
