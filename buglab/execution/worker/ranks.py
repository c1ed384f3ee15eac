"""Starts the ranks of a job, for `--nproc` or for `mp.spawn`, and stops them when they hang."""

import _thread
import dis
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.spawn
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FrameType
from typing import Any

import torch.multiprocessing
from torch.multiprocessing.spawn import start_processes

from buglab.execution import processes
from buglab.execution.status import (
    TIMEOUT_SIGNAL,
    UPDATES_COUNTER,
    WAITING_COUNTER,
    Status,
    Topic,
    counter,
    exit_now,
    launch_folder,
    read_counter,
)
from buglab.execution.worker import unprobed
from buglab.probe import missing_gpu, setup
from buglab.probe.process_groups import ProcessGroups

_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.01, 0.2
# How long all running ranks must have waited for one another to count as deadlocked. The wait is
# shorter once a rank has reached the step limit or has failed.
_DEADLOCK_SECONDS, _CAPPED_SECONDS, _FAILED_SECONDS = 2.0, 0.5, 0.1
_SETTLING_SECONDS = 1.0  # for the others to reach a collective or a failure, once one has failed
_STOPPING_SECONDS = 2.0  # for a rank to react to the order to stop
_TICK_SECONDS = 0.05
# A rank is idle below this share of a core. gloo's threads and a polled file store use a little.
_IDLE_SHARE = 0.1
# DDP's collectives are made by native code, in its forward and in the backward pass.
_WAITING_PACKAGES = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "torch.futures")
_TORCH = ("torch.", missing_gpu.__name__)
_TOO_MANY_DESCRIPTORS = "too many fds"
_fork_server: dict[str, object] = {}  # attributes for multiprocessing's `ForkServer`


@dataclass(frozen=True)
class Rank:
    launch: int  # a script can call `mp.spawn` more than once
    number: int
    world_size: int


def torchrun_variables(rank: int, world_size: int) -> dict[str, str]:
    """The environment that torchrun gives a rank on one machine. Nothing listens at the port."""
    numbers = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "GROUP_WORLD_SIZE": 1,
        "MASTER_PORT": 29_500,
    }
    names = {"MASTER_ADDR": "127.0.0.1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    return names | {name: str(number) for name, number in numbers.items()}


class Launch:
    """Ranks that start together.

    A rank that has ended stays alive until all have, so that it breaks no other rank's connection.
    """

    def __init__(self, status: Status, number: int, size: int) -> None:
        self._status, self._folder = status, launch_folder(status.folder, number)
        self._folders = [self._folder / str(rank) for rank in range(size)]
        self._processes: list[BaseProcess] = []

    def start(self, entry: Callable[[int], None], method: str, *, daemon: bool = False) -> Any:
        """Call `entry(rank)` in new processes, and return torch's `ProcessContext` of them."""
        preparation_data = multiprocessing.spawn.get_preparation_data

        def without_script(name: str) -> dict[str, Any]:
            """A rank seeds itself, and imports the script once its probe is in state."""
            data = preparation_data(name)
            left_out = ("init_main_from", setup.SPAWN_KEY)
            return {key: data[key] for key in data if not key.startswith(left_out)}

        for folder in self._folders:
            folder.mkdir(parents=True)
        multiprocessing.spawn.get_preparation_data = without_script
        try:
            with unprobed.starting_ranks(self._status):
                context = start_processes(entry, (), len(self._folders), False, daemon, method)
        except Exception:  # such as a pickling error, which the script may handle
            processes.remove_folder(self._folder)
            raise
        finally:
            multiprocessing.spawn.get_preparation_data = preparation_data
        self._processes = context.processes
        return context

    def watch(self) -> None:
        """Wait until the ranks have all ended, or stop them once they cannot go on."""
        start, deadline = time.monotonic(), float("inf")
        while running := self._running():
            statuses = set(self._endings().values()) - {"finished"}
            patience = _CAPPED_SECONDS if statuses else _DEADLOCK_SECONDS
            if statuses - {"capped"}:
                patience = _FAILED_SECONDS
                deadline = min(deadline, time.monotonic() + _SETTLING_SECONDS)
            ticks = min(read_counter(folder / WAITING_COUNTER) for folder in running)
            if ticks * _TICK_SECONDS >= patience or time.monotonic() > deadline:
                self.stop()
                break
            # Polling takes a core from one rank, which stalls them all. So poll less as time
            # passes.
            time.sleep(min(_POLL_SECONDS * (1 + time.monotonic() - start), _SLOWEST_POLL_SECONDS))

    def has_finished(self) -> bool:
        return list(self._endings().values()) == ["finished"] * len(self._folders)

    def stop(self) -> None:
        """Tell each rank to write its trace now, and wait for that."""
        self._status.add(Topic.STOP, self._folder)
        deadline = time.monotonic() + _STOPPING_SECONDS
        while running := self._running():
            is_writing = any(self._status.has_for(Topic.ENDING, folder) for folder in running)
            if not is_writing and time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)

    def release(self) -> None:
        """Let the ranks exit."""
        self._status.add(Topic.RELEASE, self._folder)

    def _running(self) -> list[Path]:
        for folder, process in zip(self._folders, self._processes, strict=False):
            if process.exitcode is not None and folder not in self._endings():
                self._status.add(Topic.ENDED, [folder, "died", process.exitcode])
        ended = self._endings()
        return [folder for folder in self._folders if folder not in ended]

    def _endings(self) -> dict[Path, str]:
        endings = self._status.rank_endings()
        return {folder: endings[folder][0] for folder in self._folders if folder in endings}


