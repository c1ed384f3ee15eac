"""Build a trial's row of results from the runs of the mutant and its reference."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from buglab.analysis.endings import error_line
from buglab.analysis.run import Run
from buglab.analysis.wording import figure
from buglab.comparison import Cause
from buglab.experiment.verdicts import Judgement, Verdict
from buglab.lab.curves import gaps_between, printed_number, rounded
from buglab.lab.measures import final_loss, observe, paired_effect, paired_looks
from buglab.lab.plan import Request, Subject
from buglab.lab.references import References, not_repeating
from buglab.lab.results import Change, Experiment, Moment, Row, SkipReason
from buglab.lab.sentences import sentence_of, telling_curve
from buglab.mutation.mutant import Mutant
from buglab.rules import apply_rules
from buglab.rules.findings import only_in_new
from buglab.trace.events import (
    Backward,
    Batch,
    Clear,
    Clip,
    Event,
    Forward,
    ScalerCall,
    ScheduleStep,
    Update,
)

_FAULTS_OF_A_PATCH = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError")
_IN_THE_STEP = (Cause.GRADIENT, Cause.LR, Cause.UPDATE, Cause.MODE, Cause.FORWARD)
_MOST_MOMENTS = 24


def skipped_row(mutant: Mutant, experiment: Experiment, kind: SkipReason, reason: str) -> Row:
    row = _described(mutant, experiment)
    row.verdict, row.skip_reason, row.reason = Verdict.SKIPPED, kind, reason
    row.sentence = sentence_of(row, experiment)
    return row


def judged_row(
    mutant: Mutant,
    references: References,
    request: Request,
    pairs: Sequence[tuple[Run, Run]],
    judge: Callable[[Run, Run, bool], Judgement],
) -> Row:
    """Each pair is the reference and the mutant on one seed.

    The last argument of `judge` says whether the loop lacks what the mistake would need to show.
    """
    experiment, metric = references.experiment, references.experiment.metric
    root = references.subject.target.project.root
    if skipped := _why_not_judged(pairs):
        return skipped_row(mutant, experiment, skipped[0], _without_folders(skipped[1], root))
    why_dormant = [mutant.entry.dormant(base) or "" for base, _ in pairs]
    judgements = [judge(*pair, bool(why)) for pair, why in zip(pairs, why_dormant, strict=True)]
    # The most severe verdict on any seed is the row's.
    worst = min(range(len(pairs)), key=lambda i: list(Verdict).index(judgements[i].verdict))
    judgement, (base, run) = judgements[worst], pairs[worst]
    # The seed that decided the verdict is the one shown in full.
    pairs = [pairs[worst], *pairs[:worst], *pairs[worst + 1 :]]

    row = _described(mutant, experiment)
    row.verdict, row.first_step = judgement.verdict, judgement.first_step
    row.changes, row.warnings = list(map(Change.of, judgement.changes)), judgement.warnings
    row.command = _command(references.subject, mutant, request, run)
    row.runs = [observe(r, metric, keep=row.first_step, brief=r is not run) for _, r in pairs]
    if run.trace.setup.seed == base.trace.setup.seed:  # or the gaps would only show the seeds
        row.runs[0].curves |= gaps_between(base, run, row.first_step)
    row.printed = printed_number(base, run, row.changes, references.noise.printed)
    if base is not references.runs[0]:
        row.reference = observe(base, metric, keep=row.first_step)

    if row.verdict == "crash":
        outcome = run.trace.outcome
        row.error, row.reason = outcome.traceback or error_line(outcome), error_line(outcome)
        row.exception = outcome.error if outcome.status == "raised" else ""
    elif row.verdict == "inconclusive":
        why = "it repeats only when buglab seeds it"
        if references.noise.first is not None:
            why = not_repeating(references.noise)
        row.reason = f"the reference varies too much between runs to tell ({why})"
    elif row.verdict in (Verdict.EQUIVALENT, Verdict.DORMANT):
        row.reason = why_dormant[worst]
        row.runs[0].boundary = None  # it is the reference's
    if row.verdict is not Verdict.CRASH:
        add_rules(row, references, base, run)
    if row.verdict in ("silent", "warning"):
        _add_evidence(row, references, pairs)
    _drop_machine_paths(row, root)
    row.telling_curve, row.sentence = telling_curve(row), sentence_of(row, experiment)
    return row


def add_rules(row: Row, references: References, base: Run, run: Run) -> None:
    """List the rules of `check` that fire on the mutant and not on the reference."""
    found = only_in_new(references.findings_in(base), apply_rules(run).findings)
    row.rules = list(dict.fromkeys(finding.rule for finding in found))


def add_seeds(row: Row, references: References, pairs: Sequence[tuple[Run, Run]]) -> None:
    """Judge `looks` again, on every seed. The verdict stays that of the row's own run."""
    assert references.spread is not None
    metric, shown = references.experiment.metric, row.runs[0].seed
    row.looks, row.effect = paired_looks(pairs, references.spread, metric)
    row.looks_seeds = len(pairs)
    row.runs += [observe(r, metric, brief=True) for _, r in pairs if r.trace.setup.seed != shown]
    row.sentence = sentence_of(row, references.experiment)


