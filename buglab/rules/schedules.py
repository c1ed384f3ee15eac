"""Rules for learning-rate schedulers: each is stepped at the pace that it was sized for."""

import itertools
import math
import operator
import statistics
from collections.abc import Iterator

from buglab.analysis.row_sets import training_epochs
from buglab.analysis.run import Run, Schedule, by_call_site
from buglab.analysis.wording import count, figure, line_of
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import (
    Forward,
    LoaderPass,
    OptimizerBuilt,
    Restore,
    ScheduleBuilt,
    ScheduleStep,
    StateKind,
    Update,
)
from buglab.trace.sites import Stack

_FLOAT32 = 2.0**-24  # an update that is smaller than another by this factor is within its rounding


@rule(
    "schedule-detached",
    severity=Severity.ERROR,
    what="the scheduler drives an optimizer that is no longer used",
    why="A scheduler holds the optimizer that it was built with. It does not follow the variable.",
    fix="build a new scheduler whenever the optimizer is replaced",
    explains=("schedule-overrun", "schedule-underrun", "schedule-before-step"),
)
def schedule_detached(run: Run) -> Iterator[Sighting]:
    params = {built.optimizer: built.params for built in run.of(OptimizerBuilt)}
    scheduled = {step.optimizer for step in run.of(ScheduleStep)}
    for schedule in run.schedules:
        last = schedule.updates[-1].step if schedule.updates else 0
        idle = [step for step in schedule.steps if step.step > last and step.before != step.after]
        own = params.get(schedule.built.optimizer, 0)
        others = [
            update
            for update in run.of(Update)
            if update.step > last and update.params & own and update.optimizer not in scheduled
        ]
        # A wrapper that shares its groups with the inner optimizer does pass the rate on.
        if not idle or len(others) < 2 or len({update.lrs for update in others}) > 1:
            continue
        if others[0].optimizer is not None and others[-1].step > idle[0].step:
            successor = [b for b in run.of(OptimizerBuilt) if b.optimizer == others[0].optimizer]
            seen = f"{count(len(idle), 'scheduler step')} changed the rate of an unused "
            seen += f"optimizer, while {len(others):,} updates ran at a fixed "
            seen += figure(max(others[0].lrs, default=None))
            related = (schedule.built.stack, *(built.stack for built in successor[:1]))
            yield Sighting(idle[0].stack, seen, related=related)


@rule(
    "schedule-never-stepped",
    severity=Severity.ERROR,
    what="a scheduler is built and never stepped",
    why="A scheduler changes the learning rate only when its `step` is called.",
    fix="call scheduler.step() at the pace that the schedule was sized for",
)
def schedule_never_stepped(run: Run) -> Iterator[Sighting]:
    for schedule in run.schedules:
        updates = [update for update in schedule.updates if update.step > schedule.built.step]
        if schedule.steps or len(updates) < 2:
            continue
        stepped = any(step.optimizer == schedule.built.optimizer for step in run.of(ScheduleStep))
        if stepped or len({update.lrs for update in updates}) > 1:
            if run.ran_in_full and _only_changed_the_rate(run, schedule, updates[0]):
                seen = f"building the {schedule.built.name} changed the rate to "
                seen += f"{figure(max(updates[0].lrs))}, at which training began, and it was not "
                seen += f"stepped in {len(updates):,} updates"
                yield Sighting(schedule.built.stack, seen)
            continue
        epochs = len({start.step for start in run.of(LoaderPass) if not run.was_cut})
        if run.ran_in_full or (epochs > 3 and any(e.step for e in run.evaluations)):
            seen = f"all {len(updates):,} updates ran at the first rate of the "
            seen += f"{schedule.built.name}, {figure(max(updates[0].lrs, default=None))}"
            yield Sighting(schedule.built.stack, seen)


def _only_changed_the_rate(run: Run, schedule: Schedule, first: Update) -> bool:
    """Whether training began at a rate that it set, and no later scheduler replaced it."""
    built = schedule.built
    later = run.after(built, ScheduleBuilt)
    is_replaced = any(b.optimizer == built.optimizer and not b.wants for b in later)
    return bool(built.first_rates) and first.lrs == built.first_rates and not is_replaced


