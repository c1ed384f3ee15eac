"""The further runs that `check` makes when a run shows a symptom, or to test resuming.

Those about the loss write their answers into the main run's trace.
"""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from buglab.analysis.endings import ending
from buglab.analysis.losses import ends_of, first_broken_update, loss_path, open_terms, terms_of
from buglab.analysis.run import Run
from buglab.analysis.wording import line_of
from buglab.execution.job import Carry
from buglab.execution.worker import carrying
from buglab.experiment.noise import Noise
from buglab.experiment.runs import LiveRun
from buglab.rules import RuleResults
from buglab.rules.findings import Finding
from buglab.rules.resuming import step_to_stop_at
from buglab.trace.events import Backward, Loss
from buglab.trace.experiments import STALLED, Attempt, Evidence, Experiment, Obstacle, lines_of
from buglab.trace.sites import Stack

_NUDGE = 1e-3  # far above float32's rounding, and too little to change what a model chooses
# Training has changed next to nothing if the updates add up to this share of the weights' norm.
_NEXT_TO_NOTHING = 1e-3
_LEAST_UPDATES, _FASTER_UPDATES = 20, 64  # a shorter run is a smoke test
_FASTER_TRAVEL = 0.5  # the share of the weights' norm that the faster run's updates add up to
_UPDATES_TO_STALL = 1000  # a total of equal terms stalls after 256 in bfloat16


def examine_loss(first: LiveRun, run: Run) -> None:
    if run.trace.outcome.completed:
        _nudge_weights(first, run.ranks)
        _trace_not_finite(first, run.ranks)
        _raise_rate(first, run)
        _follow_totals(first, run)


def _again(first: LiveRun, steps: int, **watch: Any) -> list[Run]:
    job = replace(first.job, max_steps=steps, watch=replace(first.job.watch, **watch))
    trace = LiveRun(replace(job, experiments=False), first.runner).run.trace
    return list(map(Run, trace.ranks))


def _nudge_weights(first: LiveRun, ranks: Sequence[Run]) -> None:
    """Mark the terms with no graph that change when the trained weights do, on the same batch."""
    suspects = [open_terms(rank) for rank in ranks]
    if not any(suspects):
        return
    # The steps before the nudge show that the term repeats.
    step = 1 + max(term[0].step for terms in suspects for term in terms.values())
    nudged = _again(first, step + 1, nudge=_NUDGE, nudge_from=step)
    for rank, terms, other in zip(ranks, suspects, nudged, strict=False):
        again, obstacle = terms_of(other), None
        for key, term in terms.items():
            pairs = list(zip(term, again.get(key, []), strict=False))
            changed = [mine.step for mine, theirs in pairs if mine.constant != theirs.constant]
            if not pairs or pairs[-1][0].step < step or min(changed, default=step) < step:
                obstacle = Obstacle.RUN_NOT_REPEATABLE
            elif changed:
                term[0].of_weights = True
        rank.trace.attempts.append(Attempt(Experiment.LOSS_TERMS, obstacle))


def _raise_rate(first: LiveRun, run: Run) -> None:
    """If the weights hardly moved, see whether the same batches teach at a higher rate."""
    if not run.ran_in_full or run.trace.steps < _LEAST_UPDATES:
        return
    path, weights = loss_path(run), next((b.weights for b in run.of(Backward) if b.weights), None)
    if not (path and path.last and path.constant_guess and weights and weights[3]):
        return
    sizes = [step.size / math.sqrt(weights[3]) for step in run.steps]
    early = sum(sizes[:_FASTER_UPDATES])
    if not (early and sum(sizes) < _NEXT_TO_NOTHING and path.last > 0.95 * path.constant_guess):
        return
    factor = 10.0 ** round(math.log10(_FASTER_TRAVEL / early))
    faster = _again(first, _FASTER_UPDATES, rate_factor=factor)[0]
    losses = [each.value for each in faster.of(Loss) if each.consumed and each.value is not None]
    last = ends_of(losses)[1] if losses else None
    if last is not None and last < 0.8 * path.constant_guess:  # by more than a lucky batch
        numbers = {"moved": sum(sizes), "last": path.last, "guess": path.constant_guess}
        numbers |= {"factor": factor, "faster": last, "updates": faster.trace.steps}
        stack = run.steps[0].updates[0].stack
        run.trace.evidence.append(Evidence("rate-too-small", stack, numbers))


def _follow_totals(first: LiveRun, run: Run) -> None:
    """Run on until a half-precision total that the inspection found has had time to stall."""
    if lines := [lines_of(each.stack) for each in run.evidence_for(STALLED) if not each.numbers]:
        again = _again(
            first,
            min(first.job.max_steps or _UPDATES_TO_STALL, _UPDATES_TO_STALL),
            totals=tuple(lines),
        )
        run.trace.evidence += again[0].trace.evidence


def _trace_not_finite(first: LiveRun, ranks: Sequence[Run]) -> None:
    if updates := list(filter(None, map(first_broken_update, ranks))):
        again = _again(first, min(updates), not_finite_at=min(updates))
        # One rank's NaN reaches the others with its gradients.
        origin = next((each.trace.not_finite_at for each in again if each.trace.not_finite_at), ())
        for rank in ranks:
            rank.trace.not_finite_at = origin


def traced_back(results: RuleResults, first: LiveRun) -> RuleResults:
    """Rerun with data lineage recorded, and move findings to the line that made the bad data.

    A finding stays where it is if the second run does not reach its calls, and becomes a note if
    that run explains it.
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
    findings, failures, remarks = [], dict(results.failures), list(results.remarks)
    for found in results.findings:
        lineage = lineages.get(found.ranks[0])
        try:
            answer = found.inquiry.answer(lineage) if found.inquiry and lineage else []
        except Exception as error:  # report it like a rule's failure, and keep the finding
            failures[found.rule], answer = error, []
        if isinstance(answer, str) and not found.consequences:
            remarks.append((found.rule, f"{line_of(found.stacks[0])}: {found.seen}; {answer}"))
        else:
            findings.append(found if isinstance(answer, str) else _moved(found, answer))
    return replace(results, findings=findings, failures=failures, remarks=remarks)


def _moved(found: Finding, routes: list[Stack]) -> Finding:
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
