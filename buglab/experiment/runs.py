"""Starts runs, and checks that a run can serve as a reference."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from buglab.analysis.endings import ending, last_words
from buglab.analysis.run import Run
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.network.policy import left_a_host_open
from buglab.execution.runner import LocalRunner, Runner
from buglab.experiment.noise import Noise
from buglab.experiment.scrub import portable_run

# A variant is stopped at this multiple of its reference's time or memory, or at this minimum.
_TIME_FACTOR, _LEAST_TIMEOUT = 10, 20.0
_MEMORY_FACTOR, _LEAST_MEMORY = 3, 2 * 10**9

Files = Mapping[str, bytes]
Witnesses = tuple[tuple[str, int], ...]


def open_runner(
    jobs: int | None = None, *, ray: str | None = None, shared: Runner | None = None
) -> contextlib.AbstractContextManager[Runner]:
    """The `shared` runner, a Ray cluster ("" for a local instance), or workers on this machine."""
    if shared is not None:
        return contextlib.nullcontext(shared)
    if ray is None:
        return LocalRunner(jobs)
    from buglab.execution.cluster.ray_runner import RayRunner

    return RayRunner(ray or None, jobs)


class LiveRun:
    """A job that is started at once. Asking for its `run` waits for the result."""

    def __init__(self, job: Job, runner: Runner, label: str = "") -> None:
        self.job, self.runner, self.label = job, runner, label or job.target.label
        self._pending = runner.submit(job)
        self._on_fast_clock: LiveRun | None = None
        self._on_true_clock: LiveRun | None = None

    @cached_property
    def run(self) -> Run:
        return portable_run(self._pending.result(), self.job.target)

    def start_rerun(self) -> "LiveRun":
        """Start the second run that `measure_noise` needs, to overlap with other work.

        Its clock is ahead and runs fast, which shows which outputs are dates and timings.
        """
        if self._on_fast_clock is None:
            self._on_fast_clock = LiveRun(replace(self.job, fast_clock=True), self.runner)
        return self._on_fast_clock

    def measure_noise(self, *, exact: bool = True) -> Noise:
        """How a second run differs from this one. Without `exact`, rounding does not count."""
        fast = Noise.between(self.run, self.start_rerun().run, exact=exact)
        if fast.first is None:
            return fast
        # The fast clock itself changes a script that reads the time, as for a time budget.
        self._on_true_clock = self._on_true_clock or LiveRun(self.job.repeated(), self.runner)
        return Noise.between(self.run, self._on_true_clock.run, exact=exact)

    @property
    def rerun(self) -> "LiveRun":
        """The second run that `measure_noise` used."""
        return self._on_true_clock or self.start_rerun()

    @cached_property
    def scrambled(self) -> Run:
        """The rerun with scrambled weights, in which every result comes out differently."""
        job, steps = self.rerun.job, self.run.trace.steps
        job = replace(job, watch=replace(job.watch, scramble=True), max_steps=max(steps, 1))
        return LiveRun(replace(job, timeout=2 * job.timeout), self.runner).run

    def variant_job(self, files: Files, witnesses: Witnesses = (), seed: int | None = 0) -> Job:
        """This job with `files` replacing the user's, limited to a multiple of this run's costs."""
        trace = self.run.trace
        return replace(
            self.job,
            files={**self.job.files, **files},
            witnesses=witnesses,
            seed=seed,
            cuts=trace.setup.cuts,
            # Otherwise a variant that crashes before training could upload from a `finally` block.
            hosts_closed=not left_a_host_open(trace.notes),
            watch=replace(self.job.watch, device_digests=trace.device_digests),
            timeout=max(_LEAST_TIMEOUT, _TIME_FACTOR * trace.seconds),
            memory_limit=max(_LEAST_MEMORY, _MEMORY_FACTOR * trace.peak_rss),
        )

    def variant(self, files: Files, *, measure_memory: bool = False) -> "LiveRun":
        return LiveRun(replace(self.variant_job(files), measure_memory=measure_memory), self.runner)

    def on_seed(self, seed: int) -> "LiveRun":
        """Start the same source on another seed, in a quicker job that is for its losses alone."""
        job = replace(self.variant_job({}, seed=seed), measure_memory=False, experiments=False)
        job = replace(job, timeout=self.job.timeout, memory_limit=self.job.memory_limit)
        return LiveRun(job, self.runner, f"{self.label} on seed {seed}")

    def require_training(self) -> Run:
        """The run, if it completed and made an update. Otherwise raises CannotJudge."""
        require_completed(self.run, self.label)
        if not self.run.trace.steps:
            raise no_training(self.run, self.label)
        return self.run

    def require_repeating(self, *, exact: bool = False) -> Noise:
        """Return the noise if only outputs vary. Raises CannotJudge if training does."""
        noise = self.measure_noise(exact=exact)
        if not noise.training_repeats:
            raise CannotJudge(f"{self.label} does not repeat: {noise.explanation}")
        return noise


def require_completed(run: Run, label: str) -> None:
    trace, outcome = run.trace, run.trace.outcome
    if outcome.completed:
        if trace.setup.device == "cuda" and trace.steps and "cuda" not in trace.environment:
            raise CannotJudge(
                f"{label} was given a GPU and did not use it; pass its own option for that after --"
            )
        return
    if outcome.status == "unsupported":
        raise CannotJudge(f"{label} cannot be run in this way: {outcome.message}")
    if outcome.rank is not None and trace.peers:
        label = f"rank {outcome.rank} of {label}"
    message = f"{label} {ending(outcome)}"
    culprit = trace.ranks[outcome.rank or 0]
    if culprit.steps:
        message += f" after update {culprit.steps:,}"
    elif culprit.environment:  # a process that was killed leaves no record of its updates
        message += " before its first update"
    if outcome.status == "timeout":
        message += "; raise --timeout, or stop earlier with --steps"
    raise CannotJudge(message + last_words(trace))


def no_training(run: Run, subject: str) -> CannotJudge:
    trace = run.trace
    cause = f" ({trace.outcome.message})" if trace.outcome.message else ""
    if trace.probe_faults:
        return CannotJudge(
            f"{subject} may have trained, but buglab's probe failed and saw no update{cause}. That "
            f"is not the script's fault: {'; '.join(trace.probe_faults)}{last_words(trace)}"
        )
    notes = "".join(f"\n  note: {note}" for note in trace.notes)
    if run.blind_spots:
        return CannotJudge(f"{subject} made no update that buglab could examine{cause}{notes}")
    return CannotJudge(
        f"{subject} did no training: no weights were updated{cause}{notes}{last_words(trace)}"
    )