def await_release(status: Status, rank_folder: Path) -> None:
    while not status.has_for(Topic.RELEASE, rank_folder.parent):
        time.sleep(_POLL_SECONDS)


def start_hang_detector(
    status: Status, folder: Path, groups: ProcessGroups, end_waiting: Callable[[FrameType], None]
) -> None:
    """Start a thread that reports whether this rank is waiting, and that ends it when told to.

    A rank that waits in a collective runs no signal handler, so its main thread can do neither.
    Call this from the main thread. `threading` does not list the new thread, or wait for it.
    """
    arguments = threading.get_ident(), status, folder, groups, end_waiting
    _thread.start_new_thread(_detect_hangs, (*arguments, counter(folder / WAITING_COUNTER)))


def _detect_hangs(
    main: int,
    status: Status,
    folder: Path,
    groups: ProcessGroups,
    end_waiting: Callable[[FrameType], None],
    publish: Callable[[int], None],
) -> None:
    """Publish for how many ticks the main thread has been idle in the same collective call.

    Under NCCL the call returns at once, and the rank spins in a later read of the result. So there
    this counts how long one collective has been running on the GPU.
    """
    state, ticks, cpu_before = None, 0, 0.0
    while True:
        time.sleep(_TICK_SECONDS)
        is_idle = time.process_time() - cpu_before < _IDLE_SHARE * _TICK_SECONDS * (ticks + 1)
        waits_at: object = groups.running_collective()
        if waits_at is None and is_idle:
            waits_at = _collective_call_site(main)
        last_state, state = state, (waits_at, read_counter(folder / UPDATES_COUNTER))
        if waits_at is not None and state == last_state:
            ticks += 1
        else:
            ticks, cpu_before = 0, time.process_time()
        publish(ticks)
        if status.has_for(Topic.STOP, folder.parent):
            if ticks:
                end_waiting(sys._current_frames()[main])
            elif waits_at is None and _collective_call_site(main) is None:
                signal.pthread_kill(main, TIMEOUT_SIGNAL)


def _collective_call_site(thread: int) -> tuple[int, int] | None:
    """Must not block, because holding a frame keeps the script's tensors alive."""
    frame = sys._current_frames()[thread]
    return (id(frame), frame.f_lasti) if _is_in_collective(frame) else None


