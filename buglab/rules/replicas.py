"""Rules for replicas: they start equal and stay equal. Where they diverge, name the cause."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from buglab.analysis.ranks import (
    Divergence,
    divergences,
    gradient_exchanges,
    is_same_norm,
    is_sharded,
    lines_in,
    replica_distance,
    side_by_side,
)
from buglab.analysis.run import Run, Step
from buglab.analysis.wording import count, figure, line_of, ranks_named, told_apart
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import (
    Backward,
    Checkpoint,
    Clear,
    Clip,
    Conversion,
    Event,
    Forward,
    OptimizerBuilt,
    Restore,
    ScheduleBuilt,
    ScheduleStep,
    StateKind,
)
from buglab.trace.ranks import HandEdit, History, Standing, Subject, Wrapped, WrapperCall, unwrapped
from buglab.trace.sites import Stack

Cause = tuple[Stack, str, str]  # the line to fix, what was seen there, and the fix
_Sides = Sequence[Sequence[Event]]  # one list for each rank of a pair
_ROUNDING = 1e-5  # relative drift of the weights if each rank sums gradients in its own order


class _Kind(Enum):
    START = auto()
    NOT_AVERAGED = auto()
    DRIFT = auto()


@rule(
    "replicas-start-apart",
    severity=Severity.ERROR,
    what="the ranks start from different weights",
    why="Averaged gradients move every replica by the same amount, so replicas that start apart "
    "never meet. DDP copies rank 0's weights once, when it is built, and nothing else does.",
    fix="broadcast rank 0's weights after their last change before training",
    explains=("checkpoint-not-loaded", "optimizer-not-restored", "schedule-not-restored"),
)
def replicas_start_apart(run: Run) -> Iterator[Sighting]:
    for divergence in _of_kind(run, _Kind.START):
        history = divergence.history
        elsewhere = _outside_wrapper(divergence) if history.standing is Standing.OUTSIDE else None
        built = _owner(history) or divergence.pair.steps[0][0].updates[0].stack
        cause = _weights_changed(divergence) or elsewhere or (built, "", "")
        yield _sighting(run, divergence, cause)


@rule(
    "gradients-not-averaged",
    severity=Severity.ERROR,
    what="gradients are not averaged, so each rank trains a model of its own",
    why="DDP averages only after its own forward pass, outside `no_sync`, and only the parameters "
    "that it was built with. The loss still falls, on a model that sees a part of the data.",
    fix="correct code averages every gradient before each step(), through DDP or all_reduce",
)
def gradients_not_averaged(run: Run) -> Iterator[Sighting | Remark]:
    for divergence in filter(_is_kept_by_each_rank, divergences(run)):
        history = divergence.history
        seen = f"no wrapper holds {unwrapped(history.name)}, so each rank trains and saves its own"
        yield Remark(_owner(history), seen)
    for divergence in _of_kind(run, _Kind.NOT_AVERAGED):
        rank, step = divergence.pair.runs[1], divergence.steps[1]
        last = (step.backwards or step.updates)[-1].stack
        if divergence.history.standing is Standing.AVERAGED:
            cause = _why_ddp_did_not_average(rank, step)
        else:
            cause = _outside_wrapper(divergence) or _exchange_missed(rank, step)
        ours, theirs = told_apart(*(mark.computed for mark in divergence.marks))
        stack, seen, fix = cause or (last, "", "")
        if _is_unused_on_one(divergence) and gradient_exchanges(rank):
            fix = "all-reduce every parameter on every rank, with zeros where it has no gradient"
        norms = f"its gradient had the norm {ours} on one and {theirs} on the other"
        yield _sighting(run, divergence, (stack, "; ".join(filter(None, (norms, seen))), fix), last)


@rule(
    "replicas-drift",
    severity=Severity.ERROR,
    what="the ranks update their replicas differently",
    why="Only gradients are averaged. A clip, a learning rate, a skipped step or a load that "
    "differs between ranks makes the weights diverge, and nothing makes them equal again.",
    fix="let every rank make the same update",
    explains=(
        *("schedule-never-stepped", "schedule-stalled", "schedule-underrun", "gradient-wiped"),
        *("optimizer-not-restored", "schedule-not-restored", "metric-from-one-rank"),
    ),
)
def replicas_drift(run: Run) -> Iterator[Sighting]:
    for divergence in _of_kind(run, _Kind.DRIFT):
        finders = _step_skipped, _gradient_changed, _rate_differs, _optimizer_differs
        is_earlier = divergence.marks[0].before != divergence.marks[1].before
        update = divergence.steps[0].updates[0].stack
        found = (find(divergence) for find in ((_weights_changed,) if is_earlier else finders))
        if cause := next(filter(None, found), None):
            yield _sighting(run, divergence, cause, update)
        elif all(distance > _ROUNDING for _, distance in replica_distance(run)[-1:]):
            seen = "they differed before it" if is_earlier else "no cause was seen"
            yield _sighting(run, divergence, (update, seen, ""))


def _of_kind(run: Run, kind: _Kind) -> Iterator[Divergence]:
    for each in divergences(run):
        if not (each.is_resynchronised or _is_kept_by_each_rank(each)) and _kind_of(each) is kind:
            yield each


def _is_kept_by_each_rank(divergence: Divergence) -> bool:
    """Whether these parameters lie outside DDP, and each rank saves to a file of its own."""
    runs, histories = divergence.pair.runs, [ours for ours, _ in divergence.parameters]
    # A file holds them if it has their size, or the model's. Ranks also save their own seeds.
    sizes = [sum(each.values for each in held) for held in (histories, runs[0].trace.histories)]
    saves = ([c for c in run.of(Checkpoint) if c.action == "save"] for run in runs)
    ours, theirs = ({c.name for c in own if c.contents and c.contents[1] in sizes} for own in saves)
    is_outside = all(each.standing is Standing.OUTSIDE for each in histories)
    return bool(is_outside and runs[0].of(Wrapped) and ours - theirs and theirs - ours)


def _kind_of(divergence: Divergence) -> _Kind:
    ours, theirs = divergence.marks
    if divergence.from_the_start:
        return _Kind.START
    if ours.before != theirs.before or _step_skipped(divergence):
        return _Kind.DRIFT
    if is_same_norm(ours.computed, theirs.computed) or is_same_norm(ours.applied, theirs.applied):
        return _Kind.DRIFT
    exchanged = {each.step + 1 for each in gradient_exchanges(divergence.pair.runs[1])}
    if _is_unused_on_one(divergence) or divergence.step not in exchanged:
        return _Kind.NOT_AVERAGED
    was_equal = _edited_differently(divergence) or _differ_by_one_factor(divergence)
    return _Kind.DRIFT if was_equal else _Kind.NOT_AVERAGED


def _is_unused_on_one(divergence: Divergence) -> bool:
    return sum(mark.computed == mark.applied == 0 for mark in divergence.marks) == 1


def _differ_by_one_factor(divergence: Divergence) -> bool:
    """Whether one rank's gradients are a multiple of the other's, as different data never gives."""
    marks = (both for each in divergence.parameters for both in side_by_side(each))
    ratios = [a.applied / b.applied for a, b in marks if a.step == divergence.step and b.applied]
    return len(ratios) > 1 and is_same_norm(min(ratios), max(ratios))


def _sighting(run: Run, divergence: Divergence, cause: Cause, *related: Stack) -> Sighting:
    (stack, evidence, fix), (first, *more) = cause, divergence.parameters
    when = "before" if divergence.from_the_start else "from"
    seen = f"{when} update {divergence.step:,}, {ranks_named(divergence.pair.ranks)} differed in "
    seen += unwrapped(first[0].name) or f"a parameter of {count(first[0].values, 'value')}"
    seen += f" and {count(len(more), 'more parameter')}" if more else ""
    seen += f"; {evidence}" if evidence else ""
    for step, distance in replica_distance(run)[-1:]:
        if distance > _ROUNDING:  # differences in layers of one shape can cancel in the estimate
            seen += f"; after update {step:,} the weights were about "
            seen += f"{figure(100 * distance, 2)}% apart"
    return Sighting(stack, seen, fix, related, ranks=divergence.pair.ranks)


def _on_one_rank(divergence: Divergence, sides: _Sides, did: str) -> Cause | None:
    """Find a line that one rank ran more often than the other."""
    counts = [Counter(lines_in(event.stack) for event in side) for side in sides]
    for index, side in enumerate(sides):
        for lines, event in {lines_in(event.stack): event for event in side}.items():
            if counts[index][lines] > counts[1 - index][lines]:
                one, other = divergence.pair.ranks[index], divergence.pair.ranks[1 - index]
                seen = f"rank {one} {did} here, and rank {other} did not"
                return event.stack, seen, "run this line on every rank"
    return None


def _edits_of(subject: Subject, sides: list[list[HandEdit]]) -> list[list[HandEdit]]:
    return [[edit for edit in side if edit.subject is subject] for side in sides]


def _weights_changed(divergence: Divergence) -> Cause | None:
    loads = [[c for c in side if c.action == "load"] for side in divergence.in_step(Checkpoint)]
    if divergence.history.standing is not Standing.OUTSIDE:  # DDP copies what came before it
        loads = [
            [each for each in side if run.before(each, Wrapped)]
            for run, side in zip(divergence.pair.runs, loads, strict=True)
        ]
    if cause := _on_one_rank(divergence, loads, "loaded weights"):
        return cause
    for ours, theirs in zip(*loads, strict=True):
        if ours.contents != theirs.contents:
            return ours.stack, "they loaded different weights here", "load one checkpoint on all"
    edits = _edits_of(Subject.WEIGHTS, divergence.in_step(HandEdit))
    fix = "change the weights in the same way on every rank, or before DDP is built"
    on_both = ((edit.stack, "each rank changed its weights here", fix) for edit in edits[0])
    return _on_one_rank(divergence, edits, "changed its weights") or next(on_both, None)


def _step_skipped(divergence: Divergence) -> Cause | None:
    steps = divergence.steps
    effort = [(not step.skipped, -len(step.backwards)) for step in steps]
    if effort[0] == effort[1]:
        return None
    skipping = effort.index(min(effort))
    one, other = divergence.pair.ranks[skipping], divergence.pair.ranks[1 - skipping]
    seen = f"rank {one} left out a step that rank {other} made"
    return steps[1 - skipping].updates[0].stack, seen, "all-reduce the decision to skip a step"


def _edited_differently(divergence: Divergence) -> Cause | None:
    """A call that changes gradients, and that differs between the ranks."""
    clips = divergence.in_step(Clip)
    if cause := _on_one_rank(divergence, clips, "clipped its gradients"):
        return cause
    for ours, theirs in zip(*clips, strict=True):
        if ours.limit != theirs.limit:
            seen = f"they clipped at {_both(ours.limit, theirs.limit)}"
            return ours.stack, seen, "clip at one limit on every rank"
    wipes = [[each for each in side if each.norm] for side in divergence.in_step(Clear)]
    if cause := _on_one_rank(divergence, wipes, "zeroed its gradients"):
        return cause
    edits = _edits_of(Subject.GRADIENTS, divergence.in_step(HandEdit))
    exchanges = {each.stack for run in divergence.pair.runs for each in gradient_exchanges(run)}
    edits = [[each for each in side if each.stack not in exchanges] for side in edits]
    return _on_one_rank(divergence, edits, "changed its gradients")


def _gradient_changed(divergence: Divergence) -> Cause | None:
    ours, theirs = divergence.marks
    if is_same_norm(ours.applied, theirs.applied):
        return None
    edits = _edits_of(Subject.GRADIENTS, divergence.until(HandEdit))[0]
    line = (divergence.steps[0].updates[0], *edits)[-1].stack
    fix = "change averaged gradients only by what is the same on every rank"
    stack, seen, fix = _edited_differently(divergence) or (line, "each changed them by hand", fix)
    norms = _both(ours.applied, theirs.applied)
    return stack, f"the optimizers got gradient norms of {norms}: {seen}", fix


def _both(one: float | None, other: float | None) -> str:
    return " and ".join(told_apart(one, other))


def _rate_differs(divergence: Divergence) -> Cause | None:
    rates = ((rate for each in step.updates for rate in each.lrs) for step in divergence.steps)
    differing = next((each for each in zip(*rates, strict=False) if each[0] != each[1]), None)
    if differing is None:
        return None
    stack, seen, fix = _rate_source(divergence)
    return stack, f"the learning rates were {_both(*differing)}{seen}", fix


def _rate_source(divergence: Divergence) -> Cause:
    stepped, edits = (
        divergence.until(ScheduleStep),
        _edits_of(Subject.RATES, divergence.until(HandEdit)),
    )
    alone = (
        _state_restored(divergence)
        or _on_one_rank(divergence, stepped, "stepped a scheduler")
        or _on_one_rank(divergence, divergence.until(ScheduleBuilt), "built a scheduler")
        or _on_one_rank(divergence, edits, "set the rate")
    )
    if alone:
        return alone[0], f": {alone[1]}", alone[2]
    for ours, theirs in zip(*stepped, strict=True):
        if ours.metric != theirs.metric:
            seen = f": the schedulers were given {_both(ours.metric, theirs.metric)}"
            return ours.stack, seen, "all-reduce the metric before the scheduler sees it"
    setters: list[Event] = [*edits[0][-1:], *divergence.until(ScheduleBuilt)[0]]
    built = divergence.until(OptimizerBuilt)[0]
    first = setters + built if divergence.step > 1 else [*edits[0][-1:], *built]
    return first[0].stack, "", "compute the rate only from what is the same on every rank"


def _state_restored(divergence: Divergence) -> Cause | None:
    sides = divergence.until(Restore)
    restored = [[each for each in side if each.state is not StateKind.GENERATOR] for side in sides]
    return _on_one_rank(divergence, restored, "restored training state")


def _optimizer_differs(divergence: Divergence) -> Cause | None:
    built = divergence.until(OptimizerBuilt)
    ours, theirs = ([update.settings for update in step.updates] for step in divergence.steps)
    if ours != theirs and built[0]:
        return built[0][-1].stack, "the optimizers had different settings", ""
    return _state_restored(divergence) or _on_one_rank(divergence, built, "built an optimizer")


def _owner(history: History) -> Stack:
    """The line that built the outermost module around this parameter."""
    stack = history.built_at
    while len(stack) > 1 and stack[-1].function == "__init__":
        stack = stack[:-1]
    return stack


def _outside_wrapper(divergence: Divergence) -> Cause | None:
    run, history = divergence.pair.runs[1], divergence.parameters[0][1]
    if not (wrappers := run.of(Wrapped)):
        return None
    wrapper = wrappers[-1].stack
    if history.standing is Standing.FROZEN:
        return wrapper, "it was frozen when DDP was built", "wrap the model again after unfreezing"
    taken_on = (each for each in run.trace.histories if each.standing is not Standing.OUTSIDE)
    built = _owner(history)
    if not built or any(lines_in(_owner(each)) == lines_in(built) for each in taken_on):
        return wrapper, "no wrapper holds it", "wrap the whole model"
    fix = f"make it a part of the model before {line_of(wrapper, built)}, or wrap it too"
    return built, "no wrapper holds it", fix


def _why_ddp_did_not_average(run: Run, step: Step) -> Cause | None:
    wrappers = run.of(Wrapped)
    for conversion in run.after(wrappers[0], Conversion):
        if conversion.changed and conversion.step < step.number:
            seen = "the weights were converted after DDP had hooked them"
            return conversion.stack, seen, "convert the model before it is wrapped"
    passes: list[list[Event]] = [[]]
    for event in step.events:
        if isinstance(event, Backward):
            passes.append([])
        elif isinstance(event, WrapperCall) or id(event) in run.training_ids:
            passes[-1].append(event)
    last = next(filter(None, reversed(passes[:-1])), [])
    for call in last:
        if isinstance(call, WrapperCall) and not call.averages:
            seen = "averaging was off in the last forward pass before the update"
            fix = "leave it on for the last micro-batch of each update"
            return call.no_sync_at or call.stack, seen, fix
    methods = {name for wrapped in wrappers for name in wrapped.methods}
    for call, following in zip(last, [*last[1:], None], strict=False):
        if isinstance(call, Forward) and not isinstance(following, WrapperCall):
            stack = call.stack
            while len(stack) > 1 and stack[-1].function in methods:
                stack = stack[:-1]
            return stack, "the forward pass bypassed the DDP wrapper", "call the DDP wrapper itself"
    for backward in step.backwards:
        if not backward.accumulates:
            return backward.stack, "DDP does not see `autograd.grad`", "use backward()"
    return None


def _exchange_missed(run: Run, step: Step) -> Cause | None:
    exchanges = gradient_exchanges(run)
    if not exchanges or is_sharded(run) or not step.backwards:
        return None
    start = run.position(step.backwards[-1])
    in_time = [c for c in exchanges if start < run.position(c) < run.position(step.updates[-1])]
    if in_time:
        seen = f"this {in_time[0].kind} did not leave it the same on both"
        return in_time[0].stack, seen, "all-reduce every gradient, wait for it, and use the result"
    seen = f"this {exchanges[0].kind} did not run between that update and its backward pass"
    return exchanges[0].stack, seen, "all-reduce after the last backward() and before each step()"
