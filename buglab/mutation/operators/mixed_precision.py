"""Mistakes with a GradScaler's calls, and with the extent of an autocast block."""

from functools import partial

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.dormancy import scaler_disabled
from buglab.mutation.mutant import Change, Entry, Group, delete, example_from
from buglab.source.edits import Alter, NotApplicable, Unwrap, as_operand, from_template, replace
from buglab.source.file import SourceFile, Statement
from buglab.source.moves import move, near
from buglab.source.roles import in_loop_with, next_update, roles_of
from buglab.source.script import Script, Span, distinct, sites_of, span_at
from buglab.source.syntax import bound_in, imported_name
from buglab.trace.events import Clip, Event, Forward, ScalerCall, Update


def _scaler_calls(script: Script, method: str) -> list[Span]:
    name = "unscale_" if method == "unscale" else method
    events = [e for e in script.run.of(ScalerCall) if e.method == method and not e.implicit]
    find = roles_of if method in ("unscale", "update") else sites_of
    return find(script, events, f"no statement calls a GradScaler's `{name}`")


def _own_call(span: Span, method: str) -> cst.Call:
    call = span.path.frame.call(method)
    if call is None or not call.args or call.args[0].star:
        raise NotApplicable(f"a library calls the scaler's `{method}`, not the script")
    return call


def _unscale_after_clip(script: Script, span: Span) -> Change:
    def clip_of(unscale: ScalerCall) -> Event | None:
        update = next_update(script, unscale, unscale.params)
        clips = script.before(update, Clip) if update else ()
        return next((clip for clip in clips if clip.params & unscale.params), None)

    clip = in_loop_with(span, script.usual(span.of(ScalerCall), clip_of), "clip")
    if clip.precedes(span.path):
        raise NotApplicable("the script already unscales after the clip")
    return Change(move(script, span, near(clip, span.path, after=True)))


def _bypass(script: Script, span: Span) -> Change:
    call = _own_call(span, "step")
    optimizer, *rest = call.args
    step = from_template("{optimizer}.step()", optimizer=optimizer.value).with_changes(args=rest)
    return Change([replace(span.file, call, step)])


def _unscaled(script: Script, span: Span) -> Change:
    call = _own_call(span, "scale")
    return Change([replace(span.file, call, as_operand(call.args[0].value))])


def _disabled(run: Run) -> str | None:
    return scaler_disabled(run.of(ScalerCall))


def _no_step_to_skip(run: Run) -> str | None:
    unscales = [call for call in run.of(ScalerCall) if call.method == "unscale"]
    if any(call.implicit for call in unscales) or any(u.skipped for u in run.of(Update)):
        return _disabled(run)
    return _disabled(run) or "the gradients are unscaled already, and no step overflows"


_STEP = """
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
"""


def _is_autocast(file: SourceFile, statement: Statement) -> bool:
    if not isinstance(statement, cst.With) or len(statement.items) != 1:
        return False
    name = imported_name(file, statement.items[0].item)
    return name.startswith("torch.") and name.endswith(".autocast")


def _autocast_blocks(script: Script) -> list[Span]:
    paths = script.by_path(each for each in script.run.of(Forward) if each.consumed)
    spans = (
        span_at(path.at(statement), events)
        for path, events in paths.items()
        for statement in path.file.statements_around(path.statement)
        if _is_autocast(path.file, statement)
    )
    return distinct(spans, "no training forward pass is inside an autocast block")


