"""How much memory jobs use, and how much they may."""

import contextlib
from pathlib import Path

import psutil

from buglab.execution import processes

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
