"""The inspection run of `check`: a short second run in which the experiments are made."""

import math
import os
from collections.abc import Callable
from dataclasses import replace

from buglab.analysis import printed_lines
from buglab.analysis.endings import ending, error_line
from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run
from buglab.experiment.runs import LiveRun
from buglab.rules.reported_numbers import split_evaluations
from buglab.trace.events import (
    Batch,
    Checkpoint,
    DataEdited,
    Forward,
    LoggedScalar,
    Loss,
    Printed,
    TokenTargets,
)
from buglab.trace.experiments import (
    EDITED,
    FORK_LOST,
    IN_INSPECTION,
    MOST_TRIAL_JOBS,
    UPDATES_IN_A_SHORT_INTERVAL,
    Attempt,
    Inspection,
    Lines,
    Obstacle,
    lines_of,
)
from buglab.trace.model import Trace
from buglab.trace.watch import Cuts

MOST_UPDATES = 64  # however long the main run is
_UPDATES_IN_A_PASS = 4
_LEAST_PATIENCE, _TRIAL_SLOWDOWN = 20.0, 10  # a trial that takes longer is made again, as a job
_UPDATES_FOR_A_MODEL = 3  # one before its batch is taken, one with it, and one to replay it in


def inspect(main: LiveRun, run: Run) -> None:
    """Add what the experiments show to the traces of `run`, which is the main run."""
    if not run.trace.steps or run.trace.outcome.status in ("raised", "exited", "died"):
        return
    plan = _plan_for(run, main.job.timeout)
    # An edit at one interval must not be made to coincide with an evaluation at another.
    hurries = not plan.edits_weights
    inspected = _inspected(main, replace(plan, hurries=hurries), shorten=True)
    if hurries and _hurried_past_a_test(inspected, plan):
        inspected = _inspected(main, plan, shorten=True)
    if not inspected.outcome.completed:  # some scripts depend on the length of their loaders
        inspected = _inspected(main, plan, shorten=False)
    for rank, found in zip(run.trace.ranks, inspected.ranks, strict=False):
        _take_findings(rank, found)
    if not inspected.outcome.completed:
        why = error_line(inspected.outcome)
        failures = (Attempt(each, Obstacle.INSPECTION_FAILED, why) for each in IN_INSPECTION)
        run.trace.attempts[:0] = failures
    # Whether a script passes must not depend on how busy or how large the machine is.
    if inspected.outcome.status in ("timeout", "memory", "died"):
        run.trace.probe_faults.append(f"the run for its experiments {ending(inspected.outcome)}")


def _inspected(main: LiveRun, plan: Inspection, *, shorten: bool) -> Trace:
    job = main.variant_job({}, seed=main.job.seed)
    job = replace(job, experiments=False, measure_memory=False, compile=False)
    job = replace(job, max_steps=min(MOST_UPDATES, job.max_steps or MOST_UPDATES))
    # It waits for all its trials, and shares its memory with them.
    job = replace(job, timeout=max(job.timeout, main.job.timeout))
    job = replace(job, memory_limit=main.job.memory_limit)
    if shorten:
        job = replace(job, short=True, cuts=Cuts(_UPDATES_IN_A_PASS * plan.passes))
    for _ in range(MOST_TRIAL_JOBS + 1):  # the last job makes no trial
        watch = replace(job.watch, inspection=plan)
        trace = LiveRun(replace(job, watch=watch), main.runner).run.trace
        if not trace.trial:
            break
        plan = replace(plan, trials=(*plan.trials, trace.trial))
    if plan.may_fork and any(each.detail == FORK_LOST for each in trace.attempts):
        return _inspected(main, replace(plan, may_fork=False), shorten=shorten)
    return trace


def _hurried_past_a_test(inspected: Trace, plan: Inspection) -> bool:
    """A period of three updates has no room for a remainder such as that of `step % 20 == 10`."""
    late = Obstacle.EVALUATION_TOO_LATE, Obstacle.REPORT_TOO_LATE
    has_missed = any(each.obstacle in late for each in inspected.attempts)
    return has_missed and bool(inspected.intervals) and plan.pauses_by < MOST_UPDATES


