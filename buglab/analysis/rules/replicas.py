"""Rules for replicas: they start equal and stay equal. Where they part, the cause is named."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import TypeVar

from buglab.analysis.findings import Severity
from buglab.analysis.ranks import (
    Parting,
    gradient_exchanges,
    is_same_norm,
    is_sharded,
    lines_in,
    partings,
    replica_distance,
    side_by_side,
    unmatched,
)
from buglab.analysis.rules.rule import Remark, Sighting, rule
from buglab.analysis.run import Run, Step
from buglab.analysis.wording import count, figure, line_of, ranks_named, told_apart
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

AnEvent = TypeVar("AnEvent", bound=Event)
Cause = tuple[Stack, str, str]  # the line to fix, what was seen there, and the fix
_ON_ALL = "run this line on every rank"
_ROUNDING = 1e-5  # of the weights: ranks that each add the gradients in their own order get so far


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
    fix="broadcast rank 0's weights before training, or build the model under one seed",
    explains=("checkpoint-not-loaded", "optimizer-not-restored", "schedule-not-restored"),
)
def replicas_start_apart(run: Run) -> Iterator[Sighting]:
    for parting in _of_kind(run, _Kind.START):
        history = parting.twins[0][0]
        elsewhere = _outside_wrapper(parting) if history.standing is Standing.OUTSIDE else None
        built = _owner(history) or parting.pair.steps[0][0].updates[0].stack
        cause = _weights_changed(parting) or elsewhere or (built, "", "")
        yield _sighting(run, parting, cause)


@rule(
    "gradients-not-averaged",
    severity=Severity.ERROR,
    what="gradients are not averaged, so each rank trains a model of its own",
    why="DDP averages only after its own forward pass, outside `no_sync`, and only the parameters "
    "that it was built with. The loss still falls, on a model that sees a part of the data.",
    fix="wrap the model in DistributedDataParallel, or all-reduce the gradients before step()",
)
def gradients_not_averaged(run: Run) -> Iterator[Sighting | Remark]:
    for parting in filter(_is_kept_by_each_rank, partings(run)):
        history = parting.twins[0][0]
        seen = f"no wrapper holds {unwrapped(history.name)}, so each rank trains and saves its own"
        yield Remark(_owner(history), seen)
    for parting in _of_kind(run, _Kind.NOT_AVERAGED):
        rank, step = parting.pair.runs[1], parting.pair.steps[parting.step - 1][1]
        last = (step.backwards or step.updates)[-1].stack
        if parting.twins[0][0].standing is Standing.AVERAGED:
            cause = _wrapper_idle(rank, step)
        else:
            cause = _outside_wrapper(parting) or _exchange_missed(rank, step)
        ours, theirs = told_apart(*(mark.computed for mark in parting.marks))
        stack, seen, fix = cause or (last, "", "")
        if _is_unused_on_one(parting) and gradient_exchanges(rank):
            fix = "all-reduce every parameter on every rank, with zeros where it has no gradient"
        norms = f"its gradient had the norm {ours} on one and {theirs} on the other"
        yield _sighting(run, parting, (stack, "; ".join(filter(None, (norms, seen))), fix), last)


@rule(
    "replicas-drift",
    severity=Severity.ERROR,
    what="the ranks update their replicas differently",
    why="Only gradients are averaged. A clip, a learning rate, a skipped step or a load that "
    "differs between ranks parts the weights, and nothing brings them together again.",
    fix="let every rank make the same update",
    explains=(
        *("schedule-never-stepped", "schedule-stalled", "schedule-underrun", "gradient-wiped"),
        *("optimizer-not-restored", "schedule-not-restored", "metric-from-one-rank"),
    ),
)
def replicas_drift(run: Run) -> Iterator[Sighting]:
    for parting in _of_kind(run, _Kind.DRIFT):
        finders = _step_skipped, _gradient_changed, _rate_differs, _optimizer_differs
        is_earlier = parting.marks[0].before != parting.marks[1].before
        update = parting.pair.steps[parting.step - 1][0].updates[0].stack
        found = (find(parting) for find in ((_weights_changed,) if is_earlier else finders))
        if cause := next(filter(None, found), None):
            yield _sighting(run, parting, cause, update)
        elif all(distance > _ROUNDING for _, distance in replica_distance(run)[-1:]):
            seen = "they differed before it" if is_earlier else "no cause was seen"
            yield _sighting(run, parting, (update, seen, ""))


def _of_kind(run: Run, kind: _Kind) -> Iterator[Parting]:
    lasting = (
        each for each in partings(run) if not (each.is_mended or _is_kept_by_each_rank(each))
    )
    return (each for each in lasting if _kind_of(each) is kind)


def _is_kept_by_each_rank(parting: Parting) -> bool:
    """Whether these parameters lie outside DDP, and each rank saves to a file of its own."""
    runs = parting.pair.runs
    ours, theirs = ({c.name for c in run.of(Checkpoint) if _may_hold(c, parting)} for run in runs)
    is_outside = all(twins[0].standing is Standing.OUTSIDE for twins in parting.twins)
    return bool(is_outside and runs[0].of(Wrapped) and ours - theirs and theirs - ours)


def _may_hold(save: Checkpoint, parting: Parting) -> bool:
    """Whether it has the size of these parameters, or of all: ranks also save their own seeds."""
    values = sum(twins[0].values for twins in parting.twins)
    whole = sum(history.values for history in parting.pair.runs[0].trace.histories)
    return save.action == "save" and bool(save.contents and save.contents[1] in (values, whole))


def _kind_of(parting: Parting) -> _Kind:
    ours, theirs = parting.marks
    if parting.from_the_start:
        return _Kind.START
    if ours.before != theirs.before or _step_skipped(parting):
        return _Kind.DRIFT
    if is_same_norm(ours.computed, theirs.computed) or is_same_norm(ours.applied, theirs.applied):
        return _Kind.DRIFT
    if _is_unused_on_one(parting):
        return _Kind.NOT_AVERAGED
    is_exchanged = any(c.step == parting.step - 1 for c in gradient_exchanges(parting.pair.runs[1]))
    was_equal = is_exchanged and (_treated_apart(parting) or _differ_by_one_factor(parting))
    return _Kind.DRIFT if was_equal else _Kind.NOT_AVERAGED


def _is_unused_on_one(parting: Parting) -> bool:
    return sum(mark.computed == mark.applied == 0 for mark in parting.marks) == 1


def _differ_by_one_factor(parting: Parting) -> bool:
    """Whether one rank's gradients are a multiple of the other's, as different data never gives."""
    marks = (m for twins in parting.twins for m in side_by_side(twins) if m[0].step == parting.step)
    ratios = [ours.applied / theirs.applied for ours, theirs in marks if theirs.applied]
    return len(ratios) > 1 and is_same_norm(min(ratios), max(ratios))


def _sighting(run: Run, parting: Parting, cause: Cause, *related: Stack) -> Sighting:
    (stack, evidence, fix), (first, *more) = cause, parting.twins
    when = "before" if parting.from_the_start else "from"
    seen = f"{when} update {parting.step:,}, {ranks_named(parting.pair.ranks)} differed in "
    seen += unwrapped(first[0].name) or f"a parameter of {count(first[0].values, 'value')}"
    seen += f" and {count(len(more), 'more parameter')}" if more else ""
    seen += f"; {evidence}" if evidence else ""
    for step, distance in replica_distance(run)[-1:]:
        if distance > _ROUNDING:  # differences in layers of one shape can cancel in the estimate
            seen += f"; after update {step:,} the weights were about "
            seen += f"{figure(100 * distance, 2)}% apart"
    return Sighting(stack, seen, fix, related, ranks=parting.pair.ranks)


def _until(parting: Parting, kind: type[AnEvent], *, since: int = 0) -> list[list[AnEvent]]:
    """Each rank's events of one kind, up to the update at which they part."""
    return [
        [e for e in run.of(kind) if since <= e.step < parting.step] for run in parting.pair.runs
    ]


