"""A process that runs one job under the probe, writes its trace, and ends."""

import atexit
import contextlib
import importlib
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from buglab.execution import clock, overlay, written_metrics
from buglab.execution.job import JOB_FILE, OUTPUT_FILE, STARTED_FILE, TRACE_FILE, Job
from buglab.execution.trackers import tracker_switches
from buglab.execution.user_code import UserCode
from buglab.probe import seeding, setup
from buglab.probe.context import Options
from buglab.probe.native_files import redirect_native_files
from buglab.probe.probe import Probe
from buglab.probe.recorder import WRAPPER_FILE
from buglab.trace import storage
from buglab.trace.model import Outcome

# The supervisor's request to write down what has been seen so far.
WIND_UP = getattr(signal, "SIGUSR1", signal.SIGTERM)
_ENGINE = tuple(str(Path(__file__).parent.parent / part) for part in ("execution", "probe"))


def warm_up() -> None:
    """Do once, before forking, what would otherwise be done in every job. It runs no operator."""
    with contextlib.suppress(ImportError):
        importlib.import_module("torch.profiler._cupti_monitor")  # an optimizer's first step does
    overlay.prepare()


def run_job(folder: Path) -> NoReturn:
    try:
        _Worker(folder).run()
    except BaseException:
        traceback.print_exc()
    os._exit(70)


class _Worker:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        _send_output_to(folder / OUTPUT_FILE)
        job: Job
        job, environment, may_use_gpu = pickle.loads((folder / JOB_FILE).read_bytes())
        self._job = job
        area = folder / "area"
        area.mkdir()
        os.environ.clear()
        os.environ.update(environment | tracker_switches(area))
        os.chdir(job.target.cwd)
        sys.dont_write_bytecode = True
        atexit._clear()

        self._overlay = view = overlay.install(area)
        redirect_native_files(view.for_reading, view.for_writing, view.for_overwriting)
        self._replace_files()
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
        self._code = UserCode(job)
        self._probe = Probe(self._code, Options(job.max_steps, job.measure_memory), self._cap)
        self._returned: object = None
        self._clock = time.perf_counter
        self._start = self._clock()

    def run(self) -> NoReturn:
        signal.signal(WIND_UP, self._wind_up)
        (self._folder / STARTED_FILE).touch()
        if self._job.fast_clock:
            clock.speed_up()
        outcome = Outcome()
        try:
            self._returned = self._code.run()
        except SystemExit as request:
            if request.code not in (0, None):
                outcome = self._failure(request)
                outcome.status, outcome.message = "exited", str(request.code)
        except BaseException as error:
            outcome = self._failure(error)
        atexit._run_exitfuncs()
        self._end(outcome)

    def _replace_files(self) -> None:
        for name, contents in self._job.files.items():
            path = self._job.target.project.root / name
            if contents is None:
                path.unlink(missing_ok=True)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(contents)

    def _failure(self, error: BaseException) -> Outcome:
        report = traceback.TracebackException.from_exception(error)
        link: traceback.TracebackException | None = report
        while link is not None:
            link.stack[:] = [
                frame
                for frame in link.stack
                if frame.filename != WRAPPER_FILE and not frame.filename.startswith(_ENGINE)
            ]
            link = link.__cause__ or link.__context__
        message = ""
        with contextlib.suppress(Exception):
            message = str(error)[:2000]
        stack = self._probe.stacks.of_traceback(error.__traceback__)
        text = "".join(report.format())[-8000:]
        return Outcome("raised", type(error).__name__, message, text, stack)

    def _cap(self, note: str) -> NoReturn:
        self._end(Outcome("capped", message=note))

    def _wind_up(self, number: int, frame: FrameType | None) -> NoReturn:
        self._end(Outcome("timeout", stack=self._probe.stacks.of(frame)))

    def _end(self, outcome: Outcome) -> NoReturn:
        """Ends without unwinding, because a script may catch any exception."""
        try:
            if os.getpid() == self._pid:
                signal.signal(WIND_UP, signal.SIG_IGN)
                self._write_trace(outcome)
        except BaseException:
            traceback.print_exc()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(0)

    def _write_trace(self, outcome: Outcome) -> None:
        seconds = self._clock() - self._start
        trace = self._probe.finish()
        trace.setup, trace.outcome, trace.seconds = self._job.setup, outcome, seconds
        trace.witnessed = sorted(self._code.witnessed)
        trace.notes += self._code.notes
        replaced = {str(self._job.target.project.root / name) for name in self._job.files}
        written = {k: v for k, v in self._overlay.written().items() if k not in replaced}
        trace.files = written_metrics.text_files(written)
        if returned := written_metrics.returned_text(self._returned):
            trace.files[written_metrics.RETURNED] = returned
        unfinished = self._folder / f"{TRACE_FILE}.part"
        unfinished.write_text(storage.dumps(trace), encoding="utf-8")
        unfinished.rename(self._folder / TRACE_FILE)


def _send_output_to(path: Path) -> None:
    """At the level of descriptors, so that native code and child processes are caught too."""
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(output)
    os.close(nothing)
