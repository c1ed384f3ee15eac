"""Running jobs on this machine, several at a time."""

import collections
import contextlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, Self

import psutil

from buglab.errors import CannotJudge, UsageError
from buglab.execution import devices, launchers
from buglab.execution.job import JOB_FILE, OUTPUT_FILE, Job
from buglab.execution.supervision import Cancelled, supervise
from buglab.trace.model import Trace


class Runner(Protocol):
    def submit(self, job: Job) -> Future[Trace]: ...


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class LocalRunner:
    """Use it in a `with` block: leaving the block ends every process that it started."""

    def __init__(self, workers: int | None = None) -> None:
        if sys.platform == "win32":
            raise UsageError("buglab cannot protect a script's files on Windows; run it in WSL")
        self.workers = workers or usable_cores()
        self._start_method = _start_method()
        try:
            self._scratch = Path(tempfile.mkdtemp(prefix="buglab-")).resolve()
        except OSError as error:
            raise CannotJudge(f"cannot make a temporary folder: {error}") from None
        self._threads = ThreadPoolExecutor(self.workers, "buglab-job")
        self._cancelled = threading.Event()
        self._lock = threading.Lock()
        self._fork_launcher: launchers.ForkLauncher | None = None
        self._gpu_load: collections.Counter[str] = collections.Counter()
        self._memory_share = int(0.9 * psutil.virtual_memory().available / self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._cancelled.set()
        if self._fork_launcher is not None:
            self._fork_launcher.close()
        self._threads.shutdown(cancel_futures=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def submit(self, job: Job) -> Future[Trace]:
        """The future fails only for a fault of the machine. The script's fate is in the trace."""
        return self._threads.submit(self._run, job)

    def run(self, job: Job) -> Trace:
        return self.submit(job).result()

    def _run(self, job: Job) -> Trace:
        try:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
        except OSError as error:
            raise CannotJudge(f"cannot make a job's folder: {error}") from None
        try:
            with self._visible_gpus(job) as visibility:
                running = self._start(job, folder, _environment() | visibility)
                limit = job.memory_limit or self._memory_share
                return supervise(job, folder, running, limit, self._cancelled)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _start(self, job: Job, folder: Path, environment: dict[str, str]) -> launchers.Running:
        may_use_gpu = job.device != "cpu" and devices.may_have_gpu()
        try:
            (folder / JOB_FILE).write_bytes(pickle.dumps((job, environment, may_use_gpu)))
        except OSError as error:
            raise CannotJudge(f"cannot write to {self._scratch}: {error.strerror}") from None
        with self._lock:
            if self._cancelled.is_set():
                raise Cancelled
            # Nothing promises that importing torch leaves CUDA untouched, so GPU jobs never fork.
            if may_use_gpu or self._start_method == "spawn":
                return launchers.spawn(folder, environment, folder / OUTPUT_FILE)
            if self._fork_launcher is None:
                hidden = environment | {"CUDA_VISIBLE_DEVICES": ""}
                self._fork_launcher = launchers.ForkLauncher(self._scratch, hidden)
        return self._fork_launcher.start(folder)

    @contextlib.contextmanager
    def _visible_gpus(self, job: Job) -> Iterator[dict[str, str]]:
        if job.device != "cuda":
            yield {"CUDA_VISIBLE_DEVICES": ""} if job.device == "cpu" else {}
            return
        gpus = devices.list_gpus()
        if not gpus.found:
            raise UsageError(gpus.why_none)
        # A mutant must meet the same kind of hardware as its reference.
        alike = [gpu.visible_as for gpu in gpus.found if gpu.name == gpus.found[0].name]
        with self._lock:
            chosen = min(alike, key=self._gpu_load.__getitem__)
            self._gpu_load[chosen] += 1
        try:
            yield {"CUDA_VISIBLE_DEVICES": chosen}
        finally:
            with self._lock:
                self._gpu_load[chosen] -= 1


def _start_method() -> str:
    method = os.environ.get("BUGLAB_START_METHOD") or (
        "fork" if sys.platform == "linux" else "spawn"
    )
    if method not in ("fork", "spawn"):
        raise UsageError(f"BUGLAB_START_METHOD is {method!r}; it must be fork or spawn")
    return method


def _environment() -> dict[str, str]:
    # The order of a set of strings must be the same in every run, and no window may open.
    return {"PYTHONHASHSEED": "0", **os.environ, "MPLBACKEND": "agg", "PYTHONIOENCODING": "utf-8"}
