"""Runs jobs on a Ray cluster. Each is an ordinary local job on the node that gets it."""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from unittest import mock

from buglab.errors import CannotJudge, UsageError
from buglab.execution import processes
from buglab.execution.cluster import shipping
from buglab.execution.cluster.shipping import Shipment
from buglab.execution.hardware import Gpu, Gpus, usable_cores
from buglab.execution.job import Job
from buglab.execution.runner import Cancelled
from buglab.execution.settings import settings_for
from buglab.execution.target import PACKAGE_FOLDER
from buglab.trace import storage
from buglab.trace.model import Trace

if TYPE_CHECKING:
    from buglab.execution.cluster.pool import NodePool

_MOST_LOSSES = 4
_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 15
_OBJECT_STORE_BYTES = 2**30
_LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is Ray's switch for loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Keeps this machine's other users out, and Ray from saving a token in the home directory.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(32).hex(),
}
_FIRST_WITH_TOKEN = (2, 52)
_CONNECT_SECONDS = 10


class RayRunner:
    """Runs jobs on Ray, inside a `with` block. With no address it starts a local instance.

    Ray is imported only inside methods, once the connection has set the switches that it reads.
    """

    def __init__(self, address: str | None = None, workers: int | None = None) -> None:
        _require_ray()
        self.workers = workers or usable_cores()  # on a cluster, settled on entering
        self._address, self._asked_workers = address, workers
        self._ships = address is not None  # a local instance sees the project where it is
        self._run_name = os.urandom(6).hex()
        self._shipments: dict[Path, Shipment] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_connected(self._address, self.workers))
            from buglab.execution.cluster.pool import NodePool

            self._cpus, self._gpus = NodePool("CPU", self._wait), NodePool("GPU", self._wait)
            slots = sum((self._cpus.nodes() or self._gpus.nodes()).values())
            if not slots:
                raise CannotJudge(self._cpus.why_empty)
            self.workers = self._asked_workers or slots
            stack.callback(self._remove_copies)
            self._threads = ThreadPoolExecutor(self.workers, "buglab-ray")
            stack.callback(self._threads.shutdown, cancel_futures=True)
            stack.callback(self._closed.set)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def submit(self, job: Job) -> Future[Trace]:
        """Queue a job. A cluster gets the project once, as it is at its first job."""
        import ray

        job = shipping.with_import_path(job)
        if not self._ships:
            return self._threads.submit(self._run, job, None)
        folder = shipping.folder_to_ship(job.target)
        with self._lock:
            if folder not in self._shipments:
                wanted = job.target.file, *map(Path, settings_for(job.target).ship)
                name, (packed, note) = str(len(self._shipments)), shipping.pack(folder, wanted)
                self._shipments[folder] = Shipment(self._run_name, name, ray.put(packed), note)
        return self._threads.submit(self._run, job, self._shipments[folder])

    def run(self, job: Job) -> Trace:
        return self.submit(job).result()

    def gpus(self) -> Gpus:
        """The GPUs that jobs will get: those of the cluster's most plentiful kind."""
        nodes, kind = self._gpus.nodes(), self._gpus.kind
        if not nodes or kind is None:
            return Gpus(why_none=f"no CUDA device: {self._gpus.why_empty}")
        names = (f"{node[:8]}:{index}" for node, count in nodes.items() for index in range(count))
        return Gpus(tuple(Gpu(name, kind.gpu, kind.has_bf16) for name in names))

    def _run(self, job: Job, shipment: Shipment | None) -> Trace:
        """Run a job. Retry if Ray loses it, or alone if other jobs may have starved it."""
        asked = job.device
        if job.device != "cpu":
            self._gpus.nodes()
            if job.device == "cuda" and self._gpus.kind is None:
                raise UsageError(self.gpus().why_none)
            # A task is given one GPU, which ranks share only if the user has asked for CUDA.
            fits_gpu = self._gpus.kind and (asked == "cuda" or job.nproc == 1)
            job = dataclasses.replace(job, device="cuda" if fits_gpu else "cpu")
        pool = self._gpus if job.device == "cuda" else self._cpus
        alone, causes = False, list[str]()
        while len(causes) < _MOST_LOSSES:
            trace = self._attempt(pool, job, shipment, alone=alone)
            if isinstance(trace, str):
                causes.append(trace)
            elif trace.outcome.starved and pool.shares_nodes() and not alone:
                alone, causes = True, []
            else:
                for rank in trace.ranks:
                    rank.setup.device = asked  # as a local run records it
                if shipment and shipment.note:
                    trace.notes.append(shipment.note)
                    if trace.outcome.traceback:  # a failed run shows no notes
                        trace.outcome.traceback += f"note: {shipment.note}\n"
                return trace
        raise CannotJudge(f"Ray lost a job {_MOST_LOSSES} times; the last time: {causes[-1]}")

    def _attempt(
        self, pool: "NodePool", job: Job, shipment: Shipment | None, *, alone: bool
    ) -> Trace | str:
        """Return the trace, even of a script that crashed, or else why Ray lost the job."""
        import ray

        from buglab.execution.cluster.pool import cause_of, on_nodes, run_job

        try:
            if not (nodes := pool.nodes()):
                raise CannotJudge(pool.why_empty)
            needs = pool.whole_node() if alone else pool.needs_of(job.nproc)
            task = pool.task(run_job).options(**needs, **on_nodes(*nodes))
            result = task.remote(job, shipment, pool.kind, {} if alone else pool.cpus)
            # Ray would wait for ever for a node that has gone.
            stored = self._wait(result, lambda: any(node in nodes for node in pool.nodes()))
        except ray.exceptions.RayTaskError as error:
            raise CannotJudge(f"a Ray worker could not run a job: {cause_of(error)}") from None
        except (ray.exceptions.RayError, TimeoutError) as error:
            pool.invalidate()
            return cause_of(error) or "its node left the cluster"
        return "it was given a GPU of another kind" if stored is None else storage.loads(stored)

    def _wait(self, result: Any, may_come: Callable[[], bool]) -> Any:
        import ray

        while not ray.wait([result], timeout=_POLL_SECONDS)[0]:
            if self._closed.is_set() or not may_come():
                ray.cancel(result, force=True)
                raise Cancelled if self._closed.is_set() else TimeoutError
        return ray.get(result)

    def _remove_copies(self) -> None:
        import ray

        from buglab.execution.cluster.pool import on_nodes, remove_copies

        if not self._shipments:
            return
        with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
            remove = ray.remote(num_cpus=0)(remove_copies)
            used = self._cpus.slots | self._gpus.slots
            tasks = [remove.options(**on_nodes(n)).remote(self._run_name) for n in used]
            ray.wait(tasks, num_returns=len(tasks), timeout=_CLEAN_UP_SECONDS)


