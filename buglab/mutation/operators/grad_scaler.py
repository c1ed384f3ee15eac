"""Deleting, moving or bypassing the calls of a GradScaler."""

from functools import partial

import libcst as cst

from buglab.analysis.run import Run
from buglab.mutation.change import Change, NotApplicable, delete
from buglab.mutation.dormancy import scaler_disabled
from buglab.mutation.entry import Entry, Group
from buglab.source.edits import replace
from buglab.source.expressions import as_operand, method_call
from buglab.source.moving.moves import move
from buglab.source.moving.slots import near
from buglab.source.names import called_name
from buglab.source.place import Span
from buglab.source.roles import roles_of, sites_of
from buglab.source.script import Script
from buglab.source.training_loop import in_loop_with, next_update
from buglab.trace.events import Clip, Event, ScalerCall, Update


def _scaler_calls(script: Script, method: str) -> list[Span]:
    name = "unscale_" if method == "unscale" else method
    events = [e for e in script.run.of(ScalerCall) if e.method == method and not e.implicit]
    find = roles_of if method in ("unscale", "update") else sites_of
    return find(script, events, f"no statement calls a GradScaler's `{name}`")


def _own_call(span: Span, method: str) -> cst.Call:
    call = next((c for c in span.place.frame.calls if called_name(c) == method and c.args), None)
    if call is None or call.args[0].star:
        raise NotApplicable(f"a library calls the scaler's `{method}`, not the script")
    return call


def _unscale_after_clip(script: Script, span: Span) -> Change:
    def clip_of(unscale: ScalerCall) -> Event | None:
        update = next_update(script, unscale, unscale.params)
        clips = script.before(update, Clip) if update else ()
        return next((clip for clip in clips if clip.params & unscale.params), None)

    clip = in_loop_with(span, script.usual(span.of(ScalerCall), clip_of), "clip")
    if clip.precedes(span.place):
        raise NotApplicable("the script already unscales after the clip")
    return Change(move(script, span, near(clip, span.place, after=True)))


def _bypass(script: Script, span: Span) -> Change:
    call = _own_call(span, "step")
    optimizer, *rest = call.args
    step = method_call(optimizer.value, "step()").with_changes(args=rest)
    return Change([replace(span.file, call, step)])


def _unscaled(script: Script, span: Span) -> Change:
    call = _own_call(span, "scale")
    return Change([replace(span.file, call, as_operand(call.args[0].value))])


def _nothing_to_skip(run: Run) -> str | None:
    unscales = [call for call in run.of(ScalerCall) if call.method == "unscale"]
    if any(call.implicit for call in unscales) or any(u.skipped for u in run.of(Update)):
        return scaler_disabled(run.of(ScalerCall))
    return (
        scaler_disabled(run.of(ScalerCall))
        or "the gradients are unscaled already, and no step overflows"
    )


def _example(old: str, new: str = "", after: str = "") -> str:
    """A step under a GradScaler, with the line `old` deleted, replaced or moved below `after`."""
    step = (
        "optimizer.zero_grad()",
        "loss = criterion(model(x), y)",
        "scaler.scale(loss).backward()",
        "scaler.unscale_(optimizer)",
        "nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
        "scaler.step(optimizer)",
        "scaler.update()",
    )
    lines = [" for x, y in loader:"]
    for line in step:
        lines.append(f"{'-' if line == old else ' '}    {line}")
        if new and line.startswith(after or old):
            lines.append(f"+    {new}")
    return "\n".join(lines)


ENTRIES = (
    Entry(
        "unscale-missing",
        Group.CORE,
        what="The call of `unscale_` is deleted.",
        why="The clip measures gradients that are still multiplied by the loss scale.",
        fix="Call `scaler.unscale_(optimizer)` before anything reads or clips the gradients.",
        find=partial(_scaler_calls, method="unscale"),
        edit=delete,
        dormant=lambda run: scaler_disabled(run.of(ScalerCall)),
        example=_example("scaler.unscale_(optimizer)"),
    ),
    Entry(
        "unscale-after-clip",
        Group.CORE,
        what="The call of `unscale_` is moved after the clip.",
        why="The scaled gradient is clipped to the limit, and then divided by the loss scale.",
        fix="Call `scaler.unscale_(optimizer)` before the clip.",
        find=partial(_scaler_calls, method="unscale"),
        edit=_unscale_after_clip,
        dormant=lambda run: scaler_disabled(run.of(ScalerCall)),
        example=_example("scaler.unscale_(optimizer)", "scaler.unscale_(optimizer)", "nn.utils"),
    ),
    Entry(
        "step-bypasses-scaler",
        Group.CORE,
        what="`optimizer.step()` takes the place of `scaler.step(optimizer)`.",
        why="Only the scaler's `step` skips an update whose gradients have overflowed.",
        fix="Step through the scaler: `scaler.step(optimizer)`.",
        find=partial(_scaler_calls, method="step"),
        edit=_bypass,
        dormant=_nothing_to_skip,
        example=_example("scaler.step(optimizer)", "optimizer.step()"),
    ),
    Entry(
        "scaler-update-missing",
        Group.CORE,
        what="The call of `scaler.update()` is deleted.",
        why="`update` adjusts the scale, and resets the scaler's record of the step just made.",
        fix="Call `scaler.update()` once, after the last `scaler.step` of each iteration.",
        find=partial(_scaler_calls, method="update"),
        edit=delete,
        dormant=lambda run: scaler_disabled(run.of(ScalerCall)),
        example=_example("scaler.update()"),
    ),
    Entry(
        "loss-not-scaled",
        Group.CORE,
        what="The backward pass starts from the plain loss, not from the scaled one.",
        why="The scaler's other calls assume that `scale` has multiplied the loss.",
        fix="Call `scaler.scale(loss).backward()`.",
        find=partial(_scaler_calls, method="scale"),
        edit=_unscaled,
        dormant=lambda run: scaler_disabled(run.of(ScalerCall)),
        example=_example("scaler.scale(loss).backward()", "loss.backward()"),
    ),
)