@rule(
    "schedule-stalled",
    severity=Severity.ERROR,
    what="the scheduler is stepped, and does not advance",
    why="An argument to `step` is taken for the epoch by every scheduler but ReduceLROnPlateau. "
    "And a scheduler that is built again starts from its first step again.",
    fix="call this scheduler's step() with no argument",
    explains=("schedule-underrun", "schedule-before-step"),
)
def schedule_stalled(run: Run) -> Iterator[Sighting]:
    schedules = {id(schedule.built): schedule for schedule in run.schedules}
    for schedule in schedules.values():
        positions = [step.position for step in schedule.steps]
        # A restart goes back to one position each time. A metric falls to new ones.
        falls = [after for before, after in itertools.pairwise(positions) if after < before]
        if len(set(falls)) > 1 and not any(r.state is StateKind.SCHEDULER for r in run.of(Restore)):
            seen = f"over {len(positions):,} steps its position went from {figure(positions[0])} "
            seen += f"to {figure(positions[-1])}, and moved backwards {count(len(falls), 'time')}"
            yield Sighting(schedule.steps[0].stack, seen, related=(schedule.built.stack,))
    for built in by_call_site(schedule.built for schedule in schedules.values()):
        each_steps_once = all(len(schedules[id(each)].steps) == 1 for each in built)
        if len(built) >= 3 and each_steps_once and len({each.optimizer for each in built}) == 1:
            seen = f"it was built {len(built):,} times for one optimizer, and each was stepped once"
            yield Sighting(built[0].stack, seen, "build the scheduler once, before the loop")


@rule(
    "schedule-overrun",
    severity=Severity.ERROR,
    what="the scheduler is stepped more often than it was sized for",
    why="A schedule counts calls of its `step`, and knows nothing of epochs or batches. Stepped "
    "too often it ends early: a cosine then rises again, and a decay leaves almost nothing.",
    fix="step it once for each unit that it was sized in (epoch or update), or resize it",
    explains=("schedule-before-step",),
)
def schedule_overrun(run: Run) -> Iterator[Sighting]:
    for schedule in run.schedules:
        if not schedule.steps or not schedule.updates or _may_be_sped_up(run, schedule):
            continue
        horizon, rates = schedule.built.horizon, schedule.rates
        pace = f"{len(schedule.steps):,} times in {count(len(schedule.updates), 'update')}"
        if horizon and _passes_its_end(run, schedule, horizon):
            seen = f"the {schedule.built.name} was sized for {count(horizon, 'step')} and was "
            seen += f"stepped {pace}"
        elif not horizon and (wasted := _updates_with_no_rate(run, schedule)):
            seen = f"the {schedule.built.name} was stepped {pace}, and the last {wasted:,} of them "
            seen += f"ran at a rate of {figure(max(rates[-wasted:]))} or less, from "
            seen += figure(max(rates))
        else:
            continue
        if horizon and _has_the_right_pace(run, schedule, horizon):
            fix = "size it for all the steps of the run"
            related = (schedule.built.stack, schedule.steps[0].stack)
            yield Sighting(_sized_at(schedule), seen, fix, related)
        else:
            yield Sighting(schedule.steps[0].stack, seen, related=(schedule.built.stack,))


def _may_be_sped_up(run: Run, schedule: Schedule) -> bool:
    """Whether it may be stepped at an interval that `--short` has scaled down."""
    return bool(run.trace.intervals) and len(schedule.steps) < len(schedule.updates) - 1


def _has_the_right_pace(run: Run, schedule: Schedule, horizon: int) -> bool:
    """Whether the schedule's length is wrong, since stepping less often would not fit it either."""
    steps, epochs = len(schedule.steps), _epochs(run)
    if steps > len(schedule.updates) + 1 or len(by_call_site(schedule.steps)) > 1:
        return False
    if run.ran_to_its_end and epochs > 1:
        return steps <= epochs or horizon > epochs + 1 or _is_one_epoch(run, schedule, horizon)
    return _is_one_epoch(run, schedule, horizon)


def _is_one_epoch(run: Run, schedule: Schedule, horizon: int) -> bool:
    return horizon == _first_epoch(run, schedule) != _epochs(run)


