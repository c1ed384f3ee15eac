"""Rules for resuming: the optimizer and its schedule are restored together, and nothing is lost."""

import itertools
import math
from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.resuming import Lost, compare_resumed
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.schedules import schedules_of
from buglab.analysis.wording import figure, line_of
from buglab.trace.events import Checkpoint, Restore, ScheduleBuilt, ScheduleStep, StateKind, Update
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.sites import Stack

_FIXES = {
    Lost.WEIGHTS: "load every trained module's state_dict(), and change none of them afterwards",
    Lost.PRECISION: "save the weights for resuming in the precision that they are trained in",
    Lost.OPTIMIZER: "save optimizer.state_dict(), and load it into the optimizer that goes on",
    Lost.SCHEDULE: "save scheduler.state_dict(), and load it along with the optimizer's",
    Lost.SCALER: "save scaler.state_dict(), and load it",
    Lost.GENERATOR: "save torch.get_rng_state(), and set it last, just before the loop",
    Lost.PLACE: "save the epoch and the batch, and go on with the next one",
    Lost.DATA: "save the state of whatever picks the batches, and restore it",
    Lost.UNTRAINED: "save and load each buffer, and each copy of the model",
    Lost.BEST: "save the best score so far, and restore it",
    Lost.OTHER: "save and restore each value that the loop carries from one update to the next",
}
_NAMES = {
    Lost.WEIGHTS: "the weights",
    Lost.PRECISION: "the weights' last digits, which hides whatever else is lost",
    Lost.OPTIMIZER: "the optimizer's state",
    Lost.SCHEDULE: "the learning-rate schedule",
    Lost.SCALER: "the scaler's loss scale",
    Lost.GENERATOR: "the state of torch's random generator",
    Lost.PLACE: "the place in the data",
    Lost.DATA: "the place in the data, or a generator other than torch's global one",
    Lost.UNTRAINED: "a buffer or a copy of the model that evaluation uses",
    Lost.BEST: "what decides when to save, such as the best score",
    Lost.OTHER: "something that the loss or the update depends on",
}
# The run then differs as it would under another seed, and no harm has been measured.
_HARMLESS = {Lost.GENERATOR, Lost.PRECISION}


def _save_before(run: Run, step: int) -> Stack:
    saves = (each for each in reversed(run.of(Checkpoint)) if each.action == "save")
    return next((save.stack for save in saves if save.step <= step), ())


def _factors(steps: list[ScheduleStep]) -> list[float]:
    """By how much each step multiplies the first group's rate."""
    return [step.after[0] / step.before[0] if step.before[0] else math.inf for step in steps]


def _are_close(old: list[float], new: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(old, new, strict=False))


def _starts_again(old: list[ScheduleStep], new: list[ScheduleStep], horizon: int | None) -> bool:
    """Whether the new schedule retraces the old one, and that differs from going on with it."""
    if horizon is not None:
        return len(old) < horizon  # a finished schedule is followed by a second stage
    before, after = _factors(old), _factors(new)
    # The first step starts from the restored rate. Milestones need not have been reached yet.
    if min(len(old), len(new)) < 2 or not _are_close(before[1:], after[1:]):
        return False
    if not _are_close(before[:1], after[:1]):
        return True
    # It multiplies the restored rate, so it goes on rightly if it stopped after whole periods.
    known = max(before, after, key=len)
    period = next(shift for shift in itertools.count(1) if _are_close(known, known[shift:]))
    is_periodic = period < len(known) or _are_close(known[:-1], [1.0] * period)
    return not is_periodic or len(before) % period != 0


