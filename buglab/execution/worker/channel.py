"""The named pipes between two jobs in lockstep, in their runner's scratch folder.

There is one for each rank of the follower. Each job's first process holds them all open, so that
either sees the other's end. Whichever process trains then opens those that it needs.
"""

import contextlib
import fcntl
import os
import sys
from io import BufferedIOBase
from pathlib import Path

from buglab.trace.watch import Lockstep

_PIPE_BYTES = 2**20


def meet(scratch: Path, role: Lockstep) -> None:
    """Wait for the other job. Call it before the script starts, which may fail or hang."""
    for seat in range(role.seats):
        with contextlib.suppress(FileExistsError):
            os.mkfifo(_path(scratch, role, seat), 0o600)
        pipe = _open(scratch, role, seat, 0)
        if sys.platform == "linux":
            with contextlib.suppress(PermissionError):  # the default size is only slower
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def connect(scratch: Path, role: Lockstep, rank: int) -> list[BufferedIOBase]:
    """Open a rank's pipes, but for any whose follower has ended."""
    seats = range(role.seats * (rank == 0)) if role.leads and role.from_first else [rank]
    pipes = []
    for seat in seats:
        with contextlib.suppress(OSError):
            pipes.append(_open(scratch, role, seat, os.O_NONBLOCK))
    return pipes


def _path(scratch: Path, role: Lockstep, seat: int) -> Path:
    return scratch / f"lockstep-{role.channel}-{seat}"


def _open(scratch: Path, role: Lockstep, seat: int, flags: int) -> BufferedIOBase:
    flags |= os.O_WRONLY if role.leads else os.O_RDONLY
    descriptor = os.open(_path(scratch, role, seat), flags)
    os.set_blocking(descriptor, True)
    pipe: BufferedIOBase = (
        os.fdopen(descriptor, "wb") if role.leads else os.fdopen(descriptor, "rb")
    )
    # A loader's worker that kept it open would hide this job's end from the other.
    os.register_at_fork(after_in_child=pipe.close)
    return pipe
