"""Fitting a job to its script, by what a first try shows.

A script that fails for want of a GPU runs again, with the CPU standing in from its first line. So
a script that can do without a GPU pays nothing, and goes its own way. A job that is to be
shortened first makes a few updates, to show how many batches each takes.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from buglab.analysis.endings import lacked_gpu, lacked_gpu_for_each_rank
from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.trace.events import Backward, LoaderPass
from buglab.trace.model import Trace
from buglab.trace.watch import UPDATES_IN_A_PASS, Cuts, Watch

_TRIAL_UPDATES = 3
_TRIAL_CUTS = Cuts(batches=512)  # enough for any usual accumulation, and it bounds an evaluation


class Adapter:
    """Remembers what each script needed, since a job in lockstep cannot be tried twice."""

    def __init__(self) -> None:
        self._stand_ins: dict[Hashable, dict[str, Any]] = {}
        self._cuts: dict[Hashable, Cuts] = {}

    def run(self, job: Job, code: Hashable, attempt: Callable[[Job], Trace]) -> Trace:
        """`code` is equal for jobs that run the same source with the same arguments."""
        key = code, job.nproc, job.device, job.as_gpu

        def run(job: Job) -> Trace:
            return self._with_stand_in_if_needed(job, key, attempt)

        if not job.short or job.cuts is not None:
            return run(job)
        if key not in self._cuts:
            self._cuts[key] = _cuts_for(run(_trial(job)))
        cuts = self._cuts[key]
        trace = run(replace(job, cuts=cuts))
        if job.watch.lockstep is None and (whole := _loaders_to_leave_whole(trace)):
            cuts = replace(cuts, whole=(*cuts.whole, *whole))
            if (again := run(replace(job, cuts=cuts))).outcome.completed:
                self._cuts[key] = cuts
                return again
        return trace

    def _with_stand_in_if_needed(
        self, job: Job, key: Hashable, attempt: Callable[[Job], Trace]
    ) -> Trace:
        if key not in self._stand_ins:
            trace = attempt(job)
            if job.as_gpu or job.device == "cuda" or job.watch.lockstep is not None:
                return trace
            if lacked_gpu_for_each_rank(trace):  # it had a GPU, so it keeps to its path for one
                self._stand_ins[key] = {"device": "cpu", "as_gpu": True}
            elif lacked_gpu(trace) and "cuda" not in trace.environment:
                self._stand_ins[key] = {"device": "cpu", "stand_in": True}
            else:
                return trace
        trace = attempt(replace(job, **self._stand_ins[key]))
        for rank in trace.ranks:  # a setup says what was asked for
            rank.setup.device, rank.setup.as_gpu = job.device, job.as_gpu
        return trace


def _trial(job: Job) -> Job:
    return replace(
        job,
        cuts=_TRIAL_CUTS,
        max_steps=_TRIAL_UPDATES,
        watch=Watch(),
        experiments=False,
        measure_memory=False,
        carry=None,
    )


def _cuts_for(trial: Trace) -> Cuts:
    """End each pass with an update, however many micro-batches the script accumulates."""
    passes = (each for each in trial.of(Backward) if each.accumulates and not each.in_closure)
    in_an_update = Counter((each.step, each.stack) for each in passes if each.step < trial.steps)
    return Cuts(UPDATES_IN_A_PASS * max(in_an_update.values(), default=1))


def _loaders_to_leave_whole(trace: Trace) -> list[int | None]:
    """The lengths of the loaders whose cut may have made the script raise.

    A training loader stays cut unless it ran out. The run then still reaches the code that
    raised, so an error of the script's own comes again.
    """
    if trace.outcome.status != "raised":
        return []
    cut = [start for start in trace.of(LoaderPass) if start.cut]
    ran_out = "StopIteration" in f"{trace.outcome.error} {trace.outcome.message}"
    kept = set() if ran_out else {epoch.start.full_length for epoch in training_epochs(Run(trace))}
    return [each for each in dict.fromkeys(start.full_length for start in cut) if each not in kept]