def _sized_at(schedule: Schedule) -> Stack:
    """The line that builds it, or the call that handed its length to the helper which does."""
    built, stepped = schedule.built, schedule.steps[0].stack
    depth = len(built.arguments)
    while (
        depth > 1
        and built.horizon in built.arguments[depth - 1]
        and built.stack[: depth - 1] != stepped[: depth - 1]
    ):
        depth -= 1
    return built.stack[: depth or None]


def _first_epoch(run: Run, schedule: Schedule) -> int:
    """Count the updates before the loader starts again, or else before the first evaluation."""
    first = schedule.updates[0].step
    starts = [epoch.start.step for epoch in training_epochs(run)]
    ends = (step for step in starts or [e.step for e in run.evaluations] if step >= first)
    end = next(ends, run.trace.steps)
    return sum(update.step <= end for update in schedule.updates)


def _epochs(run: Run) -> int:
    """Count the passes over the training data, by its loader or else by the evaluations."""
    return len(training_epochs(run)) or len({e.step for e in run.evaluations if e.step})


def _rounding(run: Run, schedule: Schedule) -> int:
    """The most steps by which a length may be off, if it rounds each epoch's batches down."""
    if len(schedule.steps) < len(schedule.updates) - 1 or len(by_call_site(schedule.steps)) > 1:
        return 1
    rows = [sum(forward.rows for forward in step.forwards) for step in run.steps]
    usual = statistics.mode(rows)
    return 1 + max(len(training_epochs(run)), sum(each < usual for each in rows))


def _passes_its_end(run: Run, schedule: Schedule, horizon: int) -> bool:
    steps, updates, rounding = len(schedule.steps), len(schedule.updates), _rounding(run, schedule)
    if schedule.steps[-1].position <= horizon + rounding:
        return False
    if not schedule.built.holds:
        return True
    # Staying at the final rate may be meant, unless the length is the run's in a larger unit.
    in_epochs = run.ran_to_its_end and horizon == _epochs(run) != _first_epoch(run, schedule)
    return in_epochs or steps > updates + rounding >= horizon


