"""Decides when each job may start, and how much memory it may use.

A job starts once there is room for its ranks, its host memory and its share of a GPU. Its needs are
known from an earlier run of the same code, or else from a run of its unedited target.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from buglab.execution.job import Job
from buglab.trace.model import Trace

GPU_ROOM = 0.9  # the part of a GPU that is shared out; a variant may need more than its reference
# Jobs on one GPU slow each other down. This many still end well within a variant's time-out.
_MOST_ON_A_GPU = 4
_RANKS_FOR_EACH_WORKER = 2  # ranks spend much of their time waiting for one another


@dataclass(eq=False)
class Turn:
    """What one attempt at a job holds while it runs."""

    job: Job
    is_alone: bool  # no other job may start beside it
    ranks: int
    gpu: str | None = None
    gpu_share: float = 0.0
    expected_bytes: int = 0
    used_bytes: int = 0
    had_company: bool = False  # another job ran at the same time
    shared_gpu: bool = False


class Scheduler:
    """A job in lockstep never waits here, because its partner may be waiting for it already."""

    def __init__(self, workers: int, memory: int) -> None:
        self._workers, self._memory = workers, memory
        self._most_ranks = _RANKS_FOR_EACH_WORKER * workers
        self._queue = ThreadPoolExecutor(workers, "buglab-job")
        self._lockstep_queue = ThreadPoolExecutor(sys.maxsize, "buglab-lockstep")
        self._changed = threading.Condition()
        self._waiting: list[Turn] = []
        self._running: list[Turn] = []
        self._gpu_shares: dict[Hashable, float] = {}
        self._peaks: dict[Hashable, int] = {}

    def submit(self, job: Job, run: Callable[[], Trace]) -> Future[Trace]:
        """Call `run` in a thread, in order of submission. It takes a `turn` for each attempt."""
        queue = self._lockstep_queue if job.watch.lockstep else self._queue
        return queue.submit(contextvars.copy_context().run, run)

    def shut_down(self, *, wait: bool) -> None:
        self._queue.shutdown(wait, cancel_futures=True)
        self._lockstep_queue.shutdown(wait)

    @contextlib.contextmanager
    def turn(self, job: Job, gpus: Sequence[str], *, alone: bool = False) -> Iterator[Turn]:
        """Wait for room on the host, and on one of `gpus` if any are given."""
        turn = Turn(job, alone, 0 if job.watch.lockstep else min(job.nproc, self._most_ranks))
        with self._changed:
            self._waiting.append(turn)
            self._changed.wait_for(lambda: self._may_start(turn, gpus))
            self._waiting.remove(turn)
            for other in self._running:
                turn.had_company = other.had_company = True
                if turn.gpu is not None and turn.gpu == other.gpu:
                    turn.shared_gpu = other.shared_gpu = True
            self._running.append(turn)
            self._changed.notify_all()
        try:
            yield turn
        finally:
            with self._changed:
                self._running.remove(turn)
                self._changed.notify_all()

    def memory_limit(self, turn: Turn, used: int) -> int:
        """A job may use what the other jobs leave free, or an equal share if that is more."""
        with self._changed:
            turn.used_bytes = used
            others = sum(other.used_bytes for other in self._running if other is not turn)
        return max(self._memory // self._workers, self._memory - others)

    def leave_gpu(self, turn: Turn) -> None:
        """Free the GPU of a job that has turned out to compute on the CPU."""
        with self._changed:
            turn.gpu, turn.shared_gpu = None, True
            self._changed.notify_all()

    def learn(self, turn: Turn, trace: Trace) -> None:
        """Remember what a job needed. Its GPU's usage shows that only if it was alone there."""
        if not trace.outcome.completed:
            return
        with self._changed:
            own = _keys(turn.job)[0]
            self._peaks.setdefault(own, trace.peak_rss)
            if not (turn.shared_gpu and trace.gpu_share):
                self._gpu_shares.setdefault(own, trace.gpu_share)
            elif turn.gpu is not None:
                trace.gpu_share = turn.gpu_share

    def _may_start(self, turn: Turn, gpus: Sequence[str]) -> bool:
        """Give the turn the emptiest GPU, and say whether it fits beside the running jobs."""
        keys, running = _keys(turn.job), self._running
        turn.expected_bytes = next((self._peaks[key] for key in keys if key in self._peaks), 0)
        turn.gpu_share = next((self._gpu_shares[k] for k in keys if k in self._gpu_shares), 1.0)
        taken = {gpu: [other.gpu_share for other in running if other.gpu == gpu] for gpu in gpus}
        turn.gpu = min(gpus, key=lambda gpu: sum(taken[gpu]), default=None)
        if turn.job.watch.lockstep is not None:
            return True
        if turn.is_alone:
            return not running
        if any(other.is_alone for other in (*self._waiting, *running)):
            return False
        # Earlier jobs count too, or small jobs could overtake one of many ranks for ever.
        in_line = self._waiting[: self._waiting.index(turn) + 1]
        free_ranks = self._most_ranks - sum(other.ranks for other in running)
        fits_ranks = all(other.ranks <= free_ranks for other in in_line)
        shares = [share for share in taken.get(turn.gpu or "", ()) if share]
        has_room = len(shares) < _MOST_ON_A_GPU and turn.gpu_share + sum(shares) <= GPU_ROOM
        fits_gpu = has_room or not shares or not turn.gpu_share
        on_host = turn.expected_bytes + sum(other.expected_bytes for other in running)
        return fits_ranks and fits_gpu and (not running or on_host <= self._memory)


def _keys(job: Job) -> list[Hashable]:
    """The key for the job's own code, and then that for its unedited target."""
    return [(job.target, job.device, hash(frozenset(files.items()))) for files in (job.files, {})]
