"""How much memory jobs use, and how much they may."""

import contextlib
import mmap
import sys
from pathlib import Path

import psutil

from buglab.execution import processes

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Budget:
    """A job may take what the others leave free. Once they collide, it must fit in its share."""

    def __init__(self, workers: int, part_of_machine: float) -> None:
        self._total = int(0.9 * part_of_machine * _available())
        self._share = self._total // workers
        self._used: dict[object, int] = {}

    def limit_for(self, job: object, used: int) -> int:
        self._used[job] = used
        return max(self._share, self._total - (sum(list(self._used.values())) - used))

    def release(self, job: object) -> None:
        self._used.pop(job, None)


def resident_bytes(pid: int) -> int:
    # Asked many times a second, and psutil would first read other files to identify the process.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm", "rb", buffering=0) as pages:
        return int(pages.read(256).split()[1]) * mmap.PAGESIZE
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def descendants_bytes(pid: int, *, exact_above: int) -> int | None:
    """What loader workers and the like hold of their own; None if it is surely below the bound.

    A forked process counts its parent's pages as resident, and telling them apart is slow.
    """
    family = processes.descendants(pid) if processes.may_have_children(pid) else []
    if sum(resident_bytes(process.pid) for process in family) <= exact_above:
        return None
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def own_peak_bytes() -> int:
    # On Linux, `getrusage` also counts the program that this one replaced.
    with contextlib.suppress(OSError, IndexError), open("/proc/self/status", "rb") as status:
        return int(status.read().split(b"VmHWM:")[1].split()[0]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _available() -> int:
    available = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(path).read_text()))
    return available
