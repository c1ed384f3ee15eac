"""Running jobs on this machine, several at a time."""

import contextlib
import contextvars
import dataclasses
import os
import pickle
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, Self

from buglab.errors import CannotJudge, UsageError
from buglab.execution import hardware, processes, scheduler
from buglab.execution.adapting import Adapter
from buglab.execution.hardware import usable_cores
from buglab.execution.isolation.kernel import CannotMount
from buglab.execution.isolation.plan import WriteRefused, plan_for
from buglab.execution.job import Job
from buglab.execution.network.policy import Policy
from buglab.execution.protocol import AREA_FOLDER, JOB_FILE, PLAN_FILE, Determinism
from buglab.execution.scheduler import Admission, Turn
from buglab.execution.server import FORK_FOR_GPU, Launcher, ServerLost
from buglab.execution.supervisor import NeedsView, Supervisor
from buglab.trace.model import Trace

_RANKS_FOR_EACH_WORKER = 2  # ranks spend much of their time waiting for one another
_GPU_MEMORY_NODE = "/dev/nvidia-uvm"
# torch raises a plain RuntimeError.
_NOT_DETERMINISTIC = re.compile(r"([^:\n]{1,100}?) does not have a deterministic implementation")


class Runner(Protocol):
    def submit(self, job: Job) -> Future[Trace]: ...

    def gpus(self) -> hardware.Gpus: ...


class Cancelled(Exception):
    """The runner was closed while the job ran."""


@dataclasses.dataclass(frozen=True)
class _Start:
    turn: Turn
    environment: dict[str, str]
    determinism: Determinism | None  # None for a job that can see no GPU


class _Slots:
    """Limits the ranks that run at once. A job with more than there are slots takes them all."""

    def __init__(self, count: int) -> None:
        self._count, self._free, self._queue = count, threading.Semaphore(count), threading.Lock()

    @contextlib.contextmanager
    def taken_by(self, job: Job) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if job.watch.lockstep is None:  # or its partner may be waiting for it
                with self._queue:
                    for _ in range(min(job.nproc, self._count)):
                        held.enter_context(self._free)
            yield


