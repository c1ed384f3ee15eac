"""What runs in one of Ray's worker processes, which Ray keeps from one task to the next."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import ray

from buglab.execution import processes
from buglab.execution.cluster import hardware, shipping
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.trace import storage


def run_job(
    job: Job,
    run: str,
    copy: str,
    packed: list[Any],
    kind: hardware.NodeKind,
    sharers: dict[str, int],
) -> str | None:
    """Run a job and return its serialised trace, or None if the GPU is of the wrong kind.

    `packed` is a reference in a list, which Ray does not fetch until it is needed. `sharers` says,
    by node, how many jobs may share its memory.
    """
    if kind.gpu and hardware.kind_here(with_gpu=True) != kind:
        return None
    base = _copies(run) / copy
    if not base.exists():
        shipping.unpack(ray.get(packed[0]), base)
    neighbours = 1 if kind.gpu else sharers.get(ray.get_runtime_context().get_node_id(), 1)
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
