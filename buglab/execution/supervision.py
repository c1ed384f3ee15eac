"""Watching one worker's time and memory, and making a trace of however it ended."""

import contextlib
import os
import re
import shutil
import signal
import time
from pathlib import Path

from buglab.errors import CannotJudge
from buglab.execution import memory, native_stack
from buglab.execution.job import Job
from buglab.execution.launcher import Running, ServerLost
from buglab.execution.protocol import (
    ENDING_FILE,
    FAULT_FILE,
    OUTPUT_FILE,
    STARTED_FILE,
    TRACE_FILE,
    WIND_UP,
)
from buglab.trace import storage
from buglab.trace.model import Outcome, Trace

_POLL_SECONDS = 0.05
_POLLS_PER_SEARCH = 4  # finding a process's children means reading about every process
_START_UP_SECONDS = 600
_WIND_UP_SECONDS = 1.5
_WRITING_SECONDS = 120
_OUTPUT_TAIL = 6000
_MOST_OUTPUT = 2**30
_FULL_DISK_BYTES = 2**20
# As the system, `torch.save` and `numpy.save` report it. The last two give no errno.
_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
    r"|OSError: \d+ requested and \d+ written"
)


class Supervisor:
    def __init__(self, job: Job, folder: Path, running: Running, budget: memory.Budget) -> None:
        self._job, self._folder, self._running, self._budget = job, folder, running, budget
        self._forced: Outcome | None = None
        self._peak = self._descendants_bytes = 0
        self._deadline = time.monotonic() + _START_UP_SECONDS
        self._started: float | None = None

    def wait(self) -> Trace:
        polls = 0
        try:
            while not self._running.ended.wait(_POLL_SECONDS):
                polls += 1
                if (pid := self._running.pid) is not None:
                    self._check_memory(pid, search=polls % _POLLS_PER_SEARCH == 0)
                    self._check_output()
                    self._check_time(pid)
        finally:
            self._budget.release(self)
        if self._running.launch_error:
            raise ServerLost(self._running.launch_error)
        return self._trace()

    def _check_memory(self, pid: int, *, search: bool) -> None:
        own = memory.resident_bytes(pid)
        limit = self._budget.limit_for(self, own + self._descendants_bytes)
        limit = self._job.memory_limit or limit
        if search:
            self._descendants_bytes = memory.descendants_bytes(pid, exact_above=limit - own) or 0
        self._peak = max(self._peak, own + self._descendants_bytes)
        if own + self._descendants_bytes > limit:
            self._stop(_out_of_memory(limit))

    def _check_output(self) -> None:
        if _size(self._folder / OUTPUT_FILE) > _MOST_OUTPUT:
            self._stop(Outcome("died", message="was stopped after printing more than 1 GiB"))

    def _check_time(self, pid: int) -> None:
        now = time.monotonic()
        if self._started is None and self._has(STARTED_FILE):
            self._started, self._deadline = now, now + self._job.timeout
        if now <= self._deadline:
            return
        if self._started is None or self._has(ENDING_FILE):
            # The time that a trace takes to write is not the script's.
            if self._started is None or now > self._deadline + _WRITING_SECONDS:
                self._running.kill()
        elif self._forced is None:
            self._forced, self._deadline = self._timed_out(), now + _WIND_UP_SECONDS
            with contextlib.suppress(OSError):
                os.kill(pid, WIND_UP)
        else:
            self._running.kill()

    def _stop(self, outcome: Outcome) -> None:
        self._forced = self._forced or outcome
        self._running.kill()

    def _timed_out(self) -> Outcome:
        return Outcome("timeout", message=f"ran for more than {self._job.timeout:g} s")

    def _has(self, name: str) -> bool:
        return (self._folder / name).exists()

    def _trace(self) -> Trace:
        job, forced, output = self._job, self._forced, _tail(self._folder / OUTPUT_FILE)
        if self._has(TRACE_FILE):
            trace = storage.loads((self._folder / TRACE_FILE).read_text(encoding="ascii"))
        else:
            if forced is None and (self._has(ENDING_FILE) or not self._has(STARTED_FILE)):
                self._check_disk(output)
                cause = output.strip().rpartition("\n")[2] if self._running.code == 1 else ""
                cause = cause or f"its process {_describe_exit(self._running.code)}"
                raise CannotJudge(f"a job could not be run: {cause}")
            stack = native_stack.read(self._folder / FAULT_FILE, job)
            died = Outcome("died", message=_describe_exit(self._running.code), stack=stack)
            trace = Trace(job.setup, died)
            trace.seconds = time.monotonic() - self._started if self._started else 0.0
        trace.output, trace.peak_rss = output, max(trace.peak_rss, self._peak)
        # A job can pass a limit and end between two looks.
        if forced is None and job.memory_limit and trace.peak_rss > job.memory_limit:
            forced = _out_of_memory(job.memory_limit)
        elif forced is None and trace.seconds > job.timeout:
            forced = self._timed_out()
        if forced is not None:
            forced.stack, trace.outcome = trace.outcome.stack, forced
        elif not trace.outcome.completed:
            self._check_disk(trace.outcome.traceback + output)
        return trace

    def _check_disk(self, last_words: str) -> None:
        """A full disk is no verdict on the script, which may have freed the space as it failed."""
        is_full = bool(_NO_SPACE.search(last_words))
        with contextlib.suppress(OSError):
            is_full = is_full or shutil.disk_usage(self._folder).free < _FULL_DISK_BYTES
        if is_full:
            raise CannotJudge(
                f"the disk that holds {self._folder.parents[1]} ran out of space during a job; "
                "free some, or set TMPDIR to another disk"
            )


def _out_of_memory(limit: int) -> Outcome:
    return Outcome("memory", message=f"used more than {limit / 10**6:,.0f} MB")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            start = file.seek(max(_size(path) - _OUTPUT_TAIL, 0))
            text = file.read(_OUTPUT_TAIL).decode(errors="replace")
    except OSError:
        return ""
    return text.partition("\n")[2] or text if start else text


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
    return f"ended abruptly, with code {code}"