class LocalRunner:
    """Runs jobs in local processes. Use it in a `with` block, whose end kills them all."""

    def __init__(self, workers: int | None = None, *, part_of_memory: float = 1.0) -> None:
        if sys.platform == "win32":
            raise UsageError("buglab cannot protect a script's files on Windows; run it in WSL")
        self.workers = workers or usable_cores()
        self._start_method = _start_method()
        self._threads = ThreadPoolExecutor(self.workers, "buglab-job")
        # Jobs in lockstep wait for each other, so none of them may wait for a free worker.
        self._paired_threads = ThreadPoolExecutor(sys.maxsize, "buglab-lockstep")
        self._is_closed = False
        self._lock = threading.Lock()
        self._launchers: dict[str, Launcher] = {}
        self._cannot_mount: set[tuple[str, ...]] = set()
        self._needs_view: set[int] = set()
        self._not_strict: dict[int, str] = {}
        self._adapter = Adapter()
        self._budget = scheduler.MemoryBudget(self.workers, part_of_memory)
        self._admission = Admission(self._budget.total)
        self._slots = _Slots(_RANKS_FOR_EACH_WORKER * self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for launcher in self._launchers.values():
            launcher.close()
        self._threads.shutdown()
        self._paired_threads.shutdown()
        for launcher in self._launchers.values():
            processes.remove_folder(launcher.scratch)  # a thread may have been writing there

    def submit(self, job: Job) -> Future[Trace]:
        """Queue a job. A failing script still gives a trace; the future raises if it can't run."""
        threads = self._paired_threads if job.watch.lockstep else self._threads
        return threads.submit(contextvars.copy_context().run, self._run, job, _environment())

    def run(self, job: Job) -> Trace:
        return self.submit(job).result()

    def gpus(self) -> hardware.Gpus:
        return hardware.list_gpus()

    def _run(self, job: Job, environment: dict[str, str]) -> Trace:
        return self._adapter.run(job, _code_of(job), lambda job: self._admitted(job, environment))

    def _admitted(self, job: Job, environment: dict[str, str]) -> Trace:
        """Run a job, and once more alone if it failed in a way that its neighbours could cause."""
        gpus = self._gpus_for(job)
        for alone in (False, True):
            with self._slots.taken_by(job), self._admission.turn(job, gpus, alone=alone) as turn:
                if job.device is not None:
                    environment = environment | {"CUDA_VISIBLE_DEVICES": turn.gpu or ""}
                trace = self._repeatably(turn, environment, may_use_gpu=bool(gpus))
                self._admission.learn(turn, trace)
            # A partner in lockstep cannot start again.
            if not (trace.outcome.starved and turn.had_company) or job.watch.lockstep:
                break
        return trace

    def _repeatably(self, turn: Turn, environment: dict[str, str], *, may_use_gpu: bool) -> Trace:
        """On a GPU, try strict determinism first. Under less, attention does not repeat."""
        job = turn.job
        if not may_use_gpu:
            return self._isolated(_Start(turn, environment, None))
        code = _code_of(job)
        if code not in self._not_strict:
            trace = self._isolated(_Start(turn, environment, Determinism.STRICT))
            if job.watch.lockstep or (refusal := _refused_operation(trace)) is None:
                return trace
            self._not_strict[code] = refusal
        trace = self._isolated(_Start(turn, environment, Determinism.WHERE_POSSIBLE))
        if _refused_operation(trace) is None:  # or the script has asked for strictness itself
            trace.notes.append(
                f"torch has no deterministic {self._not_strict[code]}, so the script ran without "
                "strict determinism and may not repeat"
            )
        return trace

    def _isolated(self, start: _Start) -> Trace:
        try:
            return self._under_overlays_or_view(start)
        except ServerLost:
            return self._under_overlays_or_view(start)

    def _under_overlays_or_view(self, start: _Start) -> Trace:
        """Under overlays if they serve, and else under the view, which reaches every folder."""
        job = start.turn.job
        code, refusal = _code_of(job), None
        if code not in self._needs_view:
            try:
                return self._attempt(start, overlays=True)
            except CannotMount:
                pass
            except (NeedsView, WriteRefused) as error:
                refusal = error if isinstance(error, WriteRefused) else None
                if job.watch.lockstep is not None:  # its partner cannot start again
                    raise refusal or CannotJudge("the script does not repeat") from None
                self._needs_view.add(code)
        try:
            return self._attempt(start, overlays=False)
        except WriteRefused as error:
            self._needs_view.discard(code)
            raise refusal or error from None

    def _attempt(self, start: _Start, *, overlays: bool) -> Trace:
        job, environment, method = start.turn.job, start.environment, self._start_method
        if start.determinism is not None and method == "fork":
            method = FORK_FOR_GPU
        launcher = self._launcher(method, environment)
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(dir=launcher.scratch))
            (folder / JOB_FILE).write_bytes(pickle.dumps((job, start.determinism)))
            area, scratch = str(folder / AREA_FOLDER), str(launcher.scratch)
            plan = plan_for(job.target, job.files, area, scratch, environment)
            if overlays and (not plan.use_overlays or plan.project in self._cannot_mount):
                raise CannotMount
            carried = () if job.carry is None else (job.carry.folder,)
            writable = (*plan.writable, *carried)
            plan = dataclasses.replace(plan, use_overlays=overlays, writable=writable)
            (folder / PLAN_FILE).write_bytes(pickle.dumps(plan))
            worker = launcher.start(folder, environment)
            limits = self._budget, self._admission, Policy(plan.network)
            try:
                return Supervisor(start.turn, folder, worker, *limits).wait()
            except CannotMount:
                self._cannot_mount.add(plan.project)
                raise
        except OSError as error:
            if launcher.failure:
                raise ServerLost(launcher.failure) from None
            raise CannotJudge(f"cannot use {launcher.scratch}: {error.strerror}") from None
        finally:
            if folder is not None:
                processes.remove_folder(folder)

    def _launcher(self, method: str, environment: dict[str, str]) -> Launcher:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if method in self._launchers and self._launchers[method].failure:
                self._launchers.pop(method).close()
            if method not in self._launchers:
                # With the GPUs hidden, an import that touched CUDA would leave no sign of it.
                hidden = {} if method == FORK_FOR_GPU else {"CUDA_VISIBLE_DEVICES": ""}
                # glibc counts the freed blocks in its thread cache as in use, which blurs a leak.
                tuned = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
                self._launchers[method] = Launcher(method, tuned | environment | hidden)
            return self._launchers[method]

    def _gpus_for(self, job: Job) -> list[str]:
        """The cards that the job could be given, or the one that it would take by itself."""
        if job.device is None and hardware.may_have_gpu() and not os.path.exists(_GPU_MEMORY_NODE):
            self.gpus()  # the driver makes it on first use, by a setuid helper that no job can run
        if job.device != "cuda":
            return [hardware.first_visible()] * (job.device is None and hardware.may_have_gpu())
        gpus = self.gpus()
        if not gpus.found:
            raise UsageError(gpus.why_none)
        # A mutant must meet the same kind of hardware as its reference.
        return [gpu.visible_as for gpu in gpus.found if gpu.name == gpus.found[0].name]


def _code_of(job: Job) -> int:
    script = job.contents_of(os.path.relpath(job.target.file, job.target.project.root))
    return hash((job.target, script, *sorted(job.files.items())))


def _refused_operation(trace: Trace) -> str | None:
    """What strict determinism refused. A script that catches the error may have printed it."""
    refusal = _NOT_DETERMINISTIC.search(f"{trace.outcome.traceback}\n{trace.output}")
    return None if refusal is None else refusal[1].strip()


def _start_method() -> str:
    method = os.environ.get("BUGLAB_START_METHOD") or (
        "fork" if sys.platform == "linux" else "spawn"
    )
    if method not in ("fork", "spawn"):
        raise UsageError(f"BUGLAB_START_METHOD is {method!r}; it must be fork or spawn")
    return method


def _environment() -> dict[str, str]:
    # The order of a set of strings must be the same in every run, and no window may open.
    fixed = {"MPLBACKEND": "agg", "PYTHONIOENCODING": "utf-8"}
    # Or Hydra would turn the script's exception into an exit, which has none of its frames.
    fixed["HYDRA_FULL_ERROR"] = "1"
    # With SOURCE_DATE_EPOCH, libraries such as matplotlib leave today's date out of their files.
    repeatable = {"PYTHONHASHSEED": "0", "SOURCE_DATE_EPOCH": "946684800"}
    return {**repeatable, **os.environ, **fixed, **processes.terminal_variables()}
