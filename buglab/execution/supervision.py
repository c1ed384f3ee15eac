"""Watching one worker's time and memory, and making a trace of however it ended."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil

from buglab.errors import CannotJudge
from buglab.execution.job import OUTPUT_FILE, STARTED_FILE, TRACE_FILE, Job
from buglab.execution.launchers import Running
from buglab.trace import storage
from buglab.trace.model import Outcome, Trace

_POLL_SECONDS = 0.05
_START_UP_SECONDS = 600
_WIND_UP_SECONDS = 3
_OUTPUT_TAIL = 6000
_MOST_OUTPUT = 2**30


class Cancelled(Exception):
    """The runner was closed while the job ran."""


def supervise(
    job: Job, folder: Path, running: Running, memory_limit: int, cancelled: threading.Event
) -> Trace:
    forced, peak = _watch(job, folder, running, memory_limit, cancelled)
    if cancelled.is_set():
        raise Cancelled
    if running.launch_error:
        raise CannotJudge(running.launch_error)
    output = _tail(folder / OUTPUT_FILE)
    if (folder / TRACE_FILE).exists():
        trace = storage.loads((folder / TRACE_FILE).read_text(encoding="utf-8"))
    elif forced is None and (running.code == 70 or "No space left on device" in output):
        # This is no verdict on the script: the worker could not be set up, or could not write.
        cause = (
            output.strip().rpartition("\n")[2] or f"is the disk that holds {folder.parent} full?"
        )
        raise CannotJudge(f"a job could not be run: {cause}")
    else:
        trace = Trace(job.setup, Outcome("died", message=_describe_exit(running.code)))
    if forced is not None and trace.outcome.status in ("timeout", "died"):
        forced.stack, trace.outcome = trace.outcome.stack, forced
    trace.output, trace.peak_rss = output, peak
    return trace


def _watch(
    job: Job, folder: Path, running: Running, memory_limit: int, cancelled: threading.Event
) -> tuple[Outcome | None, int]:
    deadline, started = time.monotonic() + _START_UP_SECONDS, False
    forced, peak = None, 0
    while not running.ended.wait(_POLL_SECONDS):
        now = time.monotonic()
        if not started and (folder / STARTED_FILE).exists():
            deadline, started = now + job.timeout, True
        peak = max(peak, _resident_bytes(running))
        if cancelled.is_set() or (forced is not None and now > deadline):
            running.kill()
        elif peak > memory_limit:
            forced = Outcome("memory", message=f"used more than {memory_limit / 2**20:,.0f} MiB")
            running.kill()
        elif forced is None and _size(folder / OUTPUT_FILE) > _MOST_OUTPUT:
            forced = Outcome("died", message="was stopped after printing more than 1 GiB")
            running.kill()
        elif now > deadline:
            forced = Outcome("timeout", message=f"ran for more than {job.timeout:.3g} s")
            deadline = now + _WIND_UP_SECONDS
            if running.pid is not None:
                with contextlib.suppress(OSError):
                    os.kill(running.pid, getattr(signal, "SIGUSR1", signal.SIGTERM))
    return forced, peak


def _resident_bytes(running: Running) -> int:
    try:
        return 0 if running.pid is None else psutil.Process(running.pid).memory_info().rss
    except psutil.Error:
        return 0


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
