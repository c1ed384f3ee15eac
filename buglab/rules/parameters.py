"""Rules for parameters and optimizers: each trainable parameter gets a gradient and is updated."""

import itertools
from collections.abc import Iterator

from buglab.analysis.run import Run, by_call_site, union
from buglab.analysis.wording import count, figure, line_of, parameters
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.validation import folds_share_a_model
from buglab.trace.events import (
    Backward,
    Checkpoint,
    Conversion,
    Event,
    Forward,
    Loss,
    LostWrite,
    Nudge,
    OptimizerBuilt,
    Params,
    RateVariableChanged,
    Read,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)
from buglab.trace.sites import Stack


def _in_optimizers(run: Run) -> Params:
    held = union(built.params for built in run.of(OptimizerBuilt))
    return held | union(update.params for update in run.of(Update) if update.optimizer is not None)


@rule(
    "parameter-not-optimized",
    severity=Severity.WARNING,
    what="parameters get gradients, and nothing updates them",
    why="An optimizer holds the Parameter objects that it was given. A layer in a plain list, or "
    "one that is made or replaced after the optimizer, is not among them, and keeps its initial "
    "random weights while the rest of the model learns around it.",
    fix="give them to an optimizer, or freeze them with requires_grad_(False)",
    explains=("update-without-gradient", "parameter-without-gradient", "clip-without-parameters"),
)
def parameter_not_optimized(run: Run) -> Iterator[Sighting | Remark]:
    trace, idle = run.trace, left_out(run)
    if not idle:
        return
    seen = f"{parameters(trace, idle)} got gradients and did not move in {trace.steps:,} updates"
    stack, fix = _why_left_out(run, idle)
    optimizers = tuple(built.stack for built in run.of(OptimizerBuilt)[:1])
    stack = stack or (*optimizers, run.of(Backward)[0].stack)[0]
    # Fine-tuning often leaves a pretrained part out of the optimizer, and does not freeze it.
    loaded = union(load.params for load in run.of(Checkpoint) if not load.missing)
    if not fix and not idle & ~loaded:
        yield Remark(stack, f"{seen}; they keep the weights that were loaded")
    else:
        yield Sighting(stack, seen, fix, optimizers)


def left_out(run: Run) -> Params:
    """The parameters that get gradients and are meant to train, and that nothing moves."""
    # A model in eval mode that is left out is a fixed loss network or feature extractor.
    meant_to_train = run.trace.ran_in_train_mode | _in_no_module(run)
    idle = run.given_gradients & ~_in_optimizers(run) & ~run.trace.moved & meant_to_train
    # A bare tensor that the script differentiates by, as a physics loss does, is an input.
    return idle & ~(_bare(run) & union(b.reached for b in run.of(Backward) if not b.accumulates))


def _bare(run: Run) -> Params:
    return sum(1 << bit for bit, cohort in enumerate(run.trace.cohorts) if not cohort.in_module)


def _in_no_module(run: Run) -> Params:
    """Parameter objects that no module lists, as after `nn.Parameter(...).to(...)`."""
    trace = run.trace
    listed = union(model.params for model in trace.models) | trace.ran_with_grad
    return ~_bare(run) & ~listed if trace.models else 0


def _why_left_out(run: Run, idle: Params) -> tuple[Stack, str]:
    """The line that kept them out of the optimizer, and advice if the run shows how it did."""
    trace, optimizers = run.trace, run.of(OptimizerBuilt)
    built_at = trace.cohorts_in(idle)[0].built_at
    held, reached = _in_optimizers(run), run.given_gradients
    for first in (each for each in run.of(Conversion) if each.replaced & held):
        descendants = first.params  # in `model.to(device).float()`, each call replaces them
        for later in run.of(Conversion):
            descendants |= later.params if later.replaced & descendants else 0
        if descendants & idle:
            return first.stack, "convert the model before the optimizer is built"
    registered = union(model.params for model in trace.models)
    fresh_each_call = len(trace.cohorts_in(idle)) > trace.steps / 2 > 2
    if fresh_each_call and idle & ~registered:
        return built_at, "build the layer once, in __init__, and not on each call"
    if not idle & ~_bare(run):
        return built_at, "wrap the tensor in nn.Parameter, so that parameters() lists it"
    if not idle & ~_in_no_module(run):
        return built_at, "keep the Parameter itself on the model: .to() and arithmetic make copies"
    if idle & ~registered or not optimizers:
        return built_at, "give them to the optimizer; a model lists only the layers it registers"
    since = next(b.step for b in run.of(Backward) if b.reached & idle)
    if built_at and held & reached & ~union(b.reached for b in run.of(Backward) if b.step >= since):
        return built_at, "load the weights into the layers that the optimizer holds, or rebuild it"
    if held & ~reached & ~trace.ran_with_grad:
        for load in run.of(Checkpoint):
            if load.step <= since and load.params & idle and not load.params & held:
                return load.stack, "load the weights before the optimizer is built"
        if not held & reached:
            return optimizers[0].stack, "build the optimizer from the model that is trained"
        optimizer = line_of(optimizers[0].stack, built_at)
        return built_at, f"build the optimizer ({optimizer}) after this layer is in place"
    return optimizers[0].stack, ""