def _updates_with_no_rate(run: Run, schedule: Schedule) -> int:
    """Count the last updates, if the schedule has decayed their rate to almost nothing."""
    rates = schedule.rates
    if max(rates) <= 0 or schedule.built.wants:
        return 0
    at_zero = sum(1 for _ in itertools.takewhile(lambda rate: rate <= 0, reversed(rates)))
    if at_zero > _rounding(run, schedule):
        return at_zero
    # A steep decay is a choice if it steps once an epoch. With one full batch, that is each update.
    is_full_batch = len({step.forwards[0].inputs for step in run.steps if step.forwards}) == 1
    epochs = len(rates) + 1 if is_full_batch else len(training_epochs(run)) + 1
    if len(schedule.steps) <= epochs or len(schedule.steps) < len(rates) - 1:
        return 0
    # Stepped on each update, a decay that was meant for epochs leaves most epochs almost no rate.
    length, peak = _first_epoch(run, schedule), max(rates)
    if 1 < length <= len(rates) / 2:
        if rates[0] == peak and set(rates[min(length, _epochs(run)) :]) == {min(rates)} != {peak}:
            return len(rates) - length  # it made its last cut within the first epoch
        most = rates[max((len(rates) // length - 1) // 2, 1) * length :]
        if sum(most) < peak:
            return len(most)
    lost = sum(1 for _ in itertools.takewhile(lambda r: r < _FLOAT32 * peak, reversed(rates)))
    return lost if lost > _rounding(run, schedule) else 0


@rule(
    "schedule-underrun",
    severity=Severity.WARNING,
    what="the scheduler is stepped less often than it was sized for",
    why="A schedule that is sized in updates and stepped once an epoch covers only its first few "
    "steps. With a warm-up, the whole run stays at a fraction of the intended rate.",
    fix="step it after every update, or size it in the unit in which it is stepped",
)
def schedule_underrun(run: Run) -> Iterator[Sighting | Remark]:
    if any(restore.state is StateKind.SCHEDULER for restore in run.of(Restore)):
        return  # each part of a resumed run covers a part of the schedule
    for schedule in run.schedules:
        horizon, steps, updates = schedule.built.horizon, schedule.steps, schedule.updates
        if not steps or not updates or not run.ran_to_its_end:
            continue
        position = steps[-1].position
        pace = f"stepped {count(len(steps), 'time')} in {count(len(updates), 'update')}"
        rounding = _rounding(run, schedule)
        # A length in another unit is at least twice too long.
        if horizon and 2 * position - rounding <= horizon > position + rounding:
            # Early stopping also ends short of the horizon, but then nothing else matches it.
            if not _sized_in_another_unit(run, schedule, horizon):
                continue
            seen = f"the {schedule.built.name} was sized for {horizon:,} steps and was {pace}"
        elif not horizon and _never_warmed_up(schedule):
            seen = f"the {schedule.built.name} was {pace}, and was still warming up at the end"
        else:
            continue
        seen += f"; the rate went from {figure(schedule.rates[0])} to {figure(schedule.rates[-1])}"
        if not horizon and _warms_up_in_epochs(run, schedule):
            yield Remark(steps[0].stack, seen)
        elif len(steps) >= len(updates) - 1:  # the pace is right, so the length is to blame
            fix = f"size it for the run's {count(len(updates), 'update')}"
            yield Sighting(_sized_at(schedule), seen, fix, (schedule.built.stack, steps[0].stack))
        else:
            yield Sighting(steps[0].stack, seen, related=(schedule.built.stack,))


def _sized_in_another_unit(run: Run, schedule: Schedule, horizon: int) -> bool:
    """Whether the schedule's length is the run's number of updates, micro-batches or samples."""
    updates, epochs = len(schedule.updates), len(schedule.steps)
    rounded_per_epoch = horizon % epochs == 0 and abs(updates - horizon) <= min(epochs, horizon / 5)
    if run.was_cut:  # a length that comes from the dataset's could match any other count by chance
        return updates == horizon
    if abs(updates - horizon) <= 2 or rounded_per_epoch:
        return True
    passes = [len(run.ledger.use_of(update).sources) for update in schedule.updates]
    steps = [run.steps[update.step - 1] for update in schedule.updates]
    rows = [step.forwards[0].rows if step.forwards else 0 for step in steps]
    samples = sum(map(operator.mul, passes, rows))
    if samples == horizon:
        return True
    if _may_have_stopped_early(run):  # at half of its length, say, and by chance
        return False
    # A run that ends in the middle of an epoch was stopped, and has no epochs' lengths to round.
    is_stopped = any(len(e.batches) < (e.start.length or 0) for e in training_epochs(run)[-1:])
    rounding = 0 if is_stopped else _rounding(run, schedule) * max(passes)
    in_micro_batches = max(passes) > 1 and abs(sum(passes) - horizon) <= rounding
    return in_micro_batches or abs(samples - horizon) < rounding * max(rows)


def _may_have_stopped_early(run: Run) -> bool:
    """Whether the last validation was no better than an earlier one."""
    losses = ([e.loss for e in each if e.loss is not None] for each in run.evaluations_by_site)
    scores: list[float] = max(losses, key=len, default=[])
    return len(scores) > 1 and scores[-1] >= min(scores[:-1])


def _never_warmed_up(schedule: Schedule) -> bool:
    steps = schedule.steps
    rarely = 3 <= len(steps) <= len(schedule.updates) / 3
    # A warm-up that is no longer stepped has ended.
    pace = len(schedule.updates) / len(steps)
    to_the_end = schedule.updates[-1].step - steps[-1].step <= pace
    return rarely and to_the_end and all(max(step.after) > max(step.before) for step in steps)


def _warms_up_in_epochs(run: Run, schedule: Schedule) -> bool:
    """Whether the warm-up's length is nearer, by ratio, to the run's epochs than to its updates."""
    built = (each for each in run.of(OptimizerBuilt) if each.optimizer == schedule.built.optimizer)
    peak = max((rate for each in built for rate in each.lrs), default=0.0)
    last = schedule.steps[-1]
    length = peak / (max(last.after) - max(last.before))  # if it rises in a straight line
    return 0 < length < math.sqrt(len(schedule.steps) * len(schedule.updates))


@rule(
    "schedule-before-step",
    severity=Severity.WARNING,
    what="the scheduler steps before the optimizer",
    why="The first learning rate of the schedule is never used, and every later one comes a step "
    "early.",
    fix="call scheduler.step() after optimizer.step()",
)
def schedule_before_step(run: Run) -> Iterator[Sighting]:
    for schedule in run.schedules:
        updates = [update for update in schedule.updates if update.step > schedule.built.step]
        early = [step for step in schedule.steps if updates and step.step < updates[0].step]
        # A position that was passed in, and catching up after a resume, skip nothing.
        if not early or early[0].position != 1 or len(schedule.steps) < 2:
            continue
        in_loop = any(step.stack is early[0].stack for step in schedule.steps[len(early) :])
        if in_loop and (len(early) == 1 or run.before(early[-1], Forward)):
            first, here = updates[0], early[0].stack
            seen = f"the schedule had made {count(len(early), 'step')} before the first update, "
            seen += f"which ran at {figure(max(first.lrs, default=None), 6)} where the schedule "
            seen += f"starts at {figure(max(early[0].before, default=None), 6)}"
            fix = f"move {line_of(here, here)} after {line_of(first.stack, here)}"
            yield Sighting(here, seen, fix, (first.stack,))


@rule(
    "plateau-wrong-direction",
    severity=Severity.WARNING,
    what="the scheduler takes an improving metric for a stalled one",
    why="ReduceLROnPlateau waits for its metric to fall, unless it is given mode='max'. Given an "
    "accuracy, it cuts the rate while the model is still getting better.",
    fix="set `mode` to the direction in which the metric improves",
    explains=("schedule-overrun",),
)
def plateau_wrong_direction(run: Run) -> Iterator[Sighting | Remark]:
    """The value that the scheduler waits to beat must not date from the model's worst moment."""
    for schedule in run.schedules:
        steps = [step for step in schedule.steps if step.metric is not None]
        sign = 1 if schedule.built.wants == "min" else -1
        best = min(range(len(steps)), key=lambda i: (sign * (steps[i].metric or 0), -i), default=0)
        if not (cuts := sum(step.before != step.after for step in steps[best + 1 :])):
            continue
        training, validation = _errors_before(run, steps)
        is_worst = any(each[best] == max(each) for each in validation or training)
        if not is_worst or any(each[best] == min(each) for each in (*training, *validation)):
            continue
        score = "a validation score" if validation else "the training loss"
        seen = f"in mode '{schedule.built.wants}' the scheduler cut the rate {count(cuts, 'time')} "
        seen += f"while it waited to beat the {figure(steps[best].metric)} of update "
        seen += f"{steps[best].step:,}, where {score} was at its worst"
        better, mode = ("higher", "max") if sign > 0 else ("lower", "min")
        fix = f"if a {better} value of this metric is better, pass mode='{mode}'"
        found = Sighting(schedule.built.stack, seen, fix, (steps[0].stack,))
        # The metric may be a validation loss that is written by hand, and rises by overfitting.
        yield found.only_noted_if(not validation and any(each.step for each in run.evaluations))


def _errors_before(run: Run, steps: list[ScheduleStep]) -> tuple[list[list[float]], ...]:
    """The training loss, and each validation loss and error rate, at these scheduler steps.

    A series is left out unless it is known at every step, and changes.
    """
    ends = [step.step for step in steps]
    spans = (run.steps[start:end] for start, end in itertools.pairwise([0, *ends]))
    training = [[statistics.fmean([s.loss or 0 for s in span] or [math.nan]) for span in spans]]
    validation = []
    for series in run.evaluations_by_site:
        losses = {each.step: each.loss for each in series if each.loss is not None}
        errors = {each.step: 1 - each.accuracy for each in series if each.accuracy is not None}
        validation += [[each.get(end, math.nan) for end in ends] for each in (losses, errors)]
    return tuple(
        [each for each in kind if math.isfinite(sum(each)) and min(each) < max(each)]
        for kind in (training, validation)
    )
