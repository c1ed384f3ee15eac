"""Runs jobs on this machine, several at a time, and retries those that need other conditions.

A trial of a few updates shows how many batches each update takes. If a cut then makes the script
raise, the job runs again with that loader left whole.
"""

import dataclasses
import os
import pickle
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self

from buglab.analysis.endings import lacked_gpu, lacked_gpu_for_each_rank
from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run
from buglab.errors import CannotJudge, UsageError
from buglab.execution import hardware, processes
from buglab.execution.isolation.plan import CannotMount, NeedsView, Plan, WriteRefused, plan_for
from buglab.execution.job import NOT_DETERMINISTIC, Determinism, Job
from buglab.execution.scheduler import Scheduler, Turn
from buglab.execution.server import FORK_FOR_GPU, Launcher, ServerLost
from buglab.execution.status import JOB_FILE
from buglab.execution.supervisor import Supervisor
from buglab.trace.events import Backward, LoaderPass
from buglab.trace.model import Trace
from buglab.trace.watch import UPDATES_IN_A_PASS, Cuts, Watch

_MEMORY_FOR_JOBS = 0.9  # of what is free when the runner starts
_WROTE_DIFFERENTLY = "the script does not repeat: it changed other files than in its earlier run"
_TRIAL_UPDATES = 3
_TRIAL_CUTS = Cuts(batches=512)  # enough for any usual accumulation, and it bounds an evaluation


class Runner(Protocol):
    def submit(self, job: Job) -> Future[Trace]: ...

    def gpus(self) -> hardware.Gpus: ...


class Cancelled(Exception):
    """The runner was closed while the job ran."""


@dataclasses.dataclass
class _Needs:
    """What earlier attempts have shown that one version of a script needs.

    Later jobs start with it. That saves time, and a job in lockstep cannot be tried twice.
    """

    view: bool = False  # overlays cannot do what it asks
    refused_operation: str | None = None  # strict determinism has no kernel for this
    # By `_hardware_asked_for`: the changes to a job that let the CPU stand in for a GPU.
    stand_ins: dict[Hashable, dict[str, Any]] = dataclasses.field(default_factory=dict)
    cuts: dict[Hashable, Cuts] = dataclasses.field(default_factory=dict)