def _on_one_rank(parting: Parting, events: Sequence[Sequence[Event]], did: str) -> Cause | None:
    for side, event in unmatched(*events):
        one, other = parting.pair.ranks[side], parting.pair.ranks[1 - side]
        return event.stack, f"rank {one} {did} here, and rank {other} did not", _ON_ALL
    return None


def _edits(parting: Parting, subject: Subject, since: int = 0) -> list[list[HandEdit]]:
    sides = _until(parting, HandEdit, since=since)
    return [[edit for edit in side if edit.subject is subject] for side in sides]


def _weights_changed(parting: Parting) -> Cause | None:
    saves_too = _until(parting, Checkpoint, since=parting.step - 1)
    loads = [[each for each in side if each.action == "load"] for side in saves_too]
    if parting.twins[0][0].standing is not Standing.OUTSIDE:  # DDP copies what came before it
        loads = [
            [each for each in side if run.position(each) > run.position(run.of(Wrapped)[0])]
            for run, side in zip(parting.pair.runs, loads, strict=True)
        ]
    if cause := _on_one_rank(parting, loads, "loaded weights"):
        return cause
    for ours, theirs in zip(*loads, strict=True):
        if ours.contents != theirs.contents:
            return ours.stack, "they loaded different weights here", "load one checkpoint on all"
    edits = _edits(parting, Subject.WEIGHTS, since=parting.step - 1)
    fix = "change the weights alike on every rank, or before DDP is built"
    for edit in edits[0][:1]:
        both = edit.stack, "each rank changed its weights here", fix
        return _on_one_rank(parting, edits, "changed its weights") or both
    return _on_one_rank(parting, edits, "changed its weights")


def _step_skipped(parting: Parting) -> Cause | None:
    steps = parting.pair.steps[parting.step - 1]
    effort = [(not step.skipped, -len(step.backwards)) for step in steps]
    if effort[0] == effort[1]:
        return None
    skipping = effort.index(min(effort))
    one, other = parting.pair.ranks[skipping], parting.pair.ranks[1 - skipping]
    seen = f"rank {one} left out a step that rank {other} made"
    return steps[1 - skipping].updates[0].stack, seen, "all-reduce the decision to skip a step"


