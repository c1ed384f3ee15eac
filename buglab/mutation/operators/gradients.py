"""Mistakes in clearing, clipping and accumulating gradients."""

from functools import partial

import libcst as cst
from libcst import matchers as m

from buglab.analysis.run import Run, by_call_site
from buglab.mutation.dormancy import no_clip_has_effect, rate_never_moves
from buglab.mutation.hand_written import hand_clips, with_its_norm
from buglab.mutation.mutant import STEP_EXAMPLE, Change, Entry, Group, delete, example_from
from buglab.mutation.operators.optimizer import schedule_steps
from buglab.source.dataflow import reached_by
from buglab.source.edits import (
    Insert,
    NotApplicable,
    Remove,
    drop_keyword,
    parse_line,
    reduce_to,
    replace,
    rewrite_as,
)
from buglab.source.file import earlier_statements
from buglab.source.moves import beside, between, move, near
from buglab.source.renaming import Carrier
from buglab.source.roles import (
    accumulating_pass,
    in_loop_with,
    last_backward,
    loss_of_backward,
    next_backward,
    next_update,
    roles_of,
    updates_of,
    wipes_gradient,
)
from buglab.source.script import CallPath, Script, Span, distinct, first_call, sites_of, span_at
from buglab.source.syntax import (
    argument,
    bound_in,
    called_name,
    dotted,
    is_division,
    receiver,
    text_of,
    unused_name,
)
from buglab.trace.events import (
    Clear,
    Clip,
    Event,
    Forward,
    Loss,
    ScheduleBuilt,
    ScheduleStep,
    Update,
)

_NO_ACCUMULATION = "the script does not accumulate gradients over several micro-batches"
_TIMES_A_SHARE = m.BinaryOperation(m.BinaryOperation(operator=m.Multiply()), m.Divide()) | (
    m.BinaryOperation(operator=m.Multiply(), right=m.BinaryOperation(operator=m.Divide()))
)


def clears(script: Script) -> list[Span]:
    events = [
        event
        for path, own in script.by_path(script.run.of(Clear)).items()
        for event in own
        # Code that assigns gradients of its own may happen to assign zeros.
        if not event.by_hand or wipes_gradient(path.statement)
    ]
    return roles_of(script, events, "no statement clears the gradients")


def _update_for(script: Script, clear: Clear) -> Update | None:
    earlier = (each for each in script.before(clear, Update) if each.params & clear.params)
    return next_update(script, clear, clear.params) or next(earlier, None)


def _update(script: Script, span: Span) -> CallPath:
    return in_loop_with(span, script.usual(span.of(Clear), partial(_update_for, script)), "update")


def _clear_after_backward(script: Script, span: Span) -> Change:
    def backward_of(clear: Clear) -> Event | None:
        served = _update_for(script, clear)
        return last_backward(script, served, served.params) if served else None

    update = _update(script, span)
    backward = in_loop_with(span, script.usual(span.of(Clear), backward_of), "backward pass")
    if backward.precedes(span.path) and span.path.precedes(update):
        raise NotApplicable("the script already clears between the backward pass and the update")
    return Change(move(script, span, between(backward, update, span.path)))


def _clear_after_step(script: Script, span: Span) -> Change:
    update = _update(script, span)
    if update.precedes(span.path):
        raise NotApplicable("the script already clears after the update")
    return Change(move(script, span, near(update, span.path, after=True)))


def _clear_after_forward(script: Script, span: Span) -> Change:
    def backward_of(clear: Clear) -> Event | None:
        return next_backward(script, clear, clear.params)

    def forward_of(clear: Clear) -> Event | None:
        if (backward := backward_of(clear)) is None:
            return None
        forwards = (each for each in script.before(backward, Forward) if each.consumed)
        losses = (each for each in script.before(backward, Loss) if each.consumed)
        latest = filter(None, (next(forwards, None), next(losses, None)))
        return max(latest, key=script.run.position, default=None)

    backward = in_loop_with(span, script.usual(span.of(Clear), backward_of), "backward pass")
    if backward.precedes(span.path) and _needs_gradient(span):
        raise NotApplicable(
            "it zeroes `.grad` in place, but that is None before the first backward"
        )
    served = updates_of(script, span.of(Clear)[0].params)
    if served and accumulating_pass(script, served[1]) == backward:
        raise NotApplicable(
            "the script accumulates several micro-batches, and clearing there would lose some"
        )
    forward = script.usual(span.of(Clear), forward_of)
    if forward is None:
        return Change(move(script, span, near(backward, span.path, after=False)))
    if forward.precedes(span.path) and span.path.precedes(backward):
        raise NotApplicable("the script already clears after the forward pass")
    if not forward.precedes(backward):
        raise NotApplicable("one statement does both the forward and the backward pass")
    return Change(move(script, span, between(forward, backward, span.path)))