def _add_evidence(row: Row, references: References, pairs: Sequence[tuple[Run, Run]]) -> None:
    metric = references.experiment.metric
    before, after = ([final_loss(run, metric) for run in side] for side in zip(*pairs, strict=True))
    row.effect = paired_effect(before, after)
    if row.verdict == "silent" and references.spread is not None:
        row.looks, row.looks_seeds = paired_looks(pairs, references.spread, metric)[0], len(pairs)
    if row.changes and row.changes[0].cause in _IN_THE_STEP:
        row.timeline_step = row.changes[0].step
        rank = min(row.changes[0].ranks, default=0)
        sides = (timeline_of(run.ranks[rank], row.timeline_step) for run in pairs[0])
        row.reference_timeline, row.timeline = sides


def _drop_machine_paths(row: Row, root: Path) -> None:
    row.error, row.reason = _without_folders(row.error, root), _without_folders(row.reason, root)
    row.warnings = [_without_folders(warning, root) for warning in row.warnings]
    for observation in filter(None, (*row.runs, row.reference)):
        observation.output = _without_folders(observation.output, root)


def _without_folders(text: str, root: Path) -> str:
    """Reports get published, and a traceback names every folder above the project."""
    above = rf"""/[^\s"']*/(?:site|dist)-packages/|{re.escape(str(root))}/(?=\w)"""
    return re.sub(above, "", text)


def _why_not_judged(pairs: Sequence[tuple[Run, Run]]) -> tuple[SkipReason, str] | None:
    for base, run in pairs:
        if not base.trace.outcome.completed:
            why = f"its set-up patch fails on this loop ({error_line(base.trace.outcome)})"
            return SkipReason.NOT_APPLICABLE, f"not applicable: {why}"
        if run.trace.outcome.error in _FAULTS_OF_A_PATCH:
            why = f"buglab's edit is not valid code here ({error_line(run.trace.outcome)})"
            return SkipReason.INVALID_PATCH, f"invalid patch: {why}"
    if all(run.trace.outcome.completed and not run.trace.witnessed for _, run in pairs):
        return SkipReason.NOT_APPLICABLE, "not applicable: the mutated code never ran"
    return None


def _described(mutant: Mutant, experiment: Experiment) -> Row:
    entry, site = mutant.entry, mutant.site
    return Row(
        loop=experiment.loop,
        mutant=mutant.name,
        device=experiment.device,
        precision=experiment.precision,
        file=site.file if site else None,
        line=site.shown_line if site else None,
        cell=site.cell if site else None,
        entry=entry.name,
        group=entry.group,
        what=entry.what,
        why=entry.why,
        fix=entry.fix,
        patch=mutant.diff,
        setup_patch=mutant.setup_diff,
        same_as=mutant.same_as,
    )


