"""The runs that `check` adds to trace a finding back to its origin, and to test resuming."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace

from buglab.analysis.endings import ending
from buglab.analysis.run import Run
from buglab.execution.job import Carry
from buglab.execution.worker import carrying
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.rules import RuleResults
from buglab.rules.findings import Finding
from buglab.rules.resuming import step_to_stop_at
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.watch import Lineage


def traced_back(results: RuleResults, first: LiveRun) -> RuleResults:
    """Rerun with data lineage recorded, and move findings to the line that made the bad data.

    A finding stays where it is if the second run does not reach its calls.
    """
    inquiries = [found.inquiry for found in results.findings if found.inquiry]
    sought = tuple(dict.fromkeys(call for inquiry in inquiries for call in inquiry.calls))
    if not sought:
        return results
    job = first.variant_job({}, seed=first.job.seed)
    job = replace(
        job,
        experiments=False,
        watch=replace(job.watch, origins=sought),
        max_steps=max(call.step for call in sought) + 2,
        timeout=min(job.timeout, first.job.timeout),
    )
    lineages = dict(enumerate(rank.lineage for rank in first.runner.submit(job).result().ranks))
    findings, failures = list(results.findings), dict(results.failures)
    for index, found in enumerate(findings):
        try:
            findings[index] = _moved(found, lineages.get(found.ranks[0]))
        except Exception as error:  # report it like a rule's failure, and keep the finding
            failures[found.rule] = error
    return replace(results, findings=findings, failures=failures)


def _moved(found: Finding, lineage: Lineage | None) -> Finding:
    routes = found.inquiry.answer(lineage) if found.inquiry and lineage else []
    if not routes:
        return found
    origin, *others = (route[-1] for route in routes)
    sites = {site.place: site for site in (*others, found.site, *found.related) if site}
    sites.pop(origin.place, None)
    seen = found.seen
    if found.site is not None and found.site.place != origin.place:
        seen += f"; a second run traced the data from {found.site.place} to this line"
    return replace(found, site=origin, seen=seen, related=tuple(sites.values()))


def resume(unbroken: LiveRun, resume_args: Sequence[str]) -> tuple[Run, int] | Attempt:
    """Stop a run just after a checkpoint, and start a new process on the files that it wrote.

    Returns the resumed run and the update that it resumed after, or the reason why it could not.
    """
    reference = unbroken.run
    job = replace(unbroken.job, cuts=reference.trace.setup.cuts)
    if not reference.trace.outcome.completed:
        return Attempt(Experiment.RESUME, Obstacle.RUN_UNFINISHED)
    if isinstance(step := step_to_stop_at(reference), Obstacle):
        return Attempt(Experiment.RESUME, step)
    with tempfile.TemporaryDirectory(prefix="buglab-resume-") as temporary:
        folder = os.path.realpath(temporary)
        # This run continues after its files are copied, to show that all of it is reproducible.
        second = LiveRun(replace(job, carry=Carry(folder, step)), unbroken.runner)
        noise = Noise.between(reference, second.run)
        if not noise.training_repeats:
            detail = " ".join(noise.explanation.replace("\n", ";").split())
            return Attempt(Experiment.RESUME, Obstacle.RUN_NOT_REPEATABLE, detail)
        if not carrying.is_packed(folder):
            return Attempt(Experiment.RESUME, Obstacle.FILES_NOT_CARRIED)
        target = replace(job.target, args=(*job.target.args, *resume_args))
        rest = job.max_steps if reference.ran_to_its_end else reference.trace.steps - step
        variant = replace(job, target=target, carry=Carry(folder), max_steps=rest)
        resumed = LiveRun(variant, unbroken.runner).run
    if not resumed.trace.outcome.completed:
        last = resumed.trace.output.strip().splitlines()[-1:]
        exited = last if resumed.trace.outcome.status == "exited" else []
        detail = ": ".join([f"it {ending(resumed.trace.outcome)}", *exited])
        return Attempt(Experiment.RESUME, Obstacle.RESUME_FAILED, detail)
    return resumed, step