@rule(
    "parameter-without-gradient",
    severity=Severity.ERROR,
    what="parameters are used and optimized, and no gradient reaches them",
    why="`detach`, `.item()`, `.data`, `torch.tensor(...)` and a trip through NumPy all cut the "
    "graph. What lies before the cut still runs, but it gets no gradient.",
    fix="keep the graph intact from these layers to the loss, or leave them out of the optimizer",
    explains=(
        *("update-without-gradient", "loss-term-detached"),
        *("evaluation-in-train-mode", "graph-in-evaluation"),
    ),
)
def parameter_without_gradient(run: Run) -> Iterator[Sighting]:
    trace, passes = run.trace, run.of(Backward)
    reached = union(backward.reached for backward in passes)
    reached |= union(update.with_gradient for update in run.of(Update))
    unreached = run.ledger.updated & trace.ran_with_grad & trace.ran_in_train_mode & ~reached
    unreached &= ~trace.moved
    if not unreached or not passes:
        return
    # The pass that should have reached them is the last before their first update.
    update = next(update for update in run.of(Update) if update.params & unreached)
    earlier = list(map(run.position, run.before(update, Backward)))
    start, end = [0, *(earlier or [run.position(passes[0])])][-2:]
    before_backward = trace.events[start:end]
    cuts = [e for e in before_backward if isinstance(e, Read) and e.graph and e.direct]
    cuts = [cut for cut in cuts if cut.method == "detach"] or cuts
    dropped = [e for e in before_backward if isinstance(e, Loss) and e.graph and not e.consumed]
    seen = f"{parameters(trace, unreached)} ran with gradients on, and none of "
    seen += f"{count(len(passes), 'backward pass', 'backward passes')} reached them"
    others_learn = reached & run.ledger.updated
    if others_learn and dropped and run.was_stopped_early:
        return
    cuts = cuts or _cuts_of_output(trace.events[:end], unreached)
    if cuts or not others_learn:
        backward = trace.events[end]
        yield Sighting((*cuts, backward)[0].stack, seen, related=(backward.stack,))
    elif dropped:
        fix = "add this loss to the one that is differentiated"
        yield Sighting(dropped[0].stack, seen, fix, (passes[0].stack,))
    # Otherwise the graph is cut only if the loss depends on them. A head may just be unused.
    elif run.evidence_for("parameter-without-gradient"):
        layer = trace.cohorts_in(unreached)[-1].built_at
        yield Sighting(layer or passes[0].stack, seen, related=(passes[0].stack,))


def _cuts_of_output(events: list[Event], unreached: Params) -> list[Read]:
    """Find a detach straight after the unreached layers' forward pass, however early in the run."""
    own = (event for event in events if isinstance(event, Forward | Read | Loss | Backward))
    for call, following in itertools.pairwise(own):
        is_unreached = isinstance(call, Forward) and call.params and not call.params & ~unreached
        if is_unreached and isinstance(following, Read) and following.graph and following.direct:
            return [following]
    return []


@rule(
    "parameter-never-moves",
    severity=Severity.ERROR,
    what="parameters are updated, and stay exactly as they were",
    why="A learning rate of zero, or an update too small for the weights' precision, changes "
    "nothing.",
    fix="weights move only if the rate is above zero, and the step above their dtype's rounding",
)
def parameter_never_moves(run: Run) -> Iterator[Sighting]:
    for uses in run.ledger.uses_by_optimizer():
        updates = [use.update for use in uses if not use.update.skipped]
        stuck = union(update.with_gradient for update in updates) & ~run.trace.moved
        if not stuck or len(updates) < 5 or updates[0].optimizer is None:
            continue
        rates = [max(group) for group in zip(*(update.lrs for update in updates), strict=False)]
        # A rate of zero for one group is a way to freeze it. Where a few parameters stay put,
        # their true gradient may be zero, and what they get is rounding noise.
        cohorts, all_of = run.trace.cohorts_in(stuck), run.trace.cohorts_in(updates[0].params)
        few = sum(c.values for c in cohorts) * 2 < sum(c.values for c in all_of)
        if few or (0 in rates and any(rates)):
            continue
        yield Sighting(
            updates[0].stack,
            f"{parameters(run.trace, stuck)} had gradients and did not change in "
            f"{len(updates):,} updates, at learning rates up to {figure(max(rates, default=None))}",
            params=stuck,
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
    for same_line in by_call_site(causes):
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
    for writes in by_call_site(run.of(LostWrite)):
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
        found = Sighting(change.stack, seen, related=(own[0].stack,))
        yield found.only_noted_if(change.has_other_use)