@rule(
    "schedule-not-restored",
    severity=Severity.ERROR,
    what="an optimizer is restored, and its schedule starts again",
    why="The optimizer's state holds the current rate, but not the place in the schedule. A new "
    "scheduler warms up and decays again from its first step.",
    fix=_FIXES[Lost.SCHEDULE],
    explains=("schedule-underrun",),
)
def schedule_not_restored(run: Run) -> Iterator[Sighting]:
    schedules = [each for each in schedules_of(run) if each.steps and not each.built.wants]
    for restore in (each for each in run.of(Restore) if each.state is StateKind.OPTIMIZER):
        position = run.position(restore)
        # By kind and length, the steps that the latest such scheduler had made until the restore.
        earlier = {
            (each.built.name, each.built.horizon): steps
            for each in schedules
            if (steps := [step for step in each.steps if run.position(step) < position])
        }
        for new in (each for each in schedules if each.built.optimizer == restore.number):
            built, first = new.built, new.steps[0]
            update = next((u for u in new.updates if run.position(u) > position), None)
            old = earlier.get((built.name, built.horizon))
            if not old or update is None or update.fresh_state or _is_rewound(run, old, update):
                continue
            # One that is restored, given `last_epoch` or wound forward is past its first step.
            is_new = first.position <= 1 and first.step >= update.step
            if is_new and _starts_again(old, new.steps, built.horizon):
                seen = f"the {built.name} had made {len(old):,} steps, and at update "
                seen += f"{update.step:,} a new one began at step 1, taking the rate from "
                seen += f"{figure(first.before[0])} to {figure(first.after[0])}"
                yield Sighting(restore.stack, seen, related=(_save_before(run, restore.step),))


def _is_rewound(run: Run, old: list[ScheduleStep], update: Update) -> bool:
    """An optimizer with no state of its own is restored to its start, for all that can be seen."""
    has_state = any(u.fresh_state and u.optimizer == old[0].optimizer for u in run.of(Update))
    return not has_state and update.lrs == old[0].before


@rule(
    "optimizer-not-restored",
    severity=Severity.ERROR,
    what="a run resumes, and its optimizer starts from empty state",
    why="Momentum and Adam's moments are part of the run. Without them the first updates after "
    "the resume have the wrong size and direction.",
    fix=_FIXES[Lost.OPTIMIZER],
)
def optimizer_not_restored(run: Run) -> Iterator[Sighting]:
    owners = {built.schedule: built.optimizer for built in run.of(ScheduleBuilt)}
    for restore in run.of(Restore):
        if restore.state is not StateKind.SCHEDULER or restore.number not in owners:
            continue
        optimizer, position = owners[restore.number], run.position(restore)
        update = next((u for u in run.of(Update) if u.optimizer == optimizer), None)
        steps = (s for s in run.of(ScheduleStep) if s.schedule == restore.number)
        step = next((s for s in steps if run.position(s) > position), None)
        # A warm start restores no schedule, and a rewind restores one that is at its start.
        if update is None or step is None or step.position <= 1 or update.step <= restore.step:
            continue
        if update.fresh_state:
            seen = f"the schedule went on from its step {step.position - 1:,.0f}, and at update "
            seen += f"{update.step:,} its optimizer had no state"
            yield Sighting(restore.stack, seen, related=(_save_before(run, restore.step),))


@rule(
    "resume-loses-state",
    severity=Severity.ERROR,
    what="a run that is stopped and resumed differs from an unbroken one",
    why="A checkpoint has to hold all that the next update depends on. Whatever it leaves out "
    "starts afresh, so the result depends on when the job was interrupted.",
    fix=_FIXES[Lost.OTHER],
)
def resume_loses_state(run: Run) -> Iterator[Sighting | Attempt]:
    if not isinstance(resumed := run.resumed, tuple):
        yield from filter(None, [resumed])
        return
    found = compare_resumed(run, *resumed)
    if isinstance(found, Obstacle):
        yield Attempt(Experiment.RESUME, found)
        return
    yield Attempt(Experiment.RESUME)
    if found.lost:
        place = found.loaded_at or found.saved_at
        seen = f"resumed from what {line_of(found.saved_at, place)} saved after update "
        seen += f"{found.step:,}, it differs from update {found.first_step:,} on; lost: "
        seen += "; ".join(_NAMES[lost] for lost in found.lost)
        fix = "; ".join(_FIXES[lost] for lost in found.lost)
        severity = Severity.WARNING if _HARMLESS.issuperset(found.lost) else None
        yield Sighting(place, seen, fix, related=(found.saved_at,), severity=severity)
