"""The options that every command which runs a script takes, and the job that they make."""

import math
from dataclasses import dataclass

from buglab.errors import UsageError, unknown_name
from buglab.execution import hardware
from buglab.execution.defaults import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT,
    MAX_RANKS,
    MAX_STEPS,
    MAX_THREADS,
    SHORT_STEPS,
)
from buglab.execution.job import DEVICES, Job
from buglab.execution.target import Target


def require_count(name: str, value: int | None, most: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= most):
        raise UsageError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")


@dataclass(frozen=True)
class RunOptions:
    """The options as the user gave them. None leaves the choice to buglab."""

    steps: int | None = None
    timeout: float | None = None
    compile: bool = False
    threads: int | None = None
    device: str | None = None
    nproc: int | None = None
    short: bool = False
    as_gpu: bool = False

    def __post_init__(self) -> None:
        require_count("steps", self.steps, MAX_STEPS)
        if (timeout := self.timeout) is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        require_count("threads", self.threads, MAX_THREADS)
        require_count("nproc", self.nproc, MAX_RANKS)
        if self.device is not None and self.device not in DEVICES:
            raise unknown_name("device", str(self.device), DEVICES)
        if self.as_gpu and self.device == "cuda":
            raise UsageError("--as-gpu runs on the CPU, so it cannot go with --device cuda")

    def lone_job(self, target: Target) -> Job:
        """A job that keeps the script's own threads, unless other tests' jobs run beside it."""
        is_alone = hardware.xdist_workers() == 1
        return self.job(target, threads=None if is_alone else hardware.threads_for_each(1))

    def paired_job(self, target: Target) -> Job:
        """A job that shares the cores with a second one."""
        return self.job(target, threads=hardware.threads_for_each(2))

    def job(self, target: Target, *, threads: int | None) -> Job:
        """Build the job. `threads` is the default, for when the user gave no count."""
        device = "cpu" if self.as_gpu else self.device
        return Job(
            target,
            max_steps=self.steps or (SHORT_STEPS if self.short else DEFAULT_STEPS),
            timeout=self.timeout or DEFAULT_TIMEOUT,
            compile=self.compile,
            threads=self.threads or threads,
            nproc=self.nproc or 1,
            as_rank=self.nproc is not None,
            device=next((known for known in DEVICES if known == device), None),
            short=self.short,
            as_gpu=self.as_gpu,
        )
