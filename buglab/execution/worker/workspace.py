"""What the processes of a job share: its folder, its write area and its lockstep pipes."""

import contextlib
import fcntl
import os
import pickle
import sys
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

from buglab.execution import processes
from buglab.execution.isolation import installation
from buglab.execution.isolation.kernel import Confinement
from buglab.execution.isolation.plan import Plan
from buglab.execution.job import Job
from buglab.execution.status import JOB_FILE, Status, Topic
from buglab.execution.worker import carrying
from buglab.execution.worker.user_code import replace_files
from buglab.trace.watch import Lockstep

_entered: list["Workspace"] = []
_PIPE_BYTES = 2**20


class Workspace:
    """Creating one sends all of this process's later writes into the job's area."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.status = Status(folder)
        self.job: Job
        self.plan: Plan
        self.job, self.determinism, self.plan = pickle.loads((folder / JOB_FILE).read_bytes())
        confined, self._root = self.status.first(Topic.CONFINED)
        confinement = Confinement(**confined)
        self._is_overlaid = bool(confinement.covered)
        self.replaced: set[str] = set()
        self.worker_pid = os.getpid()
        sys.dont_write_bytecode = True
        self.overlay = installation.install(self.plan, confinement)
        processes.answer_terminal_size()
        _entered.append(self)

    def fill(self) -> None:
        """Put the job's replaced and carried files in place. Only the worker calls this."""
        job = self.job
        os.set_inheritable(self._root, False)
        os.chdir(job.target.cwd)
        if job.carry is not None and job.carry.after_step is None:
            carrying.unpack(job.carry.folder)
        self.replaced = replace_files(job)
        if job.watch.state and not self._is_overlaid:
            self.status.add(Topic.ONLY_IN_VIEW, sorted(self.replaced))

    @property
    def real_prefix(self) -> str:
        """The prefix that makes a path lead to the user's real file, beneath any overlay."""
        owner = "self" if os.getpid() == self.worker_pid else self.worker_pid
        return f"/proc/{owner}/fd/{self._root}" if self._is_overlaid else ""

    def written(self) -> dict[str, str]:
        return {k: v for k, v in self.overlay.written().items() if k not in self.replaced}

    def __reduce__(self) -> tuple[Callable[..., "Workspace"], tuple[object, ...]]:
        """Unpickling this in a new interpreter makes that process use the same area."""
        return _enter, (self.folder, self.replaced, self.worker_pid)


def _enter(folder: Path, replaced: set[str], worker_pid: int) -> Workspace:
    workspace = _entered[0] if _entered else Workspace(folder)
    workspace.replaced, workspace.worker_pid = replaced, worker_pid
    return workspace


def meet_lockstep_partner(scratch: Path, role: Lockstep) -> None:
    """Open the named pipes to the other job, one for each of the follower's ranks, and wait.

    Call this before the script starts. The worker holds all the pipes open, so that each job
    notices when the other ends, even if its script fails or hangs.
    """
    for rank in range(role.seats):
        with contextlib.suppress(FileExistsError):
            os.mkfifo(_pipe_path(scratch, role, rank), 0o600)
        pipe = _open_pipe(scratch, role, rank, 0)
        if sys.platform == "linux":
            with contextlib.suppress(PermissionError):  # the default size is only slower
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def open_lockstep_pipes(scratch: Path, role: Lockstep, rank: int) -> list[BufferedIOBase]:
    """Open the pipes that one rank uses, leaving out any whose follower has ended."""
    followers = range(role.seats * (rank == 0)) if role.leads and role.from_first else [rank]
    pipes = []
    for follower in followers:
        with contextlib.suppress(OSError):
            pipes.append(_open_pipe(scratch, role, follower, os.O_NONBLOCK))
    return pipes


def _pipe_path(scratch: Path, role: Lockstep, rank: int) -> Path:
    return scratch / f"lockstep-{role.channel}-{rank}"


def _open_pipe(scratch: Path, role: Lockstep, rank: int, flags: int) -> BufferedIOBase:
    flags |= os.O_WRONLY if role.leads else os.O_RDONLY
    descriptor = os.open(_pipe_path(scratch, role, rank), flags)
    os.set_blocking(descriptor, True)
    pipe: BufferedIOBase = (
        os.fdopen(descriptor, "wb") if role.leads else os.fdopen(descriptor, "rb")
    )
    # A loader's worker that kept it open would hide this job's end from the other.
    os.register_at_fork(after_in_child=pipe.close)
    return pipe