def _needs_gradient(span: Span) -> bool:
    nodes = [node for statement in span.statements for node in span.file.walk(statement)]
    around = span.file.statements_around(span.statements[0])[1:2]
    is_checked = any(isinstance(node, cst.If) for node in (*nodes, *around))
    return not is_checked and any(isinstance(n, cst.Expr) and wipes_gradient(n) for n in nodes)


def _nothing_to_clear(run: Run) -> str | None:
    if run.trace.steps < 2:
        return "the run has one update, so no gradient is left over for another"
    if not any(clear.norm for clear in run.of(Clear)):
        return "there is never a gradient to clear"
    return None


ZERO_GRAD = (
    Entry(
        "zero-grad-missing",
        Group.CORE,
        what="`zero_grad`, or whatever else clears the gradients, is deleted.",
        why="`backward` adds to `.grad`, so each update also uses every earlier gradient.",
        fix="Call `optimizer.zero_grad()` once for each update, before `backward` or after `step`.",
        find=clears,
        edit=delete,
        dormant=_nothing_to_clear,
        example=example_from(STEP_EXAMPLE, {"zero_grad": ""}),
    ),
    Entry(
        "zero-grad-after-backward",
        Group.CORE,
        what="The gradients are cleared between the backward pass and the update.",
        why="The optimizer reads `.grad` after it has been wiped.",
        fix="Clear the gradients before `backward` or after `step`, never between the two.",
        find=clears,
        edit=_clear_after_backward,
        example=example_from(
            STEP_EXAMPLE, {"zero_grad": "", "backward": "{old}\noptimizer.zero_grad()"}
        ),
    ),
    Entry(
        "zero-grad-after-step",
        Group.CONTROL,
        what="The gradients are cleared directly after the update.",
        why="The next backward pass starts from zero, unless another one has run in between.",
        fix="None is needed, as long as no other backward pass reaches these parameters.",
        find=clears,
        edit=_clear_after_step,
        example=example_from(
            STEP_EXAMPLE, {"zero_grad": "", "optimizer.step": "{old}\noptimizer.zero_grad()"}
        ),
    ),
    Entry(
        "zero-grad-after-forward",
        Group.CONTROL,
        what="The gradients are cleared between the forward and the backward pass.",
        why="A forward pass neither reads nor writes `.grad`.",
        fix="None is needed, as long as each update has one backward pass.",
        find=clears,
        edit=_clear_after_forward,
        example=example_from(
            STEP_EXAMPLE, {"zero_grad": "", "criterion": "{old}\noptimizer.zero_grad()"}
        ),
    ),
)


def clips(script: Script) -> list[Span]:
    missing, calls = "no statement clips the gradients", script.run.of(Clip)
    by_torch = roles_of(script, calls, missing) if script.by_path(calls) else []
    return distinct([*by_torch, *hand_clips(script)], missing)


def _clip_before_backward(script: Script, span: Span) -> Change:
    def first_backward(clip: Clip | Update) -> Event | None:
        last = last_backward(script, clip, clip.params)
        if last is None:
            return next_backward(script, clip, clip.params)
        clears = (each for each in script.before(last, Clear) if each.params & clip.params)
        updates = (each for each in script.before(last, Update) if each.params & clip.params)
        starts = filter(None, (next(clears, None), next(updates, None)))
        start = max(starts, key=script.run.position, default=None)
        return next_backward(script, start, clip.params) if start else last

    span = span if span.of(Clip) else with_its_norm(span)
    events: list[Clip | Update] = [*span.of(Clip), *span.of(Update)]
    backward = in_loop_with(span, script.usual(events, first_backward), "backward pass")
    if span.path.precedes(backward):
        raise NotApplicable("the script already clips before the backward pass")
    return Change(move(script, span, near(backward, span.path, after=False)))


