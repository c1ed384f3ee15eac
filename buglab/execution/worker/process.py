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
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from buglab.execution import processes, progress, protocol
from buglab.execution.isolation import installation
from buglab.execution.isolation import real as unredirected
from buglab.execution.job import Job
from buglab.execution.worker import carrying, channel, fast_clock, written_metrics
from buglab.execution.worker.recent_witnesses import RecentWitnesses
from buglab.execution.worker.user_code import UserCode, outcome_of, replace_files
from buglab.probe import environment, gpu, seeding, setup
from buglab.probe.context import Options
from buglab.probe.probe import Probe
from buglab.trace import storage
from buglab.trace.model import RETURNED, Outcome

_exit = os._exit
_now = time.perf_counter
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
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
    *("buglab.execution.server", UserCode.__module__, seeding.__name__, __name__),
)


@functools.cache
def warm_up() -> None:
    """Import and cache, before forking, what every job needs. It runs no tensor operation."""
    importlib.import_module("torch._dynamo")  # the first optimizer would
    for name in _IMPORTED_ON_FIRST_USE:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in _ON_SEEDING_STACK:
        linecache.getlines(getattr(sys.modules.get(name), "__file__", ""))
    storage.prepare()
    installation.prepare()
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
        job, determinism = pickle.loads((folder / protocol.JOB_FILE).read_bytes())
        self._job = job
        role = job.watch.lockstep
        pipe = None if role is None else channel.connect(folder.parent, role)
        plan = pickle.loads((folder / protocol.PLAN_FILE).read_bytes())
        confinement, real_root = pickle.loads((folder / protocol.CONFINEMENT_FILE).read_bytes())
        os.set_inheritable(real_root, False)
        # Put before a path, this gives the user's own file, beneath any overlay.
        self._beneath = f"/proc/self/fd/{real_root}" if confinement.covered else ""
        self._notes = confinement.notes
        self._gpu_notes: list[str] = []
        os.chdir(job.target.cwd)
        sys.dont_write_bytecode = True
        atexit._clear()
        self._install_exit_handlers()
        publish_updates = progress.counter(folder)

        self._overlay = installation.install(plan, confinement, self._without_overlays)
        if job.carry is not None and job.carry.after_step is None:
            carrying.unpack(job.carry.folder)
        self._replaced = replace_files(job)
        setup.compile_repeatably() if job.compile else setup.run_eagerly()
        setup.refuse_multiple_processes(lambda why: self._end(Outcome("unsupported", message=why)))
        self._follow_threads = setup.follow_thread_variable()
        if job.threads is not None:
            setup.use_threads(job.threads)
        if job.seed is None:
            seeding.restore_entropy()
        else:
            seeding.seed_everything(job.seed)
            if determinism is not None:
                strict = determinism is protocol.Determinism.STRICT
                self._gpu_notes = setup.make_cuda_repeat(strict=strict)
        self._code = UserCode(job, self._replaced)
        self._probe = Probe(
            self._code,
            Options(
                job.max_steps, job.measure_memory, job.compile, job.watch, pipe, job.experiments
            ),
            self._on_step_limit,
        )
        if job.witness_until is not None:
            self._code.witnessed = RecentWitnesses(self._probe.recorder.events, job.witness_until)
        self._probe.before_first_pass(self._on_first_pass)
        self._probe.after_each_update(publish_updates)
        self._probe.after_each_update(self._carry_files)
        self._early_files: dict[str, str] = {}
        self._preloaded = set(sys.modules)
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
                outcome = outcome_of(error, stack)
        if outcome.completed:  # waiting for a failed script's threads could hide its error
            threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        self._end(outcome)

    def _install_exit_handlers(self) -> None:
        setattr(os, "_exit", self._on_os_exit)  # noqa: B010
        signal.signal(protocol.TIMEOUT_SIGNAL, self._on_timeout)
        # Native code that hangs or crashes never lets a handler written in Python run.
        dump = os.open(self._folder / protocol.FAULT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(dump, all_threads=False)
        faulthandler.register(protocol.TIMEOUT_SIGNAL, dump, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)

    def _on_os_exit(self, status: int) -> NoReturn:
        if os.getpid() != self._pid:
            _exit(status)
        message = f"ended abruptly, with code {status}"
        stack = self._probe.stacks.current()
        self._end(Outcome("died", message=message, stack=stack) if status else Outcome())

    def _without_overlays(self) -> NoReturn:
        self._mark(protocol.NO_OVERLAYS_FILE)
        os.kill(self._pid, signal.SIGKILL)  # this may be a DataLoader worker
        _exit(1)

    def _on_step_limit(self, note: str) -> NoReturn:
        self._end(Outcome("capped", message=note))

    def _on_timeout(self, number: int, frame: FrameType | None) -> NoReturn:
        self._end(Outcome("timeout", stack=self._probe.stacks.of(frame)))

    def _end(self, outcome: Outcome) -> NoReturn:
        """Write the trace and exit. Raising would not do: a script may catch any exception."""
        code = 0 if outcome.completed else 1
        try:
            if os.getpid() == self._pid:
                seconds = _now() - self._start
                if threading.current_thread() is threading.main_thread():
                    for number in (protocol.TIMEOUT_SIGNAL, signal.SIGCHLD, signal.SIGALRM):
                        signal.signal(number, lambda *_: None)
                self._mark(protocol.ENDING_FILE)
                _kill_children()
                self._write_trace(outcome, seconds)
        except BaseException:
            code = 1
            traceback.print_exc()
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            _exit(code)

    def _written(self) -> dict[str, str]:
        return {k: v for k, v in self._overlay.written().items() if k not in self._replaced}

    def _on_first_pass(self) -> None:
        if self._job.threads is None:
            self._follow_threads()
        if not gpu.is_used():
            self._mark(protocol.NO_GPU_FILE)
        self._early_files = written_metrics.text_files(self._written(), self._beneath)

    def _carry_files(self, step: int) -> None:
        """Take the files as a kill would leave them, one update after the checkpoint."""
        carry = self._job.carry
        if carry is not None and carry.after_step == step - 1:
            carrying.pack(self._written(), carry.folder)

    def _mark(self, name: str) -> None:
        unredirected.FileIO(self._folder / name, "w").close()

    def _write_trace(self, outcome: Outcome, seconds: float) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
        trace = self._probe.finish()
        outcome.starved = trace.outcome.starved
        trace.setup, trace.outcome = self._job.setup, outcome
        trace.seconds, trace.peak_rss = seconds, peak
        trace.witnessed = (list if self._job.witness_until else sorted)(self._code.witnessed)
        trace.notes += self._notes + self._code.notes
        if gpu.is_used():
            trace.notes += self._gpu_notes
        imported = set(sys.modules) - self._preloaded
        trace.libraries = environment.library_versions(imported, self._code.owns)
        written = self._written()
        trace.user_files = self._code.used_files(self._overlay.code_read(), but_not=written)
        if written:
            _flush_open_files()
        trace.files = written_metrics.text_files(written, self._beneath)
        trace.early_lines = written_metrics.early_lines(self._early_files, trace.files)
        folders = self._job.target.project.root, self._job.target.cwd
        trace.unread_files = written_metrics.unread_files(written, folders, trace)
        if returned := written_metrics.returned_text(self._returned):
            trace.files[RETURNED] = returned
        unfinished = self._folder / f"{protocol.TRACE_FILE}.part"
        with unredirected.open_file(unfinished, "w", encoding="ascii") as file:
            file.write(storage.dumps(trace))
        unredirected.rename(unfinished, self._folder / protocol.TRACE_FILE)


def _kill_children() -> None:
    """Kill the script's subprocesses. They could still be writing what the trace is to hold."""
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        processes.kill_descendants(os.getpid())


def _flush_open_files() -> None:
    """Flush the files that the script left open, as a normal exit would."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(Exception):
                if isinstance(item.name, str | bytes | os.PathLike):  # a pipe could block
                    item.flush()
