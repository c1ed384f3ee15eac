"""A process that runs one job under the probe, writes its trace, and ends."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import linecache
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from buglab.execution import isolation, memory, processes, protocol
from buglab.execution.isolation import real as unredirected
from buglab.execution.isolation.native_files import redirect_native_files
from buglab.execution.job import Job
from buglab.execution.worker import failure, fast_clock, written_metrics
from buglab.execution.worker.replaced_files import replace_files
from buglab.execution.worker.trackers import tracker_switches
from buglab.execution.worker.user_code import UserCode
from buglab.probe import seeding, setup
from buglab.probe.context import Options
from buglab.probe.probe import Probe
from buglab.trace import storage
from buglab.trace.model import Outcome

_exit = os._exit
_now = time.perf_counter
_IMPORTED_ON_FIRST_USE = (
    "torch.profiler._cupti_monitor",  # by an optimizer's step
    "torch.utils.serialization",  # by a checkpoint
    *("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.popen_fork"),
    "encodings.ascii",
)
# Seeding makes torch format the stack, which reads these modules' source.
_ON_SEEDING_STACK = (
    *("torch.random", "torch._compile", "torch._dynamo.eval_frame"),
    *("torch.cuda", "torch.cuda.random", "torch.xpu", "torch.xpu.random", "torch.mtia"),
    *(
        "buglab.execution.server",
        "buglab.execution.worker.user_code",
        "buglab.probe.seeding",
        __name__,
    ),
)


@functools.cache
def warm_up() -> None:
    """Do once, before forking, what would otherwise be done in every job. It runs no operator."""
    importlib.import_module("torch._dynamo")  # the first optimizer would
    for name in _IMPORTED_ON_FIRST_USE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in _ON_SEEDING_STACK:
        linecache.getlines(getattr(sys.modules.get(name), "__file__", ""))
    storage.prepare()
    isolation.prepare()
    gc.freeze()  # or the first collection in each worker would copy every page
    gc.enable()


def main(folder: str) -> NoReturn:
    try:
        warm_up()
        _Worker(Path(folder)).run()
    except BaseException:
        traceback.print_exc()
    _exit(1)


class _Worker:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        job: Job
        job, may_use_gpu = pickle.loads((folder / protocol.JOB_FILE).read_bytes())
        self._job = job
        area = folder / "area"
        area.mkdir()
        os.environ.update(tracker_switches(area))
        os.chdir(job.target.cwd)
        sys.dont_write_bytecode = True
        atexit._clear()
        self._prepare_for_sudden_ends()

        self._overlay = view = isolation.install(area)
        redirect_native_files(view.for_reading, view.for_writing, view.for_overwriting)
        self._replaced = replace_files(job)
        setup.run_eagerly()
        setup.refuse_multiple_processes(lambda why: self._end(Outcome("unsupported", message=why)))
        if job.threads is not None:
            setup.use_threads(job.threads)
        if job.seed is None:
            seeding.restore_entropy()
        else:
            seeding.seed_everything(job.seed)
            if may_use_gpu:
                setup.make_cuda_repeat()
        self._code = UserCode(job, self._replaced)
        self._probe = Probe(self._code, Options(job.max_steps, job.measure_memory), self._cap)
        self._returned: object = None
        self._start = _now()

    def run(self) -> NoReturn:
        self._mark(protocol.STARTED_FILE)
        if self._job.fast_clock:
            fast_clock.speed_up()
        outcome = Outcome()
        try:
            self._returned = self._code.run()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                stack = self._probe.stacks.of_traceback(error.__traceback__)
                outcome = failure.outcome_of(error, stack)
        if outcome.completed:  # waiting for a failed script's threads could hide its error
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        self._end(outcome)

    def _prepare_for_sudden_ends(self) -> None:
        setattr(os, "_exit", self._exit_at_once)  # noqa: B010
        signal.signal(protocol.WIND_UP, self._wind_up)
        # Native code that hangs or crashes never lets a handler written in Python run.
        dump = os.open(self._folder / protocol.FAULT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(dump, all_threads=False)
        faulthandler.register(protocol.WIND_UP, dump, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)

    def _exit_at_once(self, status: int) -> NoReturn:
        if os.getpid() != self._pid:
            _exit(status)
        message = f"ended abruptly, with code {status}"
        stack = self._probe.stacks.current()
        self._end(Outcome("died", message=message, stack=stack) if status else Outcome())

    def _cap(self, note: str) -> NoReturn:
        self._end(Outcome("capped", message=note))

    def _wind_up(self, number: int, frame: FrameType | None) -> NoReturn:
        self._end(Outcome("timeout", stack=self._probe.stacks.of(frame)))

    def _end(self, outcome: Outcome) -> NoReturn:
        """Ends without unwinding, because a script may catch any exception."""
        code = 0 if outcome.completed else 1
        try:
            if os.getpid() == self._pid:
                seconds = _now() - self._start
                if threading.current_thread() is threading.main_thread():
                    for number in (protocol.WIND_UP, signal.SIGCHLD, signal.SIGALRM):
                        signal.signal(number, lambda *_: None)
                self._mark(protocol.ENDING_FILE)
                _end_children()
                self._write_trace(outcome, seconds)
        except BaseException:
            code = 1
            traceback.print_exc()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            _exit(code)

    def _mark(self, name: str) -> None:
        unredirected.FileIO(self._folder / name, "w").close()

    def _write_trace(self, outcome: Outcome, seconds: float) -> None:
        peak = memory.own_peak_bytes()
        trace = self._probe.finish()
        trace.setup, trace.outcome = self._job.setup, outcome
        trace.seconds, trace.peak_rss = seconds, peak
        trace.witnessed = sorted(self._code.witnessed)
        trace.notes += self._code.notes
        written = {k: v for k, v in self._overlay.written().items() if k not in self._replaced}
        trace.user_files = self._code.used_files(self._overlay.code_read(), but_not=written)
        if written:
            _flush_open_files()
        trace.files = written_metrics.text_files(written)
        if returned := written_metrics.returned_text(self._returned):
            trace.files[written_metrics.RETURNED] = returned
        unfinished = self._folder / f"{protocol.TRACE_FILE}.part"
        with unredirected.open_file(unfinished, "w", encoding="ascii") as file:
            file.write(storage.dumps(trace))
        unredirected.rename(unfinished, self._folder / protocol.TRACE_FILE)


def _end_children() -> None:
    """The server kills the process group, which a child may have left."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        processes.kill_descendants(os.getpid())


def _flush_open_files() -> None:
    """As Python does when it exits."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                if isinstance(item.name, str | bytes | os.PathLike):  # a pipe could block
                    item.flush()
