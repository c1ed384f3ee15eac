"""Decides when each job may start, and how much memory it may use."""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from buglab.execution import processes
from buglab.execution.job import Job
from buglab.trace.model import Trace

GPU_ROOM = 0.9  # of a card. The rest is for a variant that needs a little more than its reference.
# Jobs on one card take turns on it. These few still end well within a variant's time-out.
MOST_ON_A_GPU = 4
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(eq=False)
class Turn:
    job: Job
    is_alone: bool  # nothing may start beside it
    gpu: str | None = None  # the card on which it holds room
    gpu_share: float = 0.0
    host_bytes: int = 0
    had_company: bool = False
    shared_gpu: bool = False


class Admission:
    def __init__(self, host_bytes: int) -> None:
        self._host_bytes = host_bytes
        self._changed = threading.Condition()
        self._running: list[Turn] = []
        self._waiting_to_be_alone = 0
        self._gpu_shares: dict[Hashable, float] = {}
        self._peaks: dict[Hashable, int] = {}

    @contextlib.contextmanager
    def turn(self, job: Job, gpus: Sequence[str], *, alone: bool = False) -> Iterator[Turn]:
        """Wait for room on the host, and on one of `gpus` if any are given."""
        turn = Turn(job, alone)
        with self._changed:
            self._waiting_to_be_alone += alone
            self._changed.wait_for(lambda: self._place(turn, gpus))
            self._waiting_to_be_alone -= alone
            for other in self._running:
                turn.had_company = other.had_company = True
                if turn.gpu is not None and turn.gpu == other.gpu:
                    turn.shared_gpu = other.shared_gpu = True
            self._running.append(turn)
        try:
            yield turn
        finally:
            with self._changed:
                self._running.remove(turn)
                self._changed.notify_all()

    def leave_gpu(self, turn: Turn) -> None:
        """The job has turned out to compute on the CPU."""
        with self._changed:
            turn.gpu, turn.shared_gpu = None, True
            self._changed.notify_all()

    def learn(self, turn: Turn, trace: Trace) -> None:
        """Remember what a job needed. A card's use says that only if the job had it to itself."""
        if not trace.outcome.completed:
            return
        with self._changed:
            own = _keys(turn.job)[0]
            self._peaks.setdefault(own, trace.peak_rss)
            if not (turn.shared_gpu and trace.gpu_share):
                self._gpu_shares.setdefault(own, trace.gpu_share)
            elif turn.gpu is not None:
                trace.gpu_share = turn.gpu_share

    def _place(self, turn: Turn, gpus: Sequence[str]) -> bool:
        """Choose the emptiest card, and say whether the job may start now."""
        keys, running = _keys(turn.job), self._running
        turn.host_bytes = next((self._peaks[key] for key in keys if key in self._peaks), 0)
        turn.gpu_share = next((self._gpu_shares[k] for k in keys if k in self._gpu_shares), 1.0)
        taken = {gpu: [other.gpu_share for other in running if other.gpu == gpu] for gpu in gpus}
        turn.gpu = min(gpus, key=lambda gpu: sum(taken[gpu]), default=None)
        shares = [share for share in taken.get(turn.gpu or "", ()) if share]
        if turn.job.watch.lockstep is not None:  # its partner may be waiting for it already
            return True
        if turn.is_alone:
            return not running
        if self._waiting_to_be_alone or any(other.is_alone for other in running):
            return False
        on_host = turn.host_bytes + sum(other.host_bytes for other in running)
        has_room = len(shares) < MOST_ON_A_GPU and turn.gpu_share + sum(shares) <= GPU_ROOM
        fits_gpu = has_room or not shares or not turn.gpu_share
        return fits_gpu and (not running or on_host <= self._host_bytes)


def _keys(job: Job) -> list[Hashable]:
    """The job's own code, then its target's."""
    return [(job.target, job.device, hash(frozenset(files.items()))) for files in (job.files, {})]


class MemoryBudget:
    """Limits each job to the memory that the others leave free, or an equal share if larger."""

    def __init__(self, workers: int, part_of_machine: float) -> None:
        self.total = int(0.9 * part_of_machine * _available())
        self._share = self.total // workers
        self._used: dict[object, int] = {}

    def limit_for(self, job: object, used: int) -> int:
        self._used[job] = used
        return max(self._share, self.total - (sum(list(self._used.values())) - used))

    def release(self, job: object) -> None:
        self._used.pop(job, None)


def resident_bytes(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def descendants_bytes(pid: int, *, exact_above: int) -> int:
    """The private memory of a job's subprocesses, or 0 if it is surely below `exact_above`.

    A forked process counts its parent's pages as resident, and telling them apart is slow.
    """
    family = processes.descendants(pid) if processes.may_have_children(pid) else []
    if sum(resident_bytes(process.pid) for process in family) <= exact_above:
        return 0
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def _available() -> int:
    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()))
    return available
