"""How many cores there are, and how many threads a job may take of them."""

import os

import psutil


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def threads_for_each(jobs: int) -> int:
    """An equal share for jobs that run at once, and no more than a plain script would take."""
    cores = min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
    share = cores // (jobs * xdist_workers())
    return max(1, min(share, _count_in("OMP_NUM_THREADS") or share))


def xdist_workers() -> int:
    """How many of pytest-xdist's workers share this machine. 1 outside them."""
    return _count_in("PYTEST_XDIST_WORKER_COUNT") or 1


def _count_in(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