def _command(subject: Subject, mutant: Mutant, request: Request, run: Run) -> str:
    alone = dataclasses.replace(request, only=(mutant.name,), shard=None, all_trials=False)
    if subject.loop is not None:
        alone = dataclasses.replace(
            alone,
            loops=(subject.name,),
            devices=(str(subject.device),),
            precisions=(str(subject.precision),),
        )
    seed = run.trace.setup.seed
    seeding = "not seeded by buglab" if seed is None else f"seed {seed}"
    return f"{alone.command}  # {seeding}, 1 thread"


def timeline_of(run: Run, number: int) -> list[Moment]:
    """List one step's calls in order, with the gradient norm after each."""
    if not 1 <= number <= len(run.steps):
        return []
    events = run.trace.events
    start = _start_of(run, number)
    end = _start_of(run, number + 1) if number < len(run.steps) else len(events)
    moments: list[Moment] = []
    norm: float | None = None
    # Read from the step before, so that the gradient which it leaves is known.
    for position in range(_start_of(run, max(number - 1, 1)), end):
        event = events[position]
        if isinstance(event, Forward) and id(event) not in run.training_ids:
            continue
        action, norm, note = _describe(event, norm, events[position + 1 : position + 6])
        if action and position >= start:
            site = event.stack[-1] if event.stack else None
            place, text = (site.place, site.text.strip()) if site else ("", "")
            if not (moments and (moments[-1].action, moments[-1].place) == (action, place)):
                skipped = isinstance(event, Update) and event.skipped
                moments.append(Moment(action, place, text, rounded(norm), note, skipped))
    return moments if len(moments) <= _MOST_MOMENTS else moments[:8] + moments[8 - _MOST_MOMENTS :]


def _start_of(run: Run, number: int) -> int:
    """The loop's body starts at the batch, or else at the call with which the first step began."""
    step = run.steps[number - 1]
    kinds = (Clear, Forward, Backward, Clip, Update)
    batch = None
    for event in step.events:
        batch = event if isinstance(event, Batch) else batch
        if step.forwards and event is step.forwards[0]:
            break
    first = next(e for e in run.steps[0].events if isinstance(e, kinds) and _trains(e))
    again = (event for event in step.events if event.stack is first.stack)
    return run.position(batch or next(again, step.events[0]))


def _trains(event: Event) -> bool:
    return not isinstance(event, Forward) or event.consumed


def _describe(
    event: Event, norm: float | None, following: list[Event]
) -> tuple[str, float | None, str]:
    if isinstance(event, Forward):
        return "forward", norm, "" if event.training else "in eval mode"
    if isinstance(event, Backward) and event.accumulates:
        notes = [f"adds to a gradient of norm {figure(event.held_norm)}"] * bool(event.held)
        notes += [f"scaled by {figure(event.scale)}"] * bool(event.scale)
        return "backward", event.norm, "; ".join(notes)
    if isinstance(event, Clear):
        return "clear", 0.0, f"wipes a gradient of norm {figure(event.norm)}" if event.norm else ""
    if isinstance(event, Clip):
        note = f"from {figure(event.before)}" if event.after != event.before else "under the limit"
        return "clip", event.after, note if event.before else "nothing to clip"
    if isinstance(event, Update):
        notes = [f"LR {figure(max(event.lrs))}"] if event.lrs else []
        notes += ["skipped: overflow"] * event.skipped + ["no gradient"] * (not event.with_gradient)
        return "step", event.grad_norm, "; ".join(notes)
    if isinstance(event, ScheduleStep):
        rates = (figure(max(rates, default=None)) for rates in (event.before, event.after))
        return "schedule", norm, "LR {} to {}".format(*rates)
    if isinstance(event, ScalerCall) and event.enabled and event.method == "unscale":
        # The norm afterwards is what the next call to look at the gradient saw.
        seen = next((e for e in following if isinstance(e, Clip | Update)), None)
        after = None if seen is None else seen.before if isinstance(seen, Clip) else seen.grad_norm
        return "unscale", after, "inside the scaler's step" if event.implicit else ""
    if isinstance(event, ScalerCall) and event.enabled and event.method == "update":
        return "scaler update", norm, ""
    return "", norm, ""
