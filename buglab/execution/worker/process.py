"""The entry points of a job's processes: the worker, and the ranks that it starts."""

import atexit
import contextlib
import functools
import gc
import importlib
import linecache
import multiprocessing.process
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from buglab.execution.defaults import MAX_RANKS
from buglab.execution.isolation import installation
from buglab.execution.job import Job
from buglab.execution.status import Topic, exit_now
from buglab.execution.worker import ranks
from buglab.execution.worker.probed import ProbedProcess
from buglab.execution.worker.ranks import Launch, Rank
from buglab.execution.worker.user_code import UserCode
from buglab.execution.worker.workspace import Workspace, meet_lockstep_partner
from buglab.probe import setup
from buglab.trace import storage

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
    *("buglab.execution.server", UserCode.__module__, setup.__name__, __name__),
    ProbedProcess.__module__,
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
        # A fork inherits the garbage collector's counts, which depend on the earlier jobs. Reset
        # them, so that a job frees its reference cycles at the same points in every run.
        gc.collect()
        atexit._clear()
        workspace = Workspace(Path(folder))
        workspace.fill()
        job = workspace.job
        if job.watch.lockstep is not None:
            meet_lockstep_partner(workspace.folder.parent, job.watch.lockstep)
        if job.nproc > 1:
            launch = Launch(workspace.status, 0, job.nproc)
            entry = functools.partial(_run_rank, workspace, job.nproc)
            launch.start(entry, "fork" if is_forked else "spawn")
            _enter(workspace).watch(launch)
        if is_forked and job.may_spawn:
            ranks.start_fork_server()
        _enter(workspace).run_script()
    exit_now(1)


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
    except BaseException:
        traceback.print_exc()
    exit_now(1)


def _enter(workspace: Workspace, rank: Rank | None = None) -> ProbedProcess:
    process = ProbedProcess(workspace, rank)
    ranks.intercept_spawn(functools.partial(_spawn, workspace, process))
    return process


def _run_rank(workspace: Workspace, size: int, number: int) -> None:
    """Run the whole script as one rank, as if torchrun had started it."""
    with _exiting():
        warm_up()
        multiprocessing.current_process().name = "MainProcess"
        vars(multiprocessing.process)["_parent_process"] = None
        _enter(workspace, Rank(0, number, size)).run_script()


def _spawn(
    workspace: Workspace,
    parent: ProbedProcess,
    call: ranks.Call,
    size: int,
    daemon: bool,
    method: str,
) -> object:
    """Start the ranks that the script asks `mp.spawn` for, and return torch's context of them."""
    if why := _why_not_spawn(workspace.job, parent, size):
        workspace.status.abort(Topic.UNSUPPORTED, why)
    number = len(parent.launches)
    launch = Launch(workspace.status, number, size)
    if method == "fork":
        forked = functools.partial(_run_forked_rank, parent, number, size, call)
        context = launch.start(forked, "fork", daemon=daemon)
    else:
        new = functools.partial(_run_spawned_rank, workspace, number, size, dict(os.environ), call)
        context = ranks.start_untouched(launch, new, daemon=daemon)
    parent.add_launch(launch)
    ranks.watch_in_thread(launch, context)
    return context


def _why_not_spawn(job: Job, parent: ProbedProcess, size: int) -> str | None:
    if job.nproc > 1:
        return "it starts its ranks itself, with mp.spawn; leave out --nproc"
    if parent.rank is not None or not parent.is_current():
        return (
            "a process that it started calls mp.spawn again; guard the call with "
            '`if __name__ == "__main__":`'
        )
    if size == 0:
        return "it asks mp.spawn for 0 ranks; if that is its number of GPUs, make it use at least 2"
    return None if size <= MAX_RANKS else f"it starts {size} ranks, and {MAX_RANKS} is the most"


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
        _enter(workspace, Rank(launch, number, size)).run_script(functools.partial(call, number))


def _run_forked_rank(
    parent: ProbedProcess, launch: int, size: int, call: ranks.Call, number: int
) -> None:
    with _exiting():
        parent.continue_as(Rank(launch, number, size), functools.partial(call, number))
