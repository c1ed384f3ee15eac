"""The jobs of one subject: its reference, and variants of it held to the reference's costs."""

import dataclasses
from collections.abc import Mapping

from buglab.execution.defaults import DEFAULT_TIMEOUT
from buglab.execution.job import Job
from buglab.lab.plan import Request, Subject
from buglab.trace.model import Trace

_LEAST_TIMEOUT = 20.0
_TIME_FACTOR = 10
_LEAST_MEMORY = 2 * 10**9
_MEMORY_FACTOR = 3


def reference_job(subject: Subject, request: Request, seed: int | None = 0) -> Job:
    return Job(
        subject.target,
        seed=seed,
        max_steps=request.max_steps,
        timeout=request.timeout or DEFAULT_TIMEOUT,
        device=subject.device,
        measure_memory=True,
    )


def variant_job(
    base: Job,
    reference: Trace,
    files: Mapping[str, bytes],
    witnesses: tuple[tuple[str, int], ...] = (),
    seed: int | None = 0,
) -> Job:
    return dataclasses.replace(
        base,
        files=files,
        witnesses=witnesses,
        seed=seed,
        timeout=max(_LEAST_TIMEOUT, _TIME_FACTOR * reference.seconds),
        memory_limit=max(_LEAST_MEMORY, _MEMORY_FACTOR * reference.peak_rss),
    )