def _around_loop(script: Script, span: Span) -> Change:
    file, block = span.file, cst.ensure_type(span.statements[0], cst.With)
    updates = [
        frame.node
        for path in script.by_path(script.run.of(Update))
        for frame in path.frames
        if frame.file is file
    ]
    loops = (
        each for each in file.statements_around(block) if isinstance(each, cst.For | cst.While)
    )
    loop = next((each for each in loops if any(file.holds(each, at) for at in updates)), None)
    if loop is None:
        raise NotApplicable("the autocast block is not inside the training loop's own code")
    read = {node.value for node in file.walk(block.items[0]) if isinstance(node, cst.Name)}
    if read & set(bound_in(file, loop)):
        raise NotApplicable("autocast's arguments are set inside the loop")

    def wrapped(old: cst.For | cst.While) -> cst.With:
        body = cst.IndentedBlock([old.with_changes(leading_lines=())])
        return cst.With(block.items, body, leading_lines=old.leading_lines)

    return Change([Unwrap(file, block), Alter(file, loop, wrapped)])


def _never_casts(run: Run) -> str | None:
    return None if any(each.autocast for each in run.of(Forward)) else "autocast is disabled"


ENTRIES = (
    Entry(
        "unscale-missing",
        Group.CORE,
        what="The call of `unscale_` is deleted.",
        why="The clip measures gradients that are still multiplied by the loss scale.",
        fix="Call `scaler.unscale_(optimizer)` before anything reads or clips the gradients.",
        find=partial(_scaler_calls, method="unscale"),
        edit=delete,
        dormant=_disabled,
        example=example_from(_STEP, {"unscale_": ""}),
    ),
    Entry(
        "unscale-after-clip",
        Group.CORE,
        what="The call of `unscale_` is moved after the clip.",
        why="The scaled gradient is clipped to the limit, and then divided by the loss scale.",
        fix="Call `scaler.unscale_(optimizer)` before the clip.",
        find=partial(_scaler_calls, method="unscale"),
        edit=_unscale_after_clip,
        dormant=_disabled,
        example=example_from(
            _STEP,
            {"unscale_": "", "scaler.step": "scaler.unscale_(optimizer)\nscaler.step(optimizer)"},
        ),
    ),
    Entry(
        "step-bypasses-scaler",
        Group.CORE,
        what="`optimizer.step()` replaces `scaler.step(optimizer)`.",
        why="Only the scaler's `step` skips an update whose gradients have overflowed.",
        fix="Step through the scaler: `scaler.step(optimizer)`.",
        find=partial(_scaler_calls, method="step"),
        edit=_bypass,
        dormant=_no_step_to_skip,
        example=example_from(_STEP, {"scaler.step": "optimizer.step()"}),
    ),
    Entry(
        "scaler-update-missing",
        Group.CORE,
        what="The call of `scaler.update()` is deleted.",
        why="`update` adjusts the scale, and resets the scaler for the next iteration.",
        fix="Call `scaler.update()` once, after the last `scaler.step` of each iteration.",
        find=partial(_scaler_calls, method="update"),
        edit=delete,
        dormant=_disabled,
        example=example_from(_STEP, {"scaler.update": ""}),
    ),
    Entry(
        "loss-not-scaled",
        Group.CORE,
        what="The backward pass starts from the plain loss, not from the scaled one.",
        why="The scaler's other calls assume that `scale` has multiplied the loss.",
        fix="Call `scaler.scale(loss).backward()`.",
        find=partial(_scaler_calls, method="scale"),
        edit=_unscaled,
        dormant=_disabled,
        example=example_from(_STEP, {"backward": "loss.backward()"}),
    ),
    Entry(
        "autocast-around-loop",
        loops=("amp",),
        what="The autocast block moves from around the forward pass to around the loop.",
        why="Autocast keeps its low-precision copies of the weights until the block ends, so no "
        "forward pass inside it sees an update.",
        fix="Enter autocast in each step, around the forward pass and the loss.",
        find=_autocast_blocks,
        edit=_around_loop,
        dormant=_never_casts,
        rule="stale-weights",
        example="""
             model = nn.Linear(4, 3)
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            -for x, y in loader:
            -    with torch.autocast("cpu"):
            +with torch.autocast("cpu"):
            +    for x, y in loader:
                     loss = criterion(model(x), y)
            -    loss.backward()
            -    optimizer.step()
            +        loss.backward()
            +        optimizer.step()
        """,
    ),
)