def _require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            "Ray is not installed; it comes with buglab's `ray` extra: "
            "run `pip install '.[ray]'` in buglab's folder"
        )


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Keep a Ray instance on loopback. The instance must start and end inside this block."""
    release = importlib.metadata.version("ray")
    if tuple(map(int, release.split(".")[:2])) < _FIRST_WITH_TOKEN:
        raise UsageError(
            f"a local instance of Ray {release} would be open to this machine's other users; "
            "upgrade to Ray 2.52 or later, or leave out --ray"
        )
    with mock.patch.dict(os.environ, _LOCAL_ONLY):
        importlib.import_module("ray")
        with (
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
            # which then only queries the cloud providers' metadata servers.
            mock.patch("ray._private.node.Node.start_api_server", _no_dashboard),
        ):
            yield


def _no_dashboard(node: Any, **options: object) -> None:
    node._webui_url = ""


def _require_listener(address: str) -> None:
    """Fail at once on a wrong address, which Ray would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise UsageError(f"{address!r} is not a Ray address; give HOST:PORT or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot connect to Ray at {address}: {error}") from None


@contextlib.contextmanager
def _connected(address: str | None, cpus: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        if address is None:
            stack.enter_context(local_only())
            # Not the usual temporary folder: Ray's sockets need a short path.
            folder = tempfile.mkdtemp(prefix="buglab-", dir="/tmp")
            stack.callback(processes.remove_folder, folder)
            options = {
                "address": "local",
                "num_cpus": cpus,
                "include_dashboard": False,
                "object_store_memory": _OBJECT_STORE_BYTES,
                "_temp_dir": folder,
            }
        else:
            _require_listener(address)
        import ray

        if ray.is_initialized():
            raise UsageError("this process is connected to Ray already; buglab needs its own")
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(ray.shutdown)
        # Under `uv run`, Ray would upload the whole working directory, with any secrets in it.
        uv_switch = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
        stack.enter_context(mock.patch(uv_switch, False, create=True))
        try:
            # Always ship this buglab, because another version on a node would record differently.
            shipped = {"py_modules": [str(PACKAGE_FOLDER)], "excludes": ["__pycache__"]}
            ray.init(
                **options, runtime_env=shipped, log_to_driver=False, logging_level=logging.ERROR
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if address is None:
                raise CannotJudge(f"cannot start a local Ray instance: {cause}") from None
            raise UsageError(f"cannot connect to Ray at {address}: {cause}") from None
        yield