def _clip_after_step(script: Script, span: Span) -> Change:
    usual = script.usual(span.of(Clip), lambda clip: next_update(script, clip, clip.params))
    update = in_loop_with(span, usual if span.of(Clip) else script.locate(span.events[0]), "update")
    if update.precedes(span.path):
        raise NotApplicable("the script already clips after the update")
    return Change(move(script, span, near(update, span.path, after=True)))


def _clip_calls(script: Script) -> list[Span]:
    return sites_of(script, script.run.of(Clip), "no statement clips the gradients")


def _spend_generator(script: Script, span: Span) -> Change:
    file, path = span.file, span.path
    given = (argument(call, "parameters", 0) for call in path.frame.calls)
    listing = next((each for each in given if called_name(each) == "parameters"), None)
    if listing is None or not dotted(receiver(listing)):
        raise NotApplicable("the clip's first argument is not a call of `parameters()`")
    own_frame = len(path.frames) - 1
    loops = [depth for depth in path.loops if path.levels[depth].frame == own_frame]
    refusal = NotApplicable("the function that clips has no loop to move `parameters()` above")
    for slot in beside(path, loops, after=False):
        try:
            carried = Carrier(path, slot).carry(listing)
        except NotApplicable as error:
            refusal = error
            continue
        name = unused_name(file, "parameters")
        line = parse_line(file, f"{name} = {file.code(carried)}")
        made = Insert(file, slot.path.statement, [line], witnessed=False)
        return Change([made, replace(file, listing, cst.Name(name))])
    raise refusal


CLIPPING = (
    Entry(
        "clip-before-backward",
        Group.CORE,
        loops=("accumulation",),
        what="Gradient clipping is moved before the backward pass.",
        why="The clip acts on `.grad` as it is at that moment, before this step's gradient exists.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=_clip_before_backward,
        dormant=no_clip_has_effect,
        example=example_from(
            STEP_EXAMPLE,
            {"clip": "", "backward": "nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n{old}"},
        ),
    ),
    Entry(
        "clip-after-step",
        Group.CORE,
        what="Gradient clipping is moved after `optimizer.step()`.",
        why="The optimizer has already used the gradient when it is clipped.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=_clip_after_step,
        dormant=no_clip_has_effect,
        example=example_from(
            STEP_EXAMPLE,
            {
                "clip": "",
                "optimizer.step": "{old}\nnn.utils.clip_grad_norm_(model.parameters(), 1.0)",
            },
        ),
    ),
    Entry(
        "clip-missing",
        loops=("onecycle", "transformer", "recurrent"),
        what="Gradient clipping is deleted.",
        why="Nothing limits the gradient that the optimizer is given.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=delete,
        dormant=no_clip_has_effect,
        example=example_from(STEP_EXAMPLE, {"clip": ""}),
    ),
    Entry(
        "clip-spent-generator",
        loops=("onecycle",),
        what="The clip is given a `parameters()` generator that was made once, above the loop.",
        why="The first clip uses the generator up, and every later one finds no parameters.",
        fix="Call `model.parameters()` in the clip itself, or keep `list(model.parameters())`.",
        find=_clip_calls,
        edit=_spend_generator,
        dormant=no_clip_has_effect,
        example=example_from(
            STEP_EXAMPLE,
            {
                "clip": "nn.utils.clip_grad_norm_(parameters, 1.0)",
                "loader": "parameters = model.parameters()\n{old}",
            },
        ),
    ),
)


def _backward_and_update(script: Script, span: Span) -> tuple[CallPath, CallPath] | None:
    """The backward pass and the update, if the span runs once for each accumulated update."""
    event = span.events[0]
    if isinstance(event, ScheduleStep):
        driven = (each for each in script.run.of(Update) if each.optimizer == event.optimizer)
        params = next((each.params for each in driven), 0)
    else:
        params = event.params if isinstance(event, Clear) else 0
    if (found := updates_of(script, params)) is None:
        return None
    update, updates = found
    backward = accumulating_pass(script, updates)
    if backward is None or not (loops := update.shared_loops(backward)):
        return None
    is_as_often = loops[-1] in span.path.shared_loops(update)
    return (backward, update) if is_as_often and 2 * len(span.events) > len(updates) else None


