"""Runs one process under the probe, from seeding to writing its trace: a worker or a rank."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import multiprocessing.util
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from buglab.execution import hardware, processes
from buglab.execution.defaults import MAX_RANKS
from buglab.execution.isolation import real
from buglab.execution.job import NOT_DETERMINISTIC, Determinism
from buglab.execution.status import (
    FAULT_FILE,
    OUTPUT_FILE,
    TIMEOUT_SIGNAL,
    TRACE_FILE,
    UPDATES_COUNTER,
    Topic,
    counter,
    exit_now,
    launch_folder,
)
from buglab.execution.worker import carrying, fast_clock, rewrites, unprobed
from buglab.execution.worker.ranks import (
    Launch,
    Rank,
    await_release,
    start_hang_detector,
    torchrun_variables,
)
from buglab.execution.worker.user_code import RecentWitnesses, UserCode, outcome_of
from buglab.execution.worker.workspace import Workspace, open_lockstep_pipes
from buglab.execution.worker.written_files import WrittenFiles
from buglab.probe import accelerators, environment, missing_gpu, setup
from buglab.probe.context import Options
from buglab.probe.probe import Probe
from buglab.probe.process_groups import ProcessGroups
from buglab.trace import storage
from buglab.trace.experiments import Evidence
from buglab.trace.model import STAND_IN, Outcome, Status
from buglab.trace.sites import Stack
from buglab.trace.watch import SET_ORDER, Lockstep

_now = time.perf_counter
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class ProbedProcess:
    def __init__(self, workspace: Workspace, rank: Rank | None = None) -> None:
        self._launched_at: int | None
        self._workspace, self._job, self._status = workspace, workspace.job, workspace.status
        job = self._job
        self._groups = ProcessGroups(
            workspace.folder, self._on_join, may_share_gpu=job.device == "cuda"
        )
        self._set_up_process(rank)
        if job.setup.nproc is not None and (rank is None or job.nproc > 1):
            os.environ.update(torchrun_variables(rank.number if rank else 0, job.nproc))
        setup.compile_repeatably() if job.compile else setup.run_eagerly()
        if not job.measure_memory:
            setup.keep_freed_pages()
        if job.hosts_closed:
            self._status.add(Topic.HOSTS_CLOSED)
        unprobed.watch_children(self._status, self.is_current)
        self._share_threads()
        self._follow_threads = setup.follow_thread_variable()
        self._gpu_notes: list[str] = []
        self._missing_gpu = None
        if job.stand_in or job.as_gpu:
            size = rank.world_size if rank else job.nproc
            self._missing_gpu = missing_gpu.MissingGpu(size if job.as_gpu else 0)
        if workspace.determinism is None and job.nproc > 1 and not job.as_gpu:
            # Do as `accelerate launch --cpu` does, or each rank would train alone.
            os.environ["ACCELERATE_USE_CPU"] = "true"
        if job.seed is None:
            setup.restore_entropy()
        else:
            setup.seed_everything(job.seed, rank.launch * MAX_RANKS + rank.number if rank else 0)
            if workspace.determinism is not None:
                strict = workspace.determinism is Determinism.STRICT
                self._gpu_notes = setup.make_cuda_repeat(strict=strict)
        if job.watch.float32:
            setup.compute_in_float32()
        self._code = UserCode(job, workspace.replaced)
        if workspace.determinism is Determinism.STRICT:
            self._code.rewrites.append(rewrites.report_caught_errors(self._on_caught))
        self._set_iterations: dict[Stack, None] = {}
        if job.reverse_sets and not self._is_first_rank:
            self._code.rewrites.append(rewrites.reverse_sets(self._on_set_iteration))
        watch, connect = job.watch, self._connect
        self._probe = Probe(
            self._code,
            Options(
                job.max_steps,
                job.measure_memory,
                job.compile,
                watch,
                connect,
                job.experiments,
                job.cuts,
            ),
            self._on_step_limit,
        )
        if job.witness_until is not None:
            events = self._probe.recorder.events
            self._code.witnessed = RecentWitnesses(events, job.witness_until, self._status)
        context = self._probe.context
        context.before_first_pass.append(self._on_first_pass)
        context.on_training.append(lambda: self._status.add_once(Topic.TRAINING))
        context.after_each_update.append(self._on_update)
        self._files = WrittenFiles(workspace, self._probe.file_writes)
        self._preloaded = set(sys.modules)
        self._returned: object = None
        self._start = _now()

    def run_script(self, spawned: Callable[[], object] | None = None) -> NoReturn:
        """Run the script and exit. `spawned` is passed to `UserCode.run`."""
        self._run(functools.partial(self._code.run, spawned))

    def watch(self, launch: Launch) -> NoReturn:
        """Wait for these ranks, which run the script in place of this process."""
        self.add_launch(launch)
        self._run(launch.watch)

    def continue_as(self, rank: Rank, body: Callable[[], object]) -> NoReturn:
        """Become a rank in a forked process, keeping the script's objects and RNG states."""
        self._set_up_process(rank)
        setup.use_threads(1)  # a pool of threads does not survive a fork
        random.seed()  # Python has just reseeded it after the fork; make that repeatable
        self._probe.continue_in_fork()
        self._run(body)

    def add_launch(self, launch: Launch) -> None:
        """Register ranks that must be stopped when this process ends."""
        if not self.launches:
            self._launched_at = len(self._probe.recorder.events)
        self.launches.append(launch)

    def is_current(self) -> bool:
        """False in a process that the script has forked."""
        return os.getpid() == self._pid

    def _set_up_process(self, rank: Rank | None) -> None:
        """Set up what a fork cannot share: the folder, the output and the exit handlers."""
        self.rank, self._pid, self._ending = rank, os.getpid(), threading.RLock()
        self._is_ending = False
        self.launches: list[Launch] = []
        self._launched_at = None
        self._folder = folder = self._workspace.folder
        self._is_first_rank = rank is None or rank.number == 0
        self._counters = [counter(folder / UPDATES_COUNTER)] if self._is_first_rank else []
        if rank is not None:
            self._folder = launch_folder(folder, rank.launch) / str(rank.number)
            self._groups.launch = rank.launch
            self._counters.append(counter(self._folder / UPDATES_COUNTER))
            processes.send_output_to(self._folder / OUTPUT_FILE)
            atexit._clear()
        setattr(os, "_exit", self._on_os_exit)  # noqa: B010
        signal.signal(TIMEOUT_SIGNAL, self._on_timeout)
        # Native code that hangs or crashes never lets a handler written in Python run.
        dump = os.open(self._folder / FAULT_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.enable(dump, all_threads=rank is not None)  # gloo aborts in its own thread
        faulthandler.register(TIMEOUT_SIGNAL, dump, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=faulthandler.disable)

    def _share_threads(self) -> None:
        threads, size = self._job.threads, self.rank.world_size if self.rank else 1
        if size > 1:
            threads = max(1, threads // size) if threads else hardware.threads_for_each(size)
            os.environ["OMP_NUM_THREADS"] = str(threads)  # or a framework would choose again
        if threads is not None:
            setup.use_threads(threads)

    def _connect(self, role: Lockstep) -> list[io.BufferedIOBase]:
        rank = self.rank.number if self.rank else 0
        return open_lockstep_pipes(self._workspace.folder.parent, role, rank)

    def _run(self, body: Callable[[], object]) -> NoReturn:
        self._status.add(Topic.STARTED, self._folder)
        if self.rank is not None:
            start_hang_detector(self._status, self._folder, self._groups, self._end_waiting)
        if self._job.fast_clock:
            fast_clock.speed_up()
        outcome = Outcome()
        try:
            self._returned = body()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                stack = self._probe.stacks.of_traceback(error.__traceback__)
                outcome = outcome_of(error, stack)
        self._probe.script_ended("" if outcome.completed else outcome.error or outcome.message)
        if outcome.completed:  # waiting for a failed script's threads could hide its error
            threading._shutdown()  # type: ignore[attr-defined]
            if self.rank is not None:  # what it has put into a queue may not have been sent yet
                multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        self._end(outcome)

    def _on_join(self, size: int) -> None:
        started = self.rank.world_size if self.rank else 1
        if not self.is_current():
            unprobed.refuse_group(self._status, size)
        elif size > started:
            why = f"it joins a process group of {size}; --nproc {size} starts them all"
            if self.rank is not None and self._job.nproc == 1:
                why = f"it starts {started} ranks, which join a process group of {size}"
            self._status.abort(Topic.UNSUPPORTED, why)

    def _on_caught(self, error: BaseException | None) -> None:
        if type(error) is RuntimeError and (refusal := NOT_DETERMINISTIC.search(str(error))):
            self._status.add_once(Topic.NOTE, f"the script caught an error: {refusal[0]}")

    def _on_set_iteration(self) -> None:
        self._set_iterations[self._probe.stacks.current()] = None

    def _on_os_exit(self, status: int) -> NoReturn:
        if not self.is_current():
            exit_now(status)
        message = f"ended abruptly, with code {status}"
        stack = self._probe.stacks.current()
        self._end(Outcome("died", message=message, stack=stack) if status else Outcome())

    def _on_step_limit(self, note: str) -> NoReturn:
        self._probe.script_ended("")
        self._end(Outcome("capped", message=note))

    def _on_timeout(self, number: int, frame: FrameType | None) -> None:
        if not self._is_ending:
            status: Status = "timeout" if self.rank is None else "stopped"
            self._end(Outcome(status, stack=self._probe.stacks.of(frame)))

    def _end_waiting(self, frame: FrameType) -> NoReturn:
        outcome = Outcome("waiting", stack=self._probe.stacks.of(frame))
        self._ending.acquire()  # before the script can mistake the abort for its own error
        self._groups.abort_nccl()
        self._end(outcome)

    def _end(self, outcome: Outcome) -> NoReturn:
        """Write the trace and exit. It cannot raise, because a script may catch anything."""
        code = 0 if outcome.completed else 1
        try:
            if self.is_current():
                self._ending.acquire()  # never released; the hang detector may call this too
                self._is_ending, seconds = True, _now() - self._start
                if threading.current_thread() is threading.main_thread():
                    for number in (TIMEOUT_SIGNAL, signal.SIGCHLD, signal.SIGALRM):
                        signal.signal(number, lambda *_: None)
                self._status.add(Topic.ENDING, self._folder)
                for launch in self.launches:
                    launch.stop()
                _kill_children()
                self._write_trace(outcome, seconds)
                if self.rank is not None:
                    _flush_standard_streams()
                    self._status.add(Topic.ENDED, [self._folder, outcome.status, None])
                    await_release(self._status, self._folder)
        except BaseException:
            code = 1
            traceback.print_exc()
        finally:
            _flush_standard_streams()
            exit_now(code)

    def _on_first_pass(self) -> None:
        if self._job.threads is None:
            self._follow_threads()
        if self._is_first_rank:
            if not accelerators.has_cuda_context():
                self._status.add(Topic.NO_GPU)
            self._files.before_first_pass()

    def _on_update(self, step: int) -> None:
        for publish_count in self._counters:
            publish_count(step)
        # Copy the files as a kill would leave them, one update after the checkpoint.
        carry = self._job.carry
        if carry is not None and carry.after_step == step - 1 and self._is_first_rank:
            carrying.pack(self._workspace.written(), carry.folder)

    def _write_trace(self, outcome: Outcome, seconds: float) -> None:
        workspace, rank = self._workspace, self.rank
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
        trace = self._probe.finish()
        outcome.starved = trace.outcome.starved
        trace.setup, trace.outcome = self._job.setup, outcome
        trace.evidence += (Evidence(SET_ORDER, stack) for stack in self._set_iterations)
        trace.launched_at = self._launched_at
        if rank and rank.world_size > 1 and outcome.completed and not self._groups.has_joined:
            trace.notes.append("its processes joined no process group, so each ran by itself")
        if self._missing_gpu is not None:
            trace.environment[STAND_IN] = "cpu"
            trace.notes.append(missing_gpu.NOTE)
            # On the CPU the ranks would share random numbers that differ on their GPUs.
            if rank and rank.world_size > 1 and self._missing_gpu.needs_own_generator:
                why = "it gives the GPU and the CPU different seeds, so it cannot run without a GPU"
                self._status.abort(Topic.UNSUPPORTED, why)
        trace.seconds, trace.peak_rss = seconds, peak
        trace.witnessed = (list if self._job.witness_until else sorted)(self._code.witnessed)
        trace.notes += self._code.notes + self._groups.notes
        if accelerators.uses_cuda():
            trace.notes += self._gpu_notes
        imported = set(sys.modules) - self._preloaded
        trace.libraries = environment.library_versions(imported, self._code.owns)
        written = workspace.written()
        opened = workspace.overlay.opened()
        trace.user_files = self._code.used_files(opened, but_not=written)
        # Only `diff` reads these, and the lab for its references, whose memory it measures.
        if self._job.watch.state or (self._job.measure_memory and not self._job.files):
            trace.input_files = self._code.input_files(opened, but_not=written)
        if self._job.watch.state:
            callers = self._probe.stacks.files_seen
            trace.library_files = environment.library_files(callers, trace.libraries)
        if written or self._probe.file_writes:
            _flush_open_files()
        with self._probe.recorder.own_work("the files that it wrote"):
            output = self._probe.output.other_output(self._folder / OUTPUT_FILE)
            self._files.add_to(trace, output, self._returned, is_last=rank is None)
        # Write it under another name first, so that a kill cannot leave half a trace.
        unfinished = self._folder / f"{TRACE_FILE}.unfinished"
        with real.open_file(unfinished, "w", encoding="utf-8") as file:
            file.write(storage.dumps(trace))
        real.rename(unfinished, self._folder / TRACE_FILE)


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
