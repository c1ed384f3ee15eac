"""Enforces one worker's time and memory limits, and makes a trace however the worker ends."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import time
import tokenize
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from buglab.errors import CannotJudge, UsageError
from buglab.execution.job import Job
from buglab.execution.processes import descendants_bytes, read_tail, resident_bytes, unwatched_torch
from buglab.execution.rank_traces import job_trace, note_unseen_training
from buglab.execution.scheduler import Scheduler, Turn
from buglab.execution.server import Worker, explain_start_up_failure
from buglab.execution.status import (
    FAULT_FILE,
    OUTPUT_FILE,
    TIMEOUT_SIGNAL,
    TRACE_FILE,
    UPDATES_COUNTER,
    Topic,
    rank_folders,
    read_counter,
)
from buglab.source.formats import flatten, is_notebook
from buglab.trace import storage
from buglab.trace.model import Outcome, Trace
from buglab.trace.sites import Site, Stack

_POLL_SECONDS = 0.05
_POLLS_PER_SEARCH = 4  # finding a process's children scans every process on the machine
_START_UP_SECONDS = 600
_GRACE_SECONDS = 1.5
_WRITING_SECONDS = 120
_OUTPUT_TAIL = 6000
_MAX_OUTPUT_BYTES = 2**30
_FULL_DISK_BYTES = 2**20
# How the system, `torch.save` and `numpy.save` report a full disk. The last two give no errno.
_NO_SPACE = re.compile(
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
    r"|OSError: \d+ requested and \d+ written"
)
# How Python, torch, cuBLAS, cuDNN, a busy GPU and a DataLoader report a lack of resources.
_NO_ROOM = re.compile(
    r"MemoryError|out of memory|can(no|')t allocate memory|bad_alloc|ALLOC(ATION)?_FAILED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)"
    r"|unable to find (a valid cuDNN algorithm|an engine)|busy or unavailable"
    r"|killed by signal: (Killed|Bus error)|DataLoader (worker .* exited unexpectedly|timed out)",
    re.IGNORECASE,
)
# A stack frame as `faulthandler` writes it, with everything but ASCII escaped.
_FRAME = re.compile(rb'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_listener: ContextVar[Callable[[int], None]] = ContextVar("progress", default=lambda _: None)


@contextlib.contextmanager
def progress_reported_to(listener: Callable[[int], None]) -> Iterator[None]:
    """Local jobs submitted in this block give `listener` their count of updates, from a thread."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Supervisor:
    def __init__(self, turn: Turn, worker: Worker, scheduler: Scheduler) -> None:
        self._job, self._turn, self._worker, self._scheduler = turn.job, turn, worker, scheduler
        self._status, self._folder = worker.status, worker.status.folder
        self._forced: Outcome | None = None
        self._peak = self._descendants_bytes = 0
        self._deadline = time.monotonic() + _START_UP_SECONDS
        self._started: float | None = None
        self._unwatched = ""

    def wait(self) -> Trace:
        polls = 0
        while not self._worker.ended.wait(_POLL_SECONDS):
            polls += 1
            if (pid := self._worker.pid) is not None:
                self._check_memory(pid, search=polls % _POLLS_PER_SEARCH == 0)
                self._check_output()
                self._check_time(pid)
                self._check_gpu()
                if self._status.is_aborted():
                    self._worker.kill()
                if polls % _POLLS_PER_SEARCH == 0:
                    _listener.get()(read_counter(self._folder / UPDATES_COUNTER))
                    self._unwatched = self._unwatched or unwatched_torch(pid, self._status.file)
        self._worker.raise_if_invalid()
        return self._trace()

    def _check_memory(self, pid: int, *, search: bool) -> None:
        own = resident_bytes(pid)
        limit = self._scheduler.memory_limit(self._turn, own + self._descendants_bytes)
        if (own_limit := self._job.memory_limit) is not None:
            limit = min(limit, own_limit) if self._turn.had_company else own_limit
        if search:
            self._descendants_bytes = descendants_bytes(pid, exact_above=limit - own)
        self._peak = max(self._peak, own + self._descendants_bytes)
        if own + self._descendants_bytes > limit:
            self._stop(_out_of_memory(limit))

    def _check_gpu(self) -> None:
        may_leave = self._job.device is None and self._turn.gpu is not None
        if may_leave and self._status.has(Topic.NO_GPU):
            self._scheduler.leave_gpu(self._turn)

    def _check_output(self) -> None:
        folders = (self._folder, *itertools.chain(*rank_folders(self._folder)))
        if sum(_size(folder / OUTPUT_FILE) for folder in folders) > _MAX_OUTPUT_BYTES:
            self._stop(Outcome("died", message="was stopped after printing more than 1 GiB"))

    def _check_time(self, pid: int) -> None:
        now = time.monotonic()
        if self._started is None and self._status.has_for(Topic.STARTED, self._folder):
            self._started, self._deadline = now, now + self._job.timeout
        if now <= self._deadline:
            return
        if self._started is None or self._status.has_for(Topic.ENDING, self._folder):
            # Writing the trace does not count against the script's time.
            if self._started is None or now > self._deadline + _WRITING_SECONDS:
                self._worker.kill()
        elif self._forced is None:
            # The worker handles the signal only after a native call, such as a whole backward pass.
            updates = read_counter(self._folder / UPDATES_COUNTER)
            two_updates = self._job.timeout * min(1, 2 / updates) if updates else 0.0
            self._forced, self._deadline = self._timed_out(), now + _GRACE_SECONDS + two_updates
            with contextlib.suppress(OSError):
                os.kill(pid, TIMEOUT_SIGNAL)
        else:
            self._worker.kill()

    def _stop(self, outcome: Outcome) -> None:
        self._forced = self._forced or outcome
        self._worker.kill()

    def _timed_out(self) -> Outcome:
        return Outcome("timeout", message=f"ran for more than {self._job.timeout:g} s")

    def _trace(self) -> Trace:
        job, forced = self._job, self._forced
        if why := self._status.first(Topic.UNSUPPORTED):
            return Trace(job.setup, Outcome("unsupported", message=why))
        launches = [
            [self._rank_trace(folder, len(folders)) for folder in folders]
            for folders in filter(None, rank_folders(self._folder))
        ]
        trace = job_trace(self._trace_in(self._folder, self._worker.code), launches)
        trace.notes += self._status.notes()
        if self._status.has(Topic.TRAINED_UNSEEN):
            note_unseen_training(trace, "in a process that it started")
        elif self._unwatched:
            where = f"or may train in `{self._unwatched[:200]}`, which loaded torch and ignored"
            note_unseen_training(trace, f"{where} buglab's PYTHONPATH")
        trace.peak_rss, output = max(trace.peak_rss, self._peak), trace.output
        # A job can pass a limit and end between two polls.
        if forced is None and job.memory_limit and trace.peak_rss > job.memory_limit:
            forced = _out_of_memory(job.memory_limit)
        elif forced is None and trace.seconds > job.timeout:
            forced = self._timed_out()
        if forced is not None:
            for rank in trace.ranks:
                rank.outcome = replace(forced, stack=rank.outcome.stack, ranks=rank.outcome.ranks)
        elif not trace.outcome.completed:
            self._check_disk(trace.outcome.traceback + output)
        trace.outcome.starved |= self._may_be_starved(trace)
        return trace

    def _rank_trace(self, folder: Path, world_size: int) -> Trace:
        _, code = self._status.rank_endings().get(folder, (None, None))
        if code is not None or (folder / TRACE_FILE).exists():
            trace = self._trace_in(folder, code)
            trace.outcome.starved |= code == -signal.SIGKILL
        else:  # it was killed with its worker
            stack = _read_fault_dump(folder / FAULT_FILE, self._job)
            trace = Trace(self._job.setup, Outcome("stopped", stack=stack))
        trace.setup.rank, trace.setup.world_size = int(folder.name), world_size
        return trace

    def _trace_in(self, folder: Path, code: int | None) -> Trace:
        """The trace that the worker or a rank wrote, or else one that says how it died."""
        output = read_tail(folder / OUTPUT_FILE, _OUTPUT_TAIL)
        has_started = self._status.has_for(Topic.STARTED, folder)
        if (folder / TRACE_FILE).exists():
            trace = storage.loads((folder / TRACE_FILE).read_text(encoding="ascii"))
        else:
            was_ending = self._status.has_for(Topic.ENDING, folder)
            if self._forced is None and (was_ending or not has_started):
                self._check_disk(output)
                cause = output.strip().rpartition("\n")[2] if code == 1 else ""
                cause = cause or f"its process {_describe_exit(code)}"
                if not has_started:
                    cause = explain_start_up_failure(cause, output, code)
                raise CannotJudge(f"a job could not be run: {cause}")
            stack = _read_fault_dump(folder / FAULT_FILE, self._job)
            trace = Trace(
                self._job.setup, Outcome("died", message=_describe_exit(code), stack=stack)
            )
            trace.seconds = time.monotonic() - self._started if self._started else 0.0
        trace.output = output
        return trace

    def _may_be_starved(self, trace: Trace) -> bool:
        """Whether other jobs could have caused this failure, by taking time or memory."""
        outcome, limit = trace.outcome, self._job.memory_limit
        if outcome.completed:
            return False
        if outcome.status == "memory":
            return limit is None or trace.peak_rss <= limit
        is_killed = self._forced is None and self._worker.code == -signal.SIGKILL
        said = outcome.traceback if outcome.status == "raised" else outcome.message + trace.output
        return outcome.status == "timeout" or is_killed or bool(_NO_ROOM.search(said))

    def _check_disk(self, output: str) -> None:
        """Raise if the disk filled up. Search the output too, as the space may be free again."""
        is_full = bool(_NO_SPACE.search(output))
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


def _describe_exit(code: int | None) -> str:
    if code is not None and code < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
    return f"ended abruptly, with code {code}"


def _read_fault_dump(dump: Path, job: Job) -> Stack:
    """The user's stack frames at a crash or a hang in native code."""
    sites = []
    with contextlib.suppress(OSError, ValueError, LookupError, SyntaxError, UsageError):
        for file, line, function in reversed(_FRAME.findall(dump.read_bytes())):
            name = job.target.project.relative(file.decode("unicode_escape"))
            if name is not None:
                sites.append(_site(job, name, int(line), function.decode("unicode_escape")))
    return tuple(sites)


def _site(job: Job, name: str, line: int, function: str) -> Site:
    data = job.contents_of(name) or b""
    if is_notebook(name):
        notebook = flatten(data, name)
        return Site(name, line, 0, function, notebook.lines[line - 1], *notebook.origins[line - 1])
    lines = data.splitlines()
    encoding, _ = tokenize.detect_encoding(iter(lines).__next__)
    return Site(name, line, 0, function, lines[line - 1].decode(encoding).rstrip()[:200])