def _is_in_collective(innermost: FrameType) -> bool:
    frame: FrameType | None = innermost
    while frame is not None and (module := str(frame.f_globals.get("__name__"))).startswith(_TORCH):
        if module.startswith(_WAITING_PACKAGES):
            return not module.startswith("torch.distributed.checkpoint")  # which waits for a disk
        frame = frame.f_back
    return _calls_wait(innermost)


def _calls_wait(frame: FrameType) -> bool:
    """Whether the frame is inside a native `wait()`, as for an asynchronous collective."""
    if "wait" not in frame.f_code.co_names:
        return False
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    loads = (each for each in reversed(done) if "CALL" not in each.opname)
    return bool(next(loads).argval == "wait")


@dataclass(frozen=True)
class Call:
    """The function given to `mp.spawn`. A new process unpickles it after importing the script."""

    function: Callable[..., object]
    args: tuple[Any, ...]

    def __call__(self, rank: int) -> None:
        self.function(rank, *self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle it now, because queues and shared tensors can be pickled only as a process starts.
        return _PickledCall, (bytes(ForkingPickler.dumps((self.function, self.args))),)


@dataclass(frozen=True)
class _PickledCall:
    data: bytes

    def __call__(self, rank: int) -> None:
        Call(*pickle.loads(self.data))(rank)


def intercept_spawn(launch: Callable[[Call, int, bool, str], Any]) -> None:
    """Send `mp.spawn` to `launch(call, nprocs, daemon, start_method)`."""

    def start_processes(
        fn: Callable[..., object],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
    ) -> Any:
        context = launch(Call(fn, args), nprocs, daemon, start_method)
        while join and not context.join():
            pass
        return None if join else context

    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        vars(module)["start_processes"] = start_processes


def start_untouched(launch: Launch, entry: Callable[[int], None], *, daemon: bool) -> Any:
    """Start ranks that have run nothing of the script, from the fork server if there is one."""
    if _fork_server:
        # Lend it only for this call, so that the script's own multiprocessing does not use it.
        server = vars(vars(multiprocessing.forkserver)["_forkserver"])
        scripts_own = dict(server)
        server.update(_fork_server)
        try:
            return launch.start(entry, "forkserver", daemon=daemon)
        except ValueError as error:  # each shared tensor takes a descriptor
            if str(error) != _TOO_MANY_DESCRIPTORS:
                raise
        finally:
            server.update(scripts_own)
    return launch.start(entry, "spawn", daemon=daemon)


def watch_in_thread(launch: Launch, context: Any) -> None:
    """Let the script go on if every rank finishes, and otherwise end the worker."""

    def watch() -> None:
        launch.watch()
        if launch.has_finished():
            launch.release()
        else:
            os.kill(os.getpid(), TIMEOUT_SIGNAL)
            threading.Event().wait()

    def join(timeout: float | None = None, *args: Any, **kwargs: Any) -> bool:
        watcher.join(timeout)
        return not watcher.is_alive() and bool(join_processes(timeout, *args, **kwargs))

    watcher = threading.Thread(target=watch, name="buglab-ranks")
    join_processes, context.join = context.join, join
    watcher.start()


def start_fork_server() -> None:
    """Fork this process before the script starts, to serve as a fork server for ranks.

    A rank that is forked from it behaves like a new interpreter, but need not import torch.
    """
    address = multiprocessing.connection.arbitrary_address("AF_UNIX")  # type: ignore[attr-defined]
    alive, keep_alive = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        if not (pid := os.fork()):
            try:
                os.close(keep_alive)
                multiprocessing.forkserver.main(listener.detach(), alive, [])
            finally:
                exit_now(0)
    os.close(alive)
    _fork_server.update(
        _forkserver_address=address, _forkserver_alive_fd=keep_alive, _forkserver_pid=pid
    )
