"""One run of one target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from buglab.execution.target import Target
from buglab.trace.model import Setup

DEFAULT_STEPS = 2_000
MAX_STEPS = 100_000
DEFAULT_TIMEOUT = 600.0

Device = Literal["cpu", "cuda"]

# The files in a job's folder.
JOB_FILE, TRACE_FILE, OUTPUT_FILE, STARTED_FILE = "job", "trace", "output", "started"


@dataclass(frozen=True)
class Job:
    target: Target
    # What the job sees in place of the user's files, by name under the root. None hides one.
    files: Mapping[str, bytes | None] = field(default_factory=dict)
    # Statements, by file and first line, for which `Trace.witnessed` gets "file:line" if they run.
    witnesses: tuple[tuple[str, int], ...] = ()
    seed: int | None = 0  # None: no seeding by buglab
    threads: int | None = 1
    max_steps: int | None = DEFAULT_STEPS
    timeout: float = DEFAULT_TIMEOUT
    memory_limit: int | None = None  # resident bytes; by default a share of what is free
    device: Device | None = None  # "cpu" hides the GPUs, "cuda" is given one, None sees them all
    measure_memory: bool = False
    fast_clock: bool = False  # to tell which printed numbers come from the clock

    @property
    def setup(self) -> Setup:
        return Setup(self.target.label, self.target.args, self.seed, self.threads, self.max_steps)
