"""Rules for the learning rate: the one that a script sets is the one that the optimizer uses."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Remark, Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.schedules import schedules_of
from buglab.analysis.wording import count, figure
from buglab.trace.events import (
    LostWrite,
    Nudge,
    RateVariableChanged,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)


@rule(
    "schedule-overwritten",
    severity=Severity.ERROR,
    what="the rate that the scheduler sets is replaced before it is used",
    why="The optimizer uses whatever was last written to its param_groups.",
    fix="set the learning rate in one place only",
)
def schedule_overwritten(run: Run) -> Iterator[Sighting]:
    for schedule in schedules_of(run):
        pairs = schedule.steps_with_next_update(run.of(ScheduleStep))
        changing = [(step, update) for step, update in pairs if step.before != step.after]
        if len(changing) < 2 or any(step.after == update.lrs for step, update in changing):
            continue
        # A warm-up by hand may fill the whole of a short run.
        if run.ran_in_full or len({update.lrs for _, update in changing}) == 1:
            step, update = changing[0]
            seen = f"none of the {len(changing):,} rates that it set was used; at update "
            seen += f"{update.step:,} it had set {figure(max(step.after))}, and the optimizer used "
            seen += figure(max(update.lrs))
            yield Sighting(step.stack, seen, related=(update.stack,))


@rule(
    "schedule-doubled",
    severity=Severity.WARNING,
    what="two schedulers of one kind drive one optimizer, and another optimizer has none",
    why="A scheduler changes the optimizer that it was given. That one's rate decays twice over, "
    "and the other's never does.",
    fix="give each scheduler its own optimizer",
    explains=("schedule-overrun", "schedule-overwritten"),
)
def schedule_doubled(run: Run) -> Iterator[Sighting]:
    scheduled = {built.optimizer for built in run.of(ScheduleBuilt)}
    left_out = sum(update.optimizer not in (*scheduled, None) for update in run.of(Update))
    firsts: dict[object, ScheduleBuilt] = {}
    for each in (each for each in schedules_of(run) if left_out and each.steps and each.updates):
        built, pace = each.built, tuple(step.step for step in each.steps)
        if (first := firsts.setdefault((built.optimizer, built.name, pace), built)) is not built:
            seen = f"both {built.name}s stepped {count(len(pace), 'time')}, and {left_out:,} "
            seen += "updates of another optimizer had no schedule"
            yield Sighting(built.stack, seen, related=(first.stack,))


@rule(
    "optimizer-write-lost",
    severity=Severity.ERROR,
    what="a hyperparameter is written to a copy of the optimizer's settings",
    why="`state_dict()` returns new dictionaries. Changing them does not change the optimizer.",
    fix="write to optimizer.param_groups",
    explains=("logged-rate-not-used",),
)
def optimizer_write_lost(run: Run) -> Iterator[Sighting]:
    for writes in by_place(run.of(LostWrite)):
        last = writes[-1]
        seen = f"{count(len(writes), 'write')} had no effect; the last set {last.key} to "
        seen += f"{figure(last.written)}, and the optimizer kept {figure(last.actual)}"
        yield Sighting(last.stack, seen)


@rule(
    "logged-rate-not-used",
    severity=Severity.WARNING,
    what="the variable that gave the optimizer its learning rate changes, and the rate does not",
    why="An optimizer copies its rate when it is built. Changing the variable afterwards changes "
    "the log, and nothing else.",
    fix="write the new rate to each of optimizer.param_groups",
)
def logged_rate_not_used(run: Run) -> Iterator[Sighting | Remark]:
    updates = run.of(Update)
    if run.of(Nudge) or any(update.optimizer is None for update in updates):
        return  # a step that is written by hand reads the variable itself
    used = {rate for update in updates for rate in update.lrs}
    for change in run.of(RateVariableChanged):
        own = [update for update in updates if update.optimizer == change.optimizer]
        since = sum(update.step >= change.step for update in own)
        # A script that was stopped may have been about to write it.
        is_too_soon = since < (1 if run.ran_in_full else 2)
        if is_too_soon or change.value in used or len({update.lrs for update in own}) > 1:
            continue
        seen = f"`{change.variable}` went from {figure(change.rate)} to {figure(change.value)} "
        seen += f"before update {change.step:,}, and the {count(since, 'update')} since ran at "
        seen += figure(change.rate)
        if change.has_other_use:
            yield Remark(change.stack, seen)
        else:
            yield Sighting(change.stack, seen, related=(own[0].stack,))
