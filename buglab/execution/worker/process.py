"""A process that runs one job under the probe, writes its trace, and ends."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import linecache
import multiprocessing.util
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from buglab.execution import cores, processes, progress, protocol
from buglab.execution.defaults import MAX_RANKS
from buglab.execution.isolation import installation
from buglab.execution.worker import (
    carrying,
    channel,
    fast_clock,
    lookout,
    spawning,
    unprobed,
    written_metrics,
)
from buglab.execution.worker.launch import Launch, Rank, await_release, torchrun_variables
from buglab.execution.worker.messages import exit_now, mark, publish, refuse
from buglab.execution.worker.recent_witnesses import RecentWitnesses
from buglab.execution.worker.user_code import UserCode, outcome_of
from buglab.execution.worker.workspace import Workspace
from buglab.probe import environment, gpu, seeding, setup
from buglab.probe.context import Options
from buglab.probe.probe import Probe
from buglab.probe.process_groups import ProcessGroups
from buglab.trace import storage
from buglab.trace.model import RETURNED, Outcome, Status
from buglab.trace.watch import Lockstep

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


def main(folder: str, *, is_forked: bool = False) -> NoReturn:
    with _exiting():
        warm_up()
        atexit._clear()
        workspace = Workspace(Path(folder))
        workspace.fill()
        job = workspace.job
        if job.watch.lockstep is not None:
            channel.meet(workspace.folder.parent, job.watch.lockstep)
        if job.nproc > 1:
            launch = Launch(workspace.folder, 0, job.nproc)
            entry = functools.partial(_run_rank, workspace, 0, job.nproc)
            launch.start(entry, "fork" if is_forked else "spawn")
            _Worker(workspace, launches=[launch]).run(launch.watch)
        if is_forked and job.may_spawn:
            spawning.keep_fresh_copy()
        worker = _Worker(workspace)
        worker.run(worker.code.run)
    exit_now(1)


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
    except BaseException:
        traceback.print_exc()
    exit_now(1)


def _run_rank(workspace: Workspace, launch: int, size: int, number: int) -> None:
    """Run the whole script as one rank, as if torchrun had started it."""
    with _exiting():
        warm_up()
        multiprocessing.current_process().name = "MainProcess"
        vars(multiprocessing.process)["_parent_process"] = None
        worker = _Worker(workspace, Rank(launch, number, size))
        worker.run(worker.code.run)


def _run_spawned_rank(
    workspace: Workspace,
    launch: int,
    size: int,
    variables: dict[str, str],
    call: Callable[[int], None],
    number: int,
) -> None:
    with _exiting():
        warm_up()
        os.environ.clear()
        os.environ.update(variables)
        worker = _Worker(workspace, Rank(launch, number, size))
        worker.run(functools.partial(worker.code.run, functools.partial(call, number)))


class _Worker:
    """The job's first process, or one of its ranks."""

    def __init__(
        self, workspace: Workspace, rank: Rank | None = None, launches: Sequence[Launch] = ()
    ) -> None:
        self._workspace, self._job, self._launches = workspace, workspace.job, list(launches)
        job = self._job
        self._groups = ProcessGroups(workspace.folder, self._on_join)
        self._take_place(rank)
        if job.setup.nproc is not None and (rank is None or job.nproc > 1):
            os.environ.update(torchrun_variables(rank.number if rank else 0, job.nproc))
        setup.compile_repeatably() if job.compile else setup.run_eagerly()
        spawning.intercept(self._spawn)
        unprobed.watch_children(workspace.folder, self._has_probe)
        self._follow_threads = setup.follow_thread_variable()
        self._share_threads()
        self._gpu_notes: list[str] = []
        if job.seed is None:
            seeding.restore_entropy()
        else:
            seeding.seed_everything(job.seed, rank.launch * MAX_RANKS + rank.number if rank else 0)
            if workspace.determinism is not None:
                strict = workspace.determinism is protocol.Determinism.STRICT
                self._gpu_notes = setup.make_cuda_repeat(strict=strict)
        self.code = UserCode(job, workspace.replaced)
        watch, connect = job.watch, self._connect
        self._probe = Probe(
            self.code,
            Options(
                job.max_steps, job.measure_memory, job.compile, watch, connect, job.experiments
            ),
            self._on_step_limit,
        )
        if job.witness_until is not None:
            self.code.witnessed = RecentWitnesses(self._probe.recorder.events, job.witness_until)
        self._probe.before_first_pass(self._on_first_pass)
        self._probe.after_each_update(self._on_update)
        self._early_files: dict[str, str] = {}
        self._preloaded = set(sys.modules)
        self._returned: object = None
        self._launched_at: int | None = None
        self._start = _now()

    def _take_place(self, rank: Rank | None) -> None:
        """Set up what belongs to this one process: its folder, its output and how it ends."""
        self._rank, self._pid, self._ending = rank, os.getpid(), threading.RLock()
        self._is_ending = False
        self._folder = folder = self._workspace.folder
        self._leads = rank is None or rank.number == 0
        self._counters = [progress.counter(folder)] if self._leads else []
        if rank is not None:
            self._folder = protocol.launch_folder(folder, rank.launch) / str(rank.number)
            self._groups.launch, self._launches = rank.launch, []
            self._counters.append(progress.counter(self._folder))
            processes.send_output_to(self._folder / protocol.OUTPUT_FILE)
            atexit._clear()
        setattr(os, "_exit", self._on_os_exit)  # noqa: B010
        signal.signal(protocol.TIMEOUT_SIGNAL, self._on_timeout)
        # Native code that hangs or crashes never lets a handler written in Python run.
        dump = os.open(self._folder / protocol.FAULT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(dump, all_threads=rank is not None)  # gloo aborts in its own thread
        faulthandler.register(protocol.TIMEOUT_SIGNAL, dump, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)

    def _share_threads(self) -> None:
        threads, size = self._job.threads, self._rank.world_size if self._rank else 1
        if threads is not None:
            setup.use_threads(max(1, threads // size))
        elif size > 1:
            setup.use_threads(cores.threads_for_each(size))

    def _connect(self, role: Lockstep) -> list[io.BufferedIOBase]:
        rank = self._rank.number if self._rank else 0
        return channel.connect(self._workspace.folder.parent, role, rank)

    def run(self, body: Callable[[], object]) -> NoReturn:
        mark(self._folder / protocol.STARTED_FILE)
        if self._rank is not None:
            lookout.start(self._folder, self._end_waiting)
        if self._job.fast_clock:
            fast_clock.speed_up()
        outcome = Outcome()
        try:
            returned = body()
            self._returned = returned if self._job.nproc == 1 or self._rank else None
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                stack = self._probe.stacks.of_traceback(error.__traceback__)
                outcome = outcome_of(error, stack)
        if outcome.completed:  # waiting for a failed script's threads could hide its error
            threading._shutdown()  # type: ignore[attr-defined]
            if self._rank is not None:  # what it has put into a queue may not have been sent yet
                multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        self._end(outcome)

    def _spawn(self, call: spawning.Call, size: int, daemon: bool, method: str) -> object:
        """Start the ranks that the script asks `mp.spawn` for."""
        workspace, number = self._workspace, len(self._launches)
        if self._rank is not None and self._job.nproc > 1:
            refuse(workspace.folder, "it starts its ranks itself, with mp.spawn; leave out --nproc")
        if self._rank is not None or not self._has_probe():
            refuse(
                workspace.folder,
                "a process that it started calls mp.spawn again; guard the call with "
                '`if __name__ == "__main__":`',
            )
        if not 1 <= size <= MAX_RANKS:
            hint = ", as one for each GPU comes to here" if size == 0 else ""
            refuse(
                workspace.folder, f"it starts {size} ranks{hint}, and buglab runs 1 to {MAX_RANKS}"
            )
        if self._launched_at is None:
            self._launched_at = len(self._probe.recorder.events)
        launch = Launch(workspace.folder, number, size)
        if method == "fork":
            forked = functools.partial(self._run_forked_rank, number, size, call)
            context = launch.start(forked, "fork", daemon=daemon)
        else:
            fresh = functools.partial(
                _run_spawned_rank, workspace, number, size, dict(os.environ), call
            )
            context = spawning.start_like_new(launch, fresh, daemon=daemon)
        self._launches.append(launch)
        spawning.watch_beside_script(launch, context)
        return context

    def _run_forked_rank(self, launch: int, size: int, call: spawning.Call, number: int) -> None:
        """Go on as a rank with what the script has made so far, its generators' states included."""
        with _exiting():
            self._take_place(Rank(launch, number, size))
            setup.use_threads(1)  # a pool of threads does not survive a fork
            random.seed()  # as Python has just done, but now repeatably
            self._probe.continue_in_fork()
            self.run(functools.partial(call, number))

    def _on_join(self, size: int) -> None:
        folder, started = self._workspace.folder, self._rank.world_size if self._rank else 1
        if not self._has_probe():
            unprobed.refuse_group(folder, size)
        elif size > started and self._rank is not None and self._job.nproc == 1:
            refuse(folder, f"it starts {started} ranks, which join a process group of {size}")
        elif size > started:
            refuse(folder, f"it joins a process group of {size}; --nproc {size} starts them all")

    def _has_probe(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def _on_os_exit(self, status: int) -> NoReturn:
        if not self._has_probe():
            exit_now(status)
        message = f"ended abruptly, with code {status}"
        stack = self._probe.stacks.current()
        self._end(Outcome("died", message=message, stack=stack) if status else Outcome())

    def _on_step_limit(self, note: str) -> NoReturn:
        self._end(Outcome("capped", message=note))

    def _on_timeout(self, number: int, frame: FrameType | None) -> None:
        if not self._is_ending:
            status: Status = "timeout" if self._rank is None else "stopped"
            self._end(Outcome(status, stack=self._probe.stacks.of(frame)))

    def _end_waiting(self, frame: FrameType) -> NoReturn:
        self._end(Outcome("waiting", stack=self._probe.stacks.of(frame)))

    def _end(self, outcome: Outcome) -> NoReturn:
        """Write the trace and exit. Raising would not do: a script may catch any exception."""
        code = 0 if outcome.completed else 1
        try:
            if self._has_probe():
                self._ending.acquire()  # for good: a rank's lookout may end it too
                self._is_ending, seconds = True, _now() - self._start
                if threading.current_thread() is threading.main_thread():
                    for number in (protocol.TIMEOUT_SIGNAL, signal.SIGCHLD, signal.SIGALRM):
                        signal.signal(number, lambda *_: None)
                mark(self._folder / protocol.ENDING_FILE)
                for launch in self._launches:
                    launch.stop()
                _kill_children()
                self._write_trace(outcome, seconds)
                if self._rank is not None:
                    _flush_standard_streams()
                    publish(self._folder / protocol.STATUS_FILE, outcome.status)
                    await_release(self._folder)
        except BaseException:
            code = 1
            traceback.print_exc()
        finally:
            _flush_standard_streams()
            exit_now(code)

    def _on_first_pass(self) -> None:
        workspace = self._workspace
        if self._job.threads is None:
            self._follow_threads()
        if self._leads:
            if not gpu.is_used():
                mark(workspace.folder / protocol.NO_GPU_FILE)
            self._early_files = written_metrics.text_files(workspace.written(), workspace.beneath)

    def _on_update(self, step: int) -> None:
        for publish_count in self._counters:
            publish_count(step)
        # Take the files as a kill would leave them, one update after the checkpoint.
        carry = self._job.carry
        if carry is not None and carry.after_step == step - 1 and self._leads:
            carrying.pack(self._workspace.written(), carry.folder)

    def _write_trace(self, outcome: Outcome, seconds: float) -> None:
        workspace, rank = self._workspace, self._rank
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
        trace = self._probe.finish()
        outcome.starved = trace.outcome.starved
        trace.setup, trace.outcome = self._job.setup, outcome
        if rank is not None:
            if rank.world_size > 1 and outcome.completed and not self._groups.has_joined:
                trace.notes.append("its processes joined no process group, so each ran by itself")
        else:
            trace.launched_at = self._launched_at
        trace.seconds, trace.peak_rss = seconds, peak
        trace.witnessed = (list if self._job.witness_until else sorted)(self.code.witnessed)
        trace.notes += workspace.notes + self.code.notes + self._groups.notes
        if gpu.is_used():
            trace.notes += self._gpu_notes
        imported = set(sys.modules) - self._preloaded
        trace.libraries = environment.library_versions(imported, self.code.owns)
        written = workspace.written()
        trace.user_files = self.code.used_files(workspace.overlay.code_read(), but_not=written)
        if written:
            _flush_open_files()
        if self._leads:
            trace.files = written_metrics.text_files(written, workspace.beneath)
            trace.early_lines = written_metrics.early_lines(self._early_files, trace.files)
        if rank is None:
            folders = self._job.target.project.root, self._job.target.cwd
            trace.unread_files = written_metrics.unread_files(written, folders, trace)
        if returned := written_metrics.returned_text(self._returned):
            trace.files[RETURNED] = returned
        publish(self._folder / protocol.TRACE_FILE, storage.dumps(trace))


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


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