def _plan_for(run: Run, timeout: float) -> Inspection:
    first_steps = {forward.model: forward.step for forward in reversed(run.training)}
    last_model = max((step for step in first_steps.values() if step < MOST_UPDATES), default=0)
    firsts = [each.forwards[0] for each in run.evaluations if each.step and each.read]
    sources = {id(batch.forward): batch.source for batch in batches_fed(run)}
    # A pass that began earlier belongs to the training.
    passes = [s for f in firsts if (s := sources[id(f)]) is not None and s.step == f.step]
    training_passes = {id(s): s.step for f in run.training if (s := sources[id(f)]) is not None}
    evaluation_calls = _calls(firsts)
    early = run.steps[:_UPDATES_IN_A_PASS]
    backwards = max(len(step.backwards) for step in early) or 1
    # One of a loader's batches may be split into several backward passes.
    batches = min(sum(isinstance(each, Batch) for each in step.events) for step in early) or 1
    per_pass = math.ceil(_UPDATES_IN_A_PASS * backwards / batches)

    def shortened(step: int) -> int:
        """The update that follows this one of the main run, once the passes are shortened."""
        begun = sum(start < step for start in training_passes.values())
        return 1 + min(step, begun * per_pass or step)

    seconds = run.trace.seconds * min(1, MOST_UPDATES / run.trace.steps)
    return Inspection(
        last_model + _UPDATES_FOR_A_MODEL,
        min(max(_LEAST_PATIENCE, _TRIAL_SLOWDOWN * seconds), timeout / 2),
        tuple(each for each in _calls(run.training) if each not in evaluation_calls),
        evaluation_calls,
        tuple(dict.fromkeys((lines_of(start.stack), start.dataset_rows) for start in passes)),
        passes=backwards,
        reports=_reports(run, shortened),
        pauses_by=_pauses_by(run, shortened),
        edits_weights=any(rank.evidence_for(EDITED) for rank in run.ranks),
        splits_evaluation=bool(split_evaluations(run)),
        may_fork=os.environ.get("BUGLAB_START_METHOD") != "spawn" and not run.trace.device_digests,
    )


def _reports(run: Run, shortened: Callable[[int], int]) -> tuple[tuple[str, int], ...] | None:
    """Each result, with the update by which a shortened run prints it: twice, if that comes soon.

    A later one is awaited just long enough for a shortened interval to bring it twice.
    """
    needs = {}
    # The experiment reads whole lines, and not a progress bar's states before its line break.
    printed: list[Printed | LoggedScalar] = [*run.of(Printed), *run.of(LoggedScalar)]
    for template, by_step in printed_lines.by_template(map(printed_lines.as_line, printed)).items():
        steps = [s for s, lines in by_step.items() if s and any("." in n for n in lines[0].numbers)]
        if ends := list(map(shortened, steps[:2])):
            is_soon = (end := _last_that_is_soon(ends)) <= MOST_UPDATES
            needs[template] = end if is_soon else 2 * UPDATES_IN_A_SHORT_INTERVAL + 1
    return tuple(needs.items()) if needs or run.trace.partial_lines else None


def _pauses_by(run: Run, shortened: Callable[[int], int]) -> int:
    """The update after the first evaluation, and after the first save if that comes soon too."""
    saves = [each.step for each in run.of(Checkpoint) if each.action == "save"]
    kinds = [each.step for each in run.evaluations if each.read], saves
    midway = ([step for step in steps if 0 < step < run.trace.steps] for steps in kinds)
    ends = sorted(shortened(steps[0]) for steps in midway if steps)
    return min(_last_that_is_soon(ends), MOST_UPDATES) if ends else 0


def _last_that_is_soon(updates: list[int]) -> int:
    return updates[-1] if updates[-1] <= MOST_UPDATES // 2 else updates[0]


def _calls(forwards: list[Forward]) -> tuple[tuple[Lines, bool], ...]:
    distinct = {(id(each.stack), each.training): each for each in forwards}.values()
    return tuple(dict.fromkeys((lines_of(each.stack), each.training) for each in distinct))


def _take_findings(main: Trace, inspected: Trace) -> None:
    main.attempts += inspected.attempts
    main.dependences += inspected.dependences
    main.evidence, main.sequence_first = inspected.evidence, inspected.sequence_first
    main.probe_faults += [each for each in inspected.probe_faults if each not in main.probe_faults]
    main.notes += [each for each in inspected.probe_faults if each not in main.notes]
    _complete_events(main, inspected)


def _complete_events(main: Trace, inspected: Trace) -> None:
    """Fill in what the main run saw happen, and only the inspection run can trace to its cause."""
    edits = (*main.state_edits, *inspected.state_edits)
    main.state_edits = list({(e.edit, lines_of(e.cause or e.stack)): e for e in edits}.values())
    editors = {lines_of(each.given_at): each.stack for each in inspected.of(DataEdited)}
    for edit in main.of(DataEdited):
        edit.stack = editors.get(lines_of(edit.given_at), ())
    made = {lines_of(e.stack): e.input_made_at for e in inspected.of(Loss) if e.input_made_at}
    for loss in (each for each in main.of(Loss) if each.input_kind):
        loss.input_made_at = made.get(lines_of(loss.stack), ())
    measured = (each for each in inspected.of(TokenTargets) if each.sees_ahead is not None)
    reaches = {lines_of(each.stack): each.sees_ahead for each in measured}
    for each in main.of(TokenTargets):
        each.sees_ahead = reaches.get(lines_of(each.stack))