def _treated_apart(parting: Parting) -> Cause | None:
    """A call that changes gradients, and that the ranks did not make alike."""
    since = parting.step - 1
    clips = _until(parting, Clip, since=since)
    if cause := _on_one_rank(parting, clips, "clipped its gradients"):
        return cause
    for ours, theirs in zip(*clips, strict=True):
        if ours.limit != theirs.limit:
            seen = "they clipped at {} and at {}".format(*told_apart(ours.limit, theirs.limit))
            return ours.stack, seen, "clip at one limit on every rank"
    wipes = [[each for each in side if each.norm] for side in _until(parting, Clear, since=since)]
    edits = _edits(parting, Subject.GRADIENTS, since)
    exchanges = {each.stack for run in parting.pair.runs for each in gradient_exchanges(run)}
    edits = [[each for each in side if each.stack not in exchanges] for side in edits]
    return _on_one_rank(parting, wipes, "zeroed its gradients") or _on_one_rank(
        parting, edits, "changed its gradients"
    )


def _gradient_changed(parting: Parting) -> Cause | None:
    ours, theirs = parting.marks
    if is_same_norm(ours.applied, theirs.applied):
        return None
    norms = "the optimizers got gradient norms of {} and {}".format(
        *told_apart(ours.applied, theirs.applied)
    )
    updates = parting.pair.steps[parting.step - 1][0].updates
    line = (updates[0], *_edits(parting, Subject.GRADIENTS)[0])[-1]
    fix = "change averaged gradients only by what is the same on every rank"
    stack, seen, fix = _treated_apart(parting) or (line.stack, "each changed them by hand", fix)
    return stack, f"{norms}: {seen}", fix


def _rate_differs(parting: Parting) -> Cause | None:
    steps = parting.pair.steps[parting.step - 1]
    rates = ((rate for update in step.updates for rate in update.lrs) for step in steps)
    differing = next((each for each in zip(*rates, strict=False) if each[0] != each[1]), None)
    if differing is None:
        return None
    stack, seen, fix = _rate_source(parting)
    return stack, "the learning rates were {} and {}".format(*told_apart(*differing)) + seen, fix


def _rate_source(parting: Parting) -> Cause:
    stepped, edits = _until(parting, ScheduleStep), _edits(parting, Subject.RATES)
    alone = (
        _state_restored(parting)
        or _on_one_rank(parting, stepped, "stepped a scheduler")
        or _on_one_rank(parting, _until(parting, ScheduleBuilt), "built a scheduler")
        or _on_one_rank(parting, edits, "set the rate")
    )
    if alone:
        return alone[0], f": {alone[1]}", alone[2]
    for ours, theirs in zip(*stepped, strict=True):
        if ours.metric != theirs.metric:
            seen = ": the schedulers were given {} and {}".format(
                *told_apart(ours.metric, theirs.metric)
            )
            return ours.stack, seen, "all-reduce the metric before the scheduler sees it"
    setters: list[Event] = [*edits[0][-1:], *_until(parting, ScheduleBuilt)[0]]
    built = _until(parting, OptimizerBuilt)[0]
    first = setters + built if parting.step > 1 else [*edits[0][-1:], *built]
    return first[0].stack, "", "compute the rate only from what is the same on every rank"


def _state_restored(parting: Parting) -> Cause | None:
    sides = _until(parting, Restore)
    restored = [[each for each in side if each.state is not StateKind.GENERATOR] for side in sides]
    return _on_one_rank(parting, restored, "restored training state")


def _optimizer_differs(parting: Parting) -> Cause | None:
    built = _until(parting, OptimizerBuilt)
    steps = parting.pair.steps[parting.step - 1]
    ours, theirs = ([update.settings for update in step.updates] for step in steps)
    if ours != theirs and built[0]:
        return built[0][-1].stack, "the optimizers had different settings", ""
    return _state_restored(parting) or _on_one_rank(parting, built, "built an optimizer")


def _owner(history: History) -> Stack:
    """The line that built the whole of which the parameter's layer is a part."""
    stack = history.built_at
    while len(stack) > 1 and stack[-1].function == "__init__":
        stack = stack[:-1]
    return stack


def _outside_wrapper(parting: Parting) -> Cause | None:
    run, history = parting.pair.runs[1], parting.twins[0][1]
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


def _wrapper_idle(run: Run, step: Step) -> Cause | None:
    """Why DDP did not average a parameter that it holds."""
    wrappers = run.of(Wrapped)
    for conversion in run.of(Conversion):
        is_between = (
            run.position(wrappers[0]) < run.position(conversion) and conversion.step < step.number
        )
        if is_between and conversion.changed:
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
            return (
                call.no_sync_at or call.stack,
                seen,
                "turn it on for a step's last micro-batch",
            )
    methods = {name for wrapped in wrappers for name in wrapped.methods}
    for call, following in zip(last, [*last[1:], None], strict=False):
        if isinstance(call, Forward) and not isinstance(following, WrapperCall):
            stack = call.stack
            while len(stack) > 1 and stack[-1].function in methods:
                stack = stack[:-1]
            return stack, "the forward pass went round the wrapper", "call the DDP wrapper itself"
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