def _accumulating_passes(script: Script) -> list[Span]:
    paths = (accumulating_pass(script, updates) for updates in by_call_site(script.run.of(Update)))
    spans = (span_at(p, script.all_paths[p]) for p in paths if p)
    return distinct(spans, _NO_ACCUMULATION)


def _clears_per_update(script: Script) -> list[Span]:
    _accumulating_passes(script)
    spans = (span for span in clears(script) if _backward_and_update(script, span))
    return distinct(spans, "no statement clears the gradients once for each update")


def _schedule_steps_per_update(script: Script) -> list[Span]:
    _accumulating_passes(script)
    spans = (span for span in schedule_steps(script) if _backward_and_update(script, span))
    return distinct(spans, "no scheduler is stepped once for each update")


def _into_micro_batch(script: Script, span: Span, after: bool) -> Change:
    window = _backward_and_update(script, span)
    assert window is not None
    backward, update = window
    loop = backward.loops[-1]
    # If the update is in the same loop, the scheduler must still step after it.
    anchor = update if after and loop in update.shared_loops(backward) else backward
    slots = beside(anchor, [loop + 1], after) if loop + 1 < len(anchor.levels) else []
    if not slots:
        raise NotApplicable("no statement can be inserted into the loop over micro-batches")
    return Change(move(script, span, slots, as_often=False))


def _drop_division(script: Script, span: Span) -> Change:
    file, loss = span.file, loss_of_backward(script, span.path)
    for statement in earlier_statements(file, span.path.statement):
        if not isinstance(loss, cst.Name):
            break
        if loss.value not in bound_in(file, statement):
            continue
        if isinstance(statement, cst.AugAssign):
            if isinstance(statement.operator, cst.DivideAssign):
                return Change([Remove(file, statement)], site=file.site_of(statement))
            break
        loss = statement.value if isinstance(statement, cst.Assign | cst.AnnAssign) else None
    if not is_division(loss):
        raise NotApplicable("the loss is not divided before the backward pass")
    statement = file.statement_of(loss)
    site = file.site_of(statement)
    if isinstance(statement, cst.Assign) and statement.targets[0].target.deep_equals(loss.left):
        return Change([Remove(file, statement)], site=site)
    return Change([reduce_to(file, loss, loss.left)], site=site)


def _passes_per_update(script: Script) -> int:
    return max((len(use.sources) for use in script.run.ledger.uses), default=0)


def _accumulated_losses(script: Script) -> list[Span]:
    _accumulating_passes(script)
    losses = (each for each in script.run.of(Loss) if each.consumed)
    return sites_of(script, losses, "training calls none of torch's loss functions")


def _weigh_equally(script: Script, span: Span) -> Change:
    """Turn `mean * count / total`, or `summed / total`, into `mean / micro_batches`."""
    call, passes = first_call(span.path), cst.Integer(str(_passes_per_update(script)))
    for path in reached_by(span.path, call) if call else ():
        file, loss = path.file, path.frame.node
        inner = file.parent(loss)
        if call and is_division(inner) and text_of(argument(call, "reduction")) == "sum":
            mean = drop_keyword(span.file, call, "reduction")
            return Change([mean, replace(file, inner.right, passes)])
        for whole in (inner, file.parent(inner)):
            if isinstance(whole, cst.BinaryOperation) and m.matches(whole, _TIMES_A_SHARE):
                equal = whole.with_changes(left=loss, operator=cst.Divide(), right=passes)
                return Change([replace(file, whole, equal)])
    raise NotApplicable("the loss is not weighted by its micro-batch's share of the targets")


def _lambda_schedulers(script: Script) -> list[Span]:
    if _passes_per_update(script) < 2:
        raise NotApplicable(_NO_ACCUMULATION)
    built = (each for each in script.run.of(ScheduleBuilt) if each.name == "LambdaLR")
    return sites_of(script, built, "no LambdaLR is built")


