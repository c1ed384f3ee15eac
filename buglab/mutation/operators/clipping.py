"""Where the gradients are clipped."""

import math

from buglab.analysis.run import Run
from buglab.mutation.change import Change, NotApplicable
from buglab.mutation.entry import Entry
from buglab.mutation.moving.moves import move
from buglab.mutation.moving.slots import near
from buglab.source.place import Span
from buglab.source.roles import in_loop_with, last_backward, next_backward, next_update, roles_of
from buglab.source.script import Script
from buglab.trace.events import Clear, Clip, Event, Update


def clips(script: Script) -> list[Span]:
    return roles_of(script, script.run.of(Clip), "no statement clips the gradients")


def _before_backward(script: Script, span: Span) -> Change:
    def first_backward(clip: Event) -> Event | None:
        assert isinstance(clip, Clip)
        last = last_backward(script, clip, clip.params)
        if last is None:
            return next_backward(script, clip, clip.params)
        clears = (each for each in script.before(last, Clear) if each.params & clip.params)
        updates = (each for each in script.before(last, Update) if each.params & clip.params)
        starts = filter(None, (next(clears, None), next(updates, None)))
        start = max(starts, key=script.run.position, default=None)
        return next_backward(script, start, clip.params) if start else last

    backward = in_loop_with(span, script.usual(span.events, first_backward), "backward pass")
    if span.place.precedes(backward):
        raise NotApplicable("the script already clips before the backward pass")
    return Change(move(script, span, near(backward, span.place, after=False)))


def _after_step(script: Script, span: Span) -> Change:
    def update_of(clip: Event) -> Event | None:
        assert isinstance(clip, Clip)
        return next_update(script, clip, clip.params)

    update = in_loop_with(span, script.usual(span.events, update_of), "update")
    if update.precedes(span.place):
        raise NotApplicable("the script already clips after the update")
    return Change(move(script, span, near(update, span.place, after=True)))


def never_binds(run: Run) -> str | None:
    # The scaler skips a step that has overflowed, whatever the clip did.
    finite = [clip for clip in run.of(Clip) if math.isfinite(clip.before)]
    if not finite or any(clip.after < clip.before for clip in finite):
        return None
    closest = max(finite, key=lambda clip: clip.before - clip.limit)
    if closest.by_value:
        return f"the clip never binds: no gradient value is above the limit {closest.limit}"
    return (
        f"the clip never binds: the largest gradient norm is {closest.before:.3g}, "
        f"the limit {closest.limit}"
    )


ENTRIES = (
    Entry(
        "clip-before-backward",
        "core",
        what="The clip is moved before the backward pass.",
        why="The clip acts on `.grad` as it is at that moment, before this step's gradient exists.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=_before_backward,
        dormant=never_binds,
        example="""
             for x, y in loader:
                 optimizer.zero_grad()
                 loss = criterion(model(x), y)
            +    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                 loss.backward()
            -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                 optimizer.step()
        """,
    ),
    Entry(
        "clip-after-step",
        "core",
        what="The clip is moved after the update.",
        why="The optimizer has already used the gradient when the clip shortens it.",
        fix="Clip after the last `backward` and before `step`.",
        find=clips,
        edit=_after_step,
        dormant=never_binds,
        example="""
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
            -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                 optimizer.step()
            +    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        """,
    ),
)
