"""An exception as the script's author would have seen it, with none of buglab's frames."""

import contextlib
import traceback

from buglab.execution.project import ENGINE
from buglab.probe.recorder import WRAPPER_FILE
from buglab.trace.model import Outcome, Status
from buglab.trace.sites import Stack

# Python leaves its importer's frames out too, but not where buglab's loader stands among them.
_HIDDEN = (*ENGINE, WRAPPER_FILE, "<frozen importlib._bootstrap")


def outcome_of(error: BaseException, stack: Stack) -> Outcome:
    report = traceback.TracebackException.from_exception(error)
    waiting = [report]
    while waiting:
        link = waiting.pop()
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_HIDDEN)]
        waiting += filter(None, (link.__cause__, link.__context__, *(link.exceptions or ())))
    message = ""
    with contextlib.suppress(Exception):
        message = str(error)[:2000]
    status: Status = "exited" if isinstance(error, SystemExit) else "raised"
    return Outcome(status, type(error).__name__, message, "".join(report.format())[-8000:], stack)