def _stretch_schedule(script: Script, span: Span) -> Change:
    function = argument(span.path.frame.call("LambdaLR"), "lr_lambda", 1)
    if not isinstance(function, cst.Name | cst.Attribute | cst.Lambda):
        raise NotApplicable("`lr_lambda` is not a single function name or lambda")
    step, passes = unused_name(span.file, "done"), _passes_per_update(script)
    return Change([rewrite_as(span.file, function, f"lambda {step}: {{old}}({step} / {passes})")])


_ACCUMULATION_EXAMPLE = """
    from torch.optim.lr_scheduler import LambdaLR
    decay = lambda update: 1 - update / 3
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = LambdaLR(optimizer, decay)
    for i, (x, y) in enumerate(loader * 2, start=1):
        loss = criterion(model(x), y)
        (loss / 2).backward()
        if i % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
"""
ACCUMULATION = (
    Entry(
        "accumulation-zero-grad-each",
        loops=("accumulation",),
        what="The gradients are cleared on every micro-batch, not once for each update.",
        why="Each `zero_grad` wipes the accumulated gradient, so an update sees one micro-batch.",
        fix="Call `optimizer.zero_grad()` only where `optimizer.step()` is called.",
        find=_clears_per_update,
        edit=lambda script, span: _into_micro_batch(script, span, after=False),
        example=example_from(
            _ACCUMULATION_EXAMPLE, {"zero_grad": "", "backward": "optimizer.zero_grad()\n{old}"}
        ),
    ),
    Entry(
        "accumulation-loss-undivided",
        loops=("accumulation",),
        what="The loss of a micro-batch is not divided before its backward pass.",
        why=(
            "Gradients add up, so the update gets their sum and not their mean. That multiplies "
            "SGD's step and makes clipping start sooner; Adam divides most of it out again."
        ),
        fix="Divide each loss by the number of micro-batches in an update.",
        find=_accumulating_passes,
        edit=_drop_division,
        example=example_from(_ACCUMULATION_EXAMPLE, {"backward": "loss.backward()"}),
    ),
    Entry(
        "micro-batches-weigh-equally",
        loops=("transformer",),
        what="Each micro-batch's mean loss counts equally, however many targets it has.",
        why="A target in a micro-batch that has few weighs more than it would in one whole batch.",
        fix="Divide each micro-batch's summed loss by the number of targets in the whole update.",
        find=_accumulated_losses,
        edit=_weigh_equally,
        dormant=lambda run: "every micro-batch has the same number of targets",
        rule="accumulation-mean-of-means",
        example="""
             for x, y in loader:
                 for rows in (slice(3), slice(3, 8)):
            -        (criterion(model(x[rows]), y[rows]) * len(y[rows]) / len(y)).backward()
            +        (criterion(model(x[rows]), y[rows]) / 2).backward()
                 optimizer.step()
        """,
    ),
    Entry(
        "accumulation-scheduler-each",
        loops=("accumulation",),
        what="The scheduler is stepped on every micro-batch, not once for each update.",
        why="A schedule that was sized in updates moves on by one step for each micro-batch.",
        fix="Call `scheduler.step()` only where `optimizer.step()` is called.",
        find=_schedule_steps_per_update,
        edit=lambda script, span: _into_micro_batch(script, span, after=True),
        dormant=rate_never_moves,
        example="""
             for i, (x, y) in enumerate(loader * 2, start=1):
                 (criterion(model(x), y) / 2).backward()
                 if i % 2 == 0:
                     optimizer.step()
                     optimizer.zero_grad()
            -        scheduler.step()
            +    scheduler.step()
        """,
    ),
    Entry(
        "schedule-sized-in-micro-batches",
        loops=("transformer",),
        what="A `LambdaLR` that is stepped on each update is sized in micro-batches.",
        why="The warm-up lasts several times as long, and the run ends early in the decay.",
        fix="Size the schedule in updates: the number of batches divided by those in one update.",
        find=_lambda_schedulers,
        edit=_stretch_schedule,
        dormant=rate_never_moves,
        example=example_from(
            _ACCUMULATION_EXAMPLE,
            {"scheduler =": "scheduler = LambdaLR(optimizer, lambda done: decay(done / 2))"},
        ),
    ),
)