class LocalRunner:
    """Runs jobs in local processes. Use it in a `with` block, whose end kills them all."""

    def __init__(self, workers: int | None = None, *, part_of_memory: float = 1.0) -> None:
        if sys.platform == "win32":
            raise UsageError("buglab cannot protect a script's files on Windows; run it in WSL")
        self.workers = workers or hardware.usable_cores()
        self._start_method = _start_method()
        memory = int(_MEMORY_FOR_JOBS * part_of_memory * hardware.free_memory())
        self._scheduler = Scheduler(self.workers, memory)
        self._is_closed = False
        self._lock = threading.Lock()
        self._launchers: dict[str, Launcher] = {}
        self._cannot_mount: set[tuple[str, ...]] = set()
        self._needs: dict[int, _Needs] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
        self._scheduler.shut_down(wait=False)
        for launcher in self._launchers.values():
            launcher.close()
        self._scheduler.shut_down(wait=True)
        for launcher in self._launchers.values():
            processes.remove_folder(launcher.scratch)  # a thread may have been writing there

    def submit(self, job: Job) -> Future[Trace]:
        """Queue a job. A failing script still gives a trace; the future raises if it can't run."""
        environment = _environment()
        return self._scheduler.submit(job, lambda: self._run(job, environment))

    def run(self, job: Job) -> Trace:
        return self.submit(job).result()

    def gpus(self) -> hardware.Gpus:
        return hardware.list_gpus()

    def _run(self, job: Job, environment: dict[str, str]) -> Trace:
        needs, key = self._needs.setdefault(_code_of(job), _Needs()), _hardware_asked_for(job)
        plan = plan_for(job.target, job.files, environment)

        def run(job: Job) -> Trace:
            return self._run_with_retries(job, plan, environment, needs)

        if not job.short or job.cuts is not None:
            return run(job)
        trace, needs.cuts[key] = run_shortened(job, run, needs.cuts.get(key))
        return trace

    def _run_with_retries(
        self, asked: Job, plan: Plan, environment: dict[str, str], needs: _Needs
    ) -> Trace:
        """Try a job until its result is the script's own doing, and not that of its conditions.

        Each retry changes one condition, and only once, so the loop ends.
        """
        key, in_lockstep = _hardware_asked_for(asked), asked.watch.lockstep is not None
        stand_in, strict = needs.stand_ins.get(key, {}), needs.refused_operation is None
        overlays = plan.use_overlays and not needs.view and plan.project not in self._cannot_mount
        alone = lost_server = False
        first_refusal: WriteRefused | None = None
        while True:
            job = dataclasses.replace(asked, **stand_in)
            gpus = hardware.gpus_for(job.device)
            determinism = Determinism.STRICT if strict else Determinism.WHERE_POSSIBLE
            plan = dataclasses.replace(plan, use_overlays=overlays)
            try:
                with self._scheduler.turn(job, gpus, alone=alone) as turn:
                    trace = self._attempt(turn, plan, environment, determinism if gpus else None)
                    self._scheduler.learn(turn, trace)
            except ServerLost:
                if lost_server:
                    raise
                lost_server = True
                continue
            except CannotMount:
                self._cannot_mount.add(plan.project)
                overlays = False
                continue
            except (NeedsView, WriteRefused) as error:
                if isinstance(error, WriteRefused):
                    first_refusal = first_refusal or error
                if in_lockstep or not overlays:
                    needs.view = False
                    raise first_refusal or CannotJudge(_WROTE_DIFFERENTLY) from None
                overlays, needs.view = False, True  # the view reaches every folder
                continue
            refused_operation = _refused_operation(trace) if gpus else None
            if in_lockstep:
                break
            if strict and refused_operation:
                strict, needs.refused_operation = False, refused_operation
            elif trace.outcome.starved and turn.had_company and not alone:
                alone = True
            elif not stand_in and (stand_in := _stand_in_for(job, trace)):
                alone, needs.stand_ins[key] = False, stand_in
            else:
                break
        # If torch still refuses an operation, the script has asked for strictness itself.
        if gpus and not strict and not refused_operation:
            trace.notes.append(
                f"torch has no deterministic {needs.refused_operation}, so the script ran without "
                "strict determinism and may not repeat"
            )
        for rank in trace.ranks if stand_in else ():  # a setup records what the user asked for
            rank.setup.device, rank.setup.as_gpu = asked.device, asked.as_gpu
        return trace

    def _attempt(
        self, turn: Turn, plan: Plan, environment: dict[str, str], determinism: Determinism | None
    ) -> Trace:
        """Run the job once, in a new folder. `determinism` is None if it can see no GPU."""
        job, method = turn.job, self._start_method
        if job.device is not None:
            environment = environment | {"CUDA_VISIBLE_DEVICES": turn.gpu or ""}
        if determinism is not None and method == "fork":
            method = FORK_FOR_GPU
        launcher = self._launcher(method, environment)
        folder = None
        try:
            folder = Path(tempfile.mkdtemp(dir=launcher.scratch))
            carried = () if job.carry is None else (job.carry.folder,)
            plan = plan.placed_in(folder, launcher.scratch, *carried)
            (folder / JOB_FILE).write_bytes(pickle.dumps((job, determinism, plan)))
            return Supervisor(turn, launcher.start(plan, environment), self._scheduler).wait()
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
                # The server for GPU jobs must see the GPUs, to notice if an import touches CUDA.
                hidden = {} if method == FORK_FOR_GPU else {"CUDA_VISIBLE_DEVICES": ""}
                # glibc counts the freed blocks in its thread cache as in use, which hides a leak.
                # Huge pages spare a job most of the page faults of its large tensors.
                tuned = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1"}
                # On a busy machine, OpenMP's threads would use up their turns in spinning.
                tuned["GOMP_SPINCOUNT"] = "1000"
                self._launchers[method] = Launcher(method, tuned | environment | hidden)
            return self._launchers[method]


