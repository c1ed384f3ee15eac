"""What the write area adds to a job."""

import contextlib
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.tables import table, yes_or_no
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target

_TARGET_MS = 20
_LEVELS = ("python", "landlock", "overlay")


def measure(quick: bool) -> str:
    rounds, jobs = (1, 5) if quick else (3, 10)
    costs: dict[str, list[tuple[float, float]]] = {level: [] for level in _LEVELS}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        LocalRunner(1) as runner,
    ):
        Path("train.py").write_text("open('log.txt', 'w').write('done')\n")
        job = Job(script_target("train.py"))
        runner.run(job)
        for level in _LEVELS * rounds:
            with mock.patch.dict(os.environ, BUGLAB_ISOLATION=level):
                began, used = time.perf_counter(), _cpu_seconds()
                for _ in range(jobs):
                    assert runner.run(job).files == {"log.txt": "done"}
                costs[level].append((time.perf_counter() - began, _cpu_seconds() - used))
    medians = {
        level: [1000 * statistics.median(column) / jobs for column in zip(*pairs, strict=True)]
        for level, pairs in costs.items()
    }
    rows = []
    for level, (wall, cpu) in medians.items():
        added = cpu - medians["python"][1]
        rows.append(
            [level, *(f"{ms:.1f} ms" for ms in (wall, cpu, added)), yes_or_no(added <= _TARGET_MS)]
        )
    return table(
        "The write area",
        f"the median of {rounds} rounds of {jobs} jobs that write one file. CPU time is that of "
        "every process. `python` uses nothing of the kernel's.",
        ("BUGLAB_ISOLATION", "a job", "its CPU time", "added", f"at most {_TARGET_MS} ms"),
        rows,
    )


def _cpu_seconds() -> float:
    own = resource.getrusage(resource.RUSAGE_SELF)
    servers = psutil.Process().children(recursive=True)
    return own.ru_utime + own.ru_stime + sum(sum(server.cpu_times()[:4]) for server in servers)
