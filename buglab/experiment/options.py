"""The options that every command which runs a script takes, and the job that they make."""

import math
from dataclasses import dataclass

from buglab.errors import UsageError
from buglab.execution.defaults import DEFAULT_STEPS, DEFAULT_TIMEOUT, MAX_STEPS
from buglab.execution.job import Job
from buglab.execution.target import Target


@dataclass(frozen=True)
class RunOptions:
    """As the user gave them: None leaves the choice to buglab."""

    steps: int | None = None
    timeout: float | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        steps, timeout = self.steps, self.timeout
        if steps is not None and not (type(steps) is int and 1 <= steps <= MAX_STEPS):
            raise UsageError(f"steps must be a whole number from 1 to {MAX_STEPS:,}, not {steps!r}")
        if timeout is not None and not (
            isinstance(timeout, int | float) and 0 < timeout < math.inf
        ):
            raise UsageError(f"timeout must be a number of seconds above 0, not {timeout!r}")

    def job(self, target: Target) -> Job:
        return Job(
            target,
            max_steps=self.steps or DEFAULT_STEPS,
            timeout=self.timeout or DEFAULT_TIMEOUT,
            compile=self.compile,
        )