def _code_of(job: Job) -> int:
    """A number that is equal for jobs that run the same source with the same arguments."""
    script = job.contents_of(os.path.relpath(job.target.file, job.target.project.root))
    return hash((job.target, script, *sorted(job.files.items())))


def _hardware_asked_for(job: Job) -> Hashable:
    return job.nproc, job.device, job.as_gpu


def _stand_in_for(job: Job, trace: Trace) -> dict[str, Any]:
    """If the script failed for lack of a GPU, the changes that let the CPU stand in for one.

    A script that can do without a GPU never gets a stand-in, so it keeps its own CPU path.
    """
    if job.as_gpu or job.device == "cuda":
        return {}
    if lacked_gpu_for_each_rank(trace):  # it had one GPU, so it must stay on its GPU path
        return {"device": "cpu", "as_gpu": True}
    if lacked_gpu(trace) and "cuda" not in trace.environment:
        return {"device": "cpu", "stand_in": True}
    return {}


def _refused_operation(trace: Trace) -> str | None:
    """What strict determinism refused. A worker notes an error that the script has caught."""
    said = (trace.outcome.traceback, trace.output, *trace.notes)
    refusal = NOT_DETERMINISTIC.search("\n".join(said))
    return None if refusal is None else refusal[1].strip()


def _start_method() -> str:
    default = "fork" if sys.platform == "linux" else "spawn"
    method = os.environ.get("BUGLAB_START_METHOD") or default
    if method not in ("fork", "spawn"):
        raise UsageError(f"BUGLAB_START_METHOD is {method!r}; it must be fork or spawn")
    return method


def _environment() -> dict[str, str]:
    return {
        "PYTHONHASHSEED": "0",  # a set of strings must have the same order in every run
        "SOURCE_DATE_EPOCH": "946684800",  # or matplotlib and others put the date in their files
        **os.environ,
        "MPLBACKEND": "agg",  # no window may open
        "PYTHONIOENCODING": "utf-8",
        "HYDRA_FULL_ERROR": "1",  # or Hydra turns the script's exception into a bare exit
        **processes.terminal_variables(),
    }


def run_shortened(job: Job, run: Callable[[Job], Trace], cuts: Cuts | None) -> tuple[Trace, Cuts]:
    """Return the trace, and the cuts to give the next job of the same script."""
    if cuts is None:
        plain = replace(job, watch=Watch(), experiments=False, measure_memory=False, carry=None)
        cuts = _cuts_for(run(replace(plain, cuts=_TRIAL_CUTS, max_steps=_TRIAL_UPDATES)))
    trace = run(replace(job, cuts=cuts))
    if job.watch.lockstep is None and (whole := _loaders_to_leave_whole(trace)):
        fewer = replace(cuts, whole=(*cuts.whole, *whole))
        if (again := run(replace(job, cuts=fewer))).outcome.completed:
            return again, fewer
    return trace, cuts


def _cuts_for(trial: Trace) -> Cuts:
    """Cut each pass so that it ends with an update, however many batches an update takes."""
    passes = (each for each in trial.of(Backward) if each.accumulates and not each.in_closure)
    in_an_update = Counter((each.step, each.stack) for each in passes if each.step < trial.steps)
    return Cuts(UPDATES_IN_A_PASS * max(in_an_update.values(), default=1))


def _loaders_to_leave_whole(trace: Trace) -> list[int | None]:
    """The lengths of the loaders whose cut may have made the script raise.

    A training loader stays cut unless it ran out. The next run then still reaches the code that
    raised, so an error of the script's own comes back.
    """
    if trace.outcome.status != "raised":
        return []
    cut = [start for start in trace.of(LoaderPass) if start.cut]
    ran_out = "StopIteration" in f"{trace.outcome.error} {trace.outcome.message}"
    kept = set() if ran_out else {epoch.start.full_length for epoch in training_epochs(Run(trace))}
    return [each for each in dict.fromkeys(start.full_length for start in cut) if each not in kept]
