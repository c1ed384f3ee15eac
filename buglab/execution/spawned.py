"""The start of a worker that is a fresh interpreter, for where forking is missing or unsafe."""

import os
import signal
import threading
from pathlib import Path


def serve(folder: str) -> None:
    lifeline = os.dup(0)
    threading.Thread(target=_die_with_parent, args=(lifeline,), daemon=True).start()
    from buglab.execution import worker

    worker.run_job(Path(folder))


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # the parent writes nothing, so this returns when it has gone
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
