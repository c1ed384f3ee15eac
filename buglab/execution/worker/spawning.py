"""Making ranks, each under a probe, of the processes that a script starts with `mp.spawn`."""

import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch.multiprocessing

from buglab.execution import protocol
from buglab.execution.worker.launch import Launch
from buglab.execution.worker.messages import exit_now

_TOO_MANY_DESCRIPTORS = "too many fds"
_fresh_copy: dict[str, object] = {}  # as the attributes of multiprocessing's `ForkServer`


@dataclass(frozen=True)
class Call:
    """What the script wants called in each process. A new one can load it only after the script."""

    function: Callable[..., object]
    args: tuple[Any, ...]

    def __call__(self, rank: int) -> None:
        self.function(rank, *self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        # Here, since queues and shared tensors can be pickled only while a process is started.
        return _PickledCall, (bytes(ForkingPickler.dumps((self.function, self.args))),)


@dataclass(frozen=True)
class _PickledCall:
    data: bytes

    def __call__(self, rank: int) -> None:
        Call(*pickle.loads(self.data))(rank)


def intercept(launch: Callable[[Call, int, bool, str], Any]) -> None:
    """`launch` takes the call, a number of processes, `daemon` and the start method."""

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


def start_like_new(launch: Launch, entry: Callable[[int], None], *, daemon: bool) -> Any:
    """Start ranks that have seen nothing of the script, from the fresh copy if there is one."""
    if _fresh_copy:
        # Only for these: the script's own use of multiprocessing must not find it.
        server = vars(vars(multiprocessing.forkserver)["_forkserver"])
        scripts_own = dict(server)
        server.update(_fresh_copy)
        try:
            return launch.start(entry, "forkserver", daemon=daemon)
        except ValueError as error:  # each shared tensor takes one
            if str(error) != _TOO_MANY_DESCRIPTORS:
                raise
        finally:
            server.update(scripts_own)
    return launch.start(entry, "spawn", daemon=daemon)


def watch_beside_script(launch: Launch, context: Any) -> None:
    """The script goes on only if every rank finishes. Otherwise its worker is told to end."""

    def watch() -> None:
        launch.watch()
        if launch.has_finished():
            launch.release()
        else:
            os.kill(os.getpid(), protocol.TIMEOUT_SIGNAL)
            threading.Event().wait()

    def join(timeout: float | None = None, *args: Any, **kwargs: Any) -> bool:
        watcher.join(timeout)
        return not watcher.is_alive() and bool(join_processes(timeout, *args, **kwargs))

    watcher = threading.Thread(target=watch, name="buglab-ranks")
    join_processes, context.join = context.join, join
    watcher.start()


def keep_fresh_copy() -> None:
    """Fork this process, before the script has touched it, to be a fork server of ranks.

    A rank that is forked from there is as good as a new interpreter, and need not import torch.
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
    _fresh_copy.update(
        _forkserver_address=address, _forkserver_alive_fd=keep_alive, _forkserver_pid=pid
    )
