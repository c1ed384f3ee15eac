"""Running a script with and without the probe, in two processes that take turns.

They swap at every printed line, so whatever else the machine does falls on both alike.
"""

import builtins
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.execution.worker.user_code import UserCode
from buglab.trace import storage

WORKLOAD = Path(__file__).with_name("workload.py")


@dataclass
class Side:
    turns: list[float] = field(default_factory=list)  # CPU seconds, up to the last printed line
    lines: list[str] = field(default_factory=list)
    ending: float = 0.0  # CPU seconds to complete and encode the trace
    peak_rss: int = 0
    updates: int = 0
    parameters: int = 0
    trace_bytes: int = 0


def run_pair(
    script: Path, args: Sequence[object] = (), *, on_device: bool = False
) -> tuple[Side, Side]:
    """The plain side, then the probed one. On a device, the turns are in wall time."""
    from buglab.execution.worker.process import warm_up

    if not on_device:
        warm_up()
    job = Job(script_target(script, [str(arg) for arg in args]))
    context = multiprocessing.get_context("spawn" if on_device else "fork")
    processes, connections = [], []
    for probed in (False, True):
        ours, theirs = context.Pipe()
        given = job, probed, on_device, theirs
        processes.append(context.Process(target=_side, args=given, daemon=True))
        processes[-1].start()
        theirs.close()
        connections.append(ours)
    sides: list[Side | None] = [None, None]
    while None in sides:
        for index, connection in enumerate(connections):
            if sides[index] is None:
                try:
                    connection.send(None)
                    sides[index] = connection.recv()
                except (EOFError, OSError):
                    raise ChildProcessError(f"{script.name} failed; its error is above") from None
    for process in processes:
        process.join()
    plain, probed = sides
    if plain.lines != probed.lines:
        raise ChildProcessError(f"{script.name} printed something else under the probe")
    return plain, probed


def _side(job: Job, probed: bool, on_device: bool, connection: Connection) -> None:
    import torch

    from buglab.probe import setup
    from buglab.probe.context import Options
    from buglab.probe.probe import Probe

    torch.set_num_threads(1)
    clock = time.perf_counter if on_device else time.process_time
    if on_device:
        setup.make_cuda_repeat()
    elif hasattr(os, "sched_setaffinity"):  # cores can differ in speed
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    setup.keep_freed_pages()  # on both sides, or chance would move the time by a tenth
    side, code = Side(), UserCode(job, ())
    probe = Probe(code, Options(), sys.exit) if probed else None

    def swap(line: str) -> None:
        nonlocal start
        side.turns.append(clock() - start)
        side.lines.append(line)
        connection.send(None)
        connection.recv()
        start = clock()

    builtins.print = swap
    connection.recv()
    start = clock()
    code.run()
    if probe is not None:
        trace = probe.finish()
        if trace.notes:
            sys.exit(f"the probe did not see everything: {trace.notes}")
        side.updates, side.trace_bytes = trace.steps, len(storage.dumps(trace))
        side.parameters = sum(cohort.values for cohort in trace.cohorts)
    side.ending = clock() - start
    unit = 1 if sys.platform == "darwin" else 1024
    side.peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    connection.send(side)
