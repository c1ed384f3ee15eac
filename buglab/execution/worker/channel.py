"""The named pipe between two jobs in lockstep, in their runner's scratch folder."""

import contextlib
import fcntl
import os
import sys
from io import BufferedIOBase
from pathlib import Path

from buglab.trace.watch import Lockstep

_PIPE_BYTES = 2**20


def connect(scratch: Path, role: Lockstep, seat: str = "") -> BufferedIOBase:
    """Wait for the other job. Call it before the script starts, which may fail or hang.

    `seat` tells a job's processes apart: each meets the one in the same seat of the other job.
    """
    path = scratch / f"lockstep-{role.channel}{seat}"
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    pipe: BufferedIOBase = path.open("wb") if role.leads else path.open("rb")
    if role.leads:
        path.unlink()
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):  # the default size is only slower
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    # A loader's worker that kept it open would hide this job's end from the other.
    os.register_at_fork(after_in_child=pipe.close)
    return pipe
