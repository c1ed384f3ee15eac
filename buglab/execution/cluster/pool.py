"""The Ray nodes that may run one device's jobs, and the tasks that run on them."""

import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from buglab.execution import hardware, processes
from buglab.execution.cluster import shipping
from buglab.execution.hardware import NodeKind
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.trace import storage

_FRESH_SECONDS = 2
_ANSWER_SECONDS = 300

# Waits for a task's result, for as long as the given condition holds.
Wait = Callable[[Any, Callable[[], bool]], Any]


def on_nodes(*nodes: str) -> dict[str, Any]:
    """Options for a task that Ray may place on any of these."""
    return {"label_selector": {"ray.io/node-id": f"in({','.join(nodes)})"}, "max_retries": 0}


def cause_of(error: BaseException) -> str:
    return str(getattr(error, "cause", None) or error).strip().partition("\n")[0]


class NodePool:
    """The nodes of one kind of hardware. The kind is chosen once."""

    def __init__(self, resource: str, wait: Wait) -> None:
        self.has_gpus = resource == "GPU"
        self.needs = {"num_cpus": 0, "num_gpus": 1} if self.has_gpus else {"num_cpus": 1}
        self.kind: NodeKind | None = None
        self.why_empty = f"the Ray cluster has no node with a {resource}"
        self.cpus: dict[str, int] = {}
        self._resource, self._wait = resource, wait
        self._kinds: dict[str, NodeKind | None] = {}
        self.slots: dict[str, int] = {}
        self._tasks: dict[object, Any] = {}
        self._refreshed_at = float("-inf")
        self._lock = threading.Lock()

    def nodes(self) -> dict[str, int]:
        """The live nodes, including any that joined later, and how many jobs each can run."""
        with self._lock:
            if time.monotonic() - self._refreshed_at > _FRESH_SECONDS:
                self._refresh()
                self._refreshed_at = time.monotonic()
            return self.slots

    def needs_of(self, ranks: int) -> dict[str, int]:
        """A job is one task, so its ranks share a node. It asks for no more than some node has."""
        return self.needs if self.has_gpus else {"num_cpus": min(ranks, max(self.slots.values()))}

    def shares_nodes(self) -> bool:
        return any(count > 1 for count in self.slots.values())

    def whole_node(self) -> dict[str, int]:
        """Every slot of the largest node, so that no other job runs there."""
        return self.needs | {"num_gpus" if self.has_gpus else "num_cpus": max(self.slots.values())}

    def invalidate(self) -> None:
        """Make `nodes` ask Ray again, as after a lost job, whose node may have gone."""
        self._refreshed_at = float("-inf")

    def task(self, function: Callable[..., object]) -> Any:
        if function not in self._tasks:
            # A Ray worker keeps the GPU that it first saw, so each GPU worker runs only one task.
            self._tasks[function] = ray.remote(max_calls=int(self.has_gpus))(function)
        return self._tasks[function]

    def _refresh(self) -> None:
        alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self.cpus |= {node: int(has.get("CPU", 0)) for node, has in alive.items()}
        slots = {node: int(has.get(self._resource, 0)) for node, has in alive.items()}
        self._ask_hardware(
            [node for node, count in slots.items() if count and node not in self._kinds]
        )
        known = {node: kind for node in slots if (kind := self._kinds.get(node))}
        if self.kind is None:
            self.kind = hardware.most_plentiful((kind, slots[n]) for n, kind in known.items())
        else:
            self.why_empty = "the Ray cluster has lost every node of the kind that this run uses"
        self.slots = {node: slots[node] for node, kind in known.items() if kind == self.kind}

    def _ask_hardware(self, nodes: list[str]) -> None:
        ask = self.task(hardware.kind_here)
        needs = self.needs | {"num_cpus": 0}
        asked = {n: ask.options(**needs, **on_nodes(n)).remote(self.has_gpus) for n in nodes}
        deadline = time.monotonic() + _ANSWER_SECONDS
        for node, answer in asked.items():
            try:
                self._kinds[node] = self._wait(answer, lambda: time.monotonic() < deadline)
            except (ray.exceptions.RayError, TimeoutError) as error:
                self._kinds[node] = None
                cause = cause_of(error) or f"it was busy for {_ANSWER_SECONDS} s"
                self.why_empty = f"no node of the Ray cluster can run the jobs: {cause}"


def run_job(
    job: Job, shipment: shipping.Shipment | None, kind: NodeKind, sharers: dict[str, int]
) -> str | None:
    """Run a job in a Ray worker. Returns its stored trace, or None on a GPU of the wrong kind.

    `sharers` says, by node, how many jobs may share its memory.
    """
    if kind.gpu and hardware.kind_here(with_gpu=True) != kind:
        return None
    neighbours = 1 if kind.gpu else sharers.get(ray.get_runtime_context().get_node_id(), 1)
    if shipment is None:
        return storage.dumps(_runner(neighbours).run(job))
    base = _copies(shipment.run) / shipment.name
    if not base.exists():
        shipping.unpack(ray.get(shipment.packed), base)
    trace = _runner(neighbours).run(shipping.relocate(job, base))
    shipping.restore_paths(trace, job, base)
    return storage.dumps(trace)


def remove_copies(run: str) -> None:
    processes.remove_folder(_copies(run))


def _copies(run: str) -> Path:
    return Path(os.path.realpath(tempfile.gettempdir()), f"buglab-ray-{run}")


@functools.cache
def _runner(neighbours: int) -> LocalRunner:
    """This process's runner. It is never closed, so that its server keeps torch imported."""
    return LocalRunner(1, part_of_memory=1 / neighbours)
