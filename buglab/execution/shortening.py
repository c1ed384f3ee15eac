"""Runs a job under `--short`, with its loaders cut to fit the script.

A trial of a few updates shows how many batches each update takes. If a cut then makes the script
raise, the job runs again with that loader left whole.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.trace.events import Backward, LoaderPass
from buglab.trace.model import Trace
from buglab.trace.watch import UPDATES_IN_A_PASS, Cuts, Watch

_TRIAL_UPDATES = 3
_TRIAL_CUTS = Cuts(batches=512)  # enough for any usual accumulation, and it bounds an evaluation


def run_shortened(job: Job, run: Callable[[Job], Trace], cuts: Cuts | None) -> tuple[Trace, Cuts]:
    """Return the trace, and the cuts to give the next job of the same script."""
    if cuts is None:
        plain = replace(job, watch=Watch(), experiments=False, measure_memory=False, carry=None)
        cuts = _cuts_for(run(replace(plain, cuts=_TRIAL_CUTS, max_steps=_TRIAL_UPDATES)))
    trace = run(replace(job, cuts=cuts))
    if job.watch.lockstep is None and (whole := _loaders_to_leave_whole(trace)):
        fewer = replace(cuts, whole=(*cuts.whole, *whole))
        if (again := run(replace(job, cuts=fewer))).outcome.completed:
            return again, fewer
    return trace, cuts


def _cuts_for(trial: Trace) -> Cuts:
    """Cut each pass so that it ends with an update, however many batches an update takes."""
    passes = (each for each in trial.of(Backward) if each.accumulates and not each.in_closure)
    in_an_update = Counter((each.step, each.stack) for each in passes if each.step < trial.steps)
    return Cuts(UPDATES_IN_A_PASS * max(in_an_update.values(), default=1))


def _loaders_to_leave_whole(trace: Trace) -> list[int | None]:
    """The lengths of the loaders whose cut may have made the script raise.

    A training loader stays cut unless it ran out. The next run then still reaches the code that
    raised, so an error of the script's own comes back.
    """
    if trace.outcome.status != "raised":
        return []
    cut = [start for start in trace.of(LoaderPass) if start.cut]
    ran_out = "StopIteration" in f"{trace.outcome.error} {trace.outcome.message}"
    kept = set() if ran_out else {epoch.start.full_length for epoch in training_epochs(Run(trace))}
    return [each for each in dict.fromkeys(start.full_length for start in cut) if each not in kept]
