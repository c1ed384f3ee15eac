"""Rules for optimizers: each one steps, keeps its state, and uses the rate that the script sets."""

from collections.abc import Iterator

from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count, figure, parameters
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.validation import folds_share_a_model
from buglab.trace.events import (
    Backward,
    Checkpoint,
    LostWrite,
    Nudge,
    OptimizerBuilt,
    Params,
    RateVariableChanged,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)


@rule(
    "optimizer-never-stepped",
    severity=Severity.ERROR,
    what="an optimizer's parameters get gradients, and it never steps",
    why="Only `step` changes the weights. Without it, that part of the model stays as it began.",
    fix="call this optimizer's step() after the backward pass",
    explains=("gradient-reused", "gradient-wiped", "schedule-never-stepped"),
)
def optimizer_never_stepped(run: Run) -> Iterator[Sighting]:
    if run.was_stopped_early:
        return
    idle = run.given_gradients & ~run.ledger.updated & ~run.trace.moved
    for built in run.of(OptimizerBuilt):
        if params := built.params & idle:
            idle &= ~params
            passes = [backward for backward in run.of(Backward) if backward.reached & params]
            yield Sighting(
                built.stack,
                f"{parameters(run.trace, params)} got gradients from "
                f"{count(len(passes), 'backward pass', 'backward passes')}, and no update",
                related=(passes[0].stack,),
            )


@rule(
    "optimizer-state-reset",
    severity=Severity.ERROR,
    what="the optimizer's state is thrown away again and again",
    why="A new optimizer starts with no momentum and no step count. Adam then takes steps of "
    "full size in every direction, as it does at the very start of training.",
    fix="correct code keeps one optimizer for as long as it trains one model, and changes the rate "
    "through param_groups; a new fold or trial gets a new model too",
    explains=("schedule-detached", "schedule-never-stepped"),
)
def optimizer_state_reset(run: Run) -> Iterator[Sighting]:
    built = {event.optimizer: event for event in reversed(run.of(OptimizerBuilt))}
    trained: set[Params] = set()
    resets: list[Update] = []
    for event in run.trace.events:
        if isinstance(event, Checkpoint) and event.params:
            trained = {params for params in trained if not params & event.params}  # a new start
        elif isinstance(event, Update) and event.fresh_state:
            if event.with_gradient in trained and not event.rewound:
                resets.append(event)
            trained.add(event.with_gradient)
    causes = [built.get(reset.optimizer or 0, reset) for reset in resets]
    for same_line in by_place(causes):
        # One reset is a second stage of training. Folds need new optimizers, and new models too.
        if len(same_line) >= 2 and not folds_share_a_model(run):
            first = resets[causes.index(same_line[0])]
            yield Sighting(
                same_line[0].stack,
                f"the same parameters started from empty optimizer state "
                f"{len(same_line) + 1} times, the second time at update {first.step:,}",
                related=(first.stack,),
            )


@rule(
    "parameter-listed-twice",
    severity=Severity.ERROR,
    what="an optimizer holds a parameter more than once",
    why="Each entry is updated, so a shared or tied weight in two joined lists moves twice on "
    "every step.",
    fix="take the parameters from one module that holds them all, or drop the repeats",
)
def parameter_listed_twice(run: Run) -> Iterator[Sighting]:
    for built in run.of(OptimizerBuilt):
        if built.duplicates and built.params & run.ledger.updated:
            seen = f"{count(built.duplicates, 'entry', 'entries')} of the {built.name} repeated "
            seen += f"one of its {parameters(run.trace, built.params)}"
            yield Sighting(built.stack, seen, params=built.params)


@rule(
    "schedule-overwritten",
    severity=Severity.ERROR,
    what="the rate that the scheduler sets is replaced before it is used",
    why="The optimizer uses whatever was last written to its param_groups.",
    fix="set the learning rate in one place only",
)
def schedule_overwritten(run: Run) -> Iterator[Sighting]:
    latest = {(step.optimizer, step.step): step for step in run.of(ScheduleStep)}
    for schedule in run.schedules:
        # Each update that follows a change of the rate by this scheduler, with that change.
        changing = [
            (step, update)
            for update in schedule.updates
            if (step := latest.get((schedule.built.optimizer, update.step - 1)))
            if step.schedule == schedule.built.schedule and step.before != step.after
        ]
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
    for each in (each for each in run.schedules if left_out and each.steps and each.updates):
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
