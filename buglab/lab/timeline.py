"""One step, call by call: where the gradient was made, clipped, used and wiped."""

from buglab.analysis.run import Run
from buglab.analysis.wording import figure
from buglab.lab.curves import rounded
from buglab.lab.results import Moment
from buglab.trace.events import (
    Backward,
    Batch,
    Clear,
    Clip,
    Event,
    Forward,
    ScalerCall,
    ScheduleStep,
    Update,
)

_MOST_MOMENTS = 24


def timeline_of(run: Run, number: int) -> list[Moment]:
    if not 1 <= number <= len(run.steps):
        return []
    events = run.trace.events
    start = _start_of(run, number)
    end = _start_of(run, number + 1) if number < len(run.steps) else len(events)
    moments: list[Moment] = []
    norm: float | None = None
    # Read from the step before, so that the gradient which it leaves is known.
    for position in range(_start_of(run, max(number - 1, 1)), end):
        event = events[position]
        if isinstance(event, Forward) and id(event) not in run.training_ids:
            continue
        action, norm, note = _describe(event, norm, events[position + 1 : position + 6])
        if action and position >= start:
            site = event.stack[-1] if event.stack else None
            place, text = (site.place, site.text.strip()) if site else ("", "")
            if not (moments and (moments[-1].action, moments[-1].place) == (action, place)):
                skipped = isinstance(event, Update) and event.skipped
                moments.append(Moment(action, place, text, rounded(norm), note, skipped))
    return moments if len(moments) <= _MOST_MOMENTS else moments[:8] + moments[8 - _MOST_MOMENTS :]


def _start_of(run: Run, number: int) -> int:
    """The loop's body starts at the batch, or else at the call with which the first step began."""
    step = run.steps[number - 1]
    kinds = (Clear, Forward, Backward, Clip, Update)
    batch = None
    for event in step.events:
        batch = event if isinstance(event, Batch) else batch
        if step.forwards and event is step.forwards[0]:
            break
    first = next(e for e in run.steps[0].events if isinstance(e, kinds) and _trains(e))
    again = (event for event in step.events if event.stack is first.stack)
    return run.position(batch or next(again, step.events[0]))


def _trains(event: Event) -> bool:
    return not isinstance(event, Forward) or event.consumed


def _describe(
    event: Event, norm: float | None, following: list[Event]
) -> tuple[str, float | None, str]:
    if isinstance(event, Forward):
        return "forward", norm, "" if event.training else "in eval mode"
    if isinstance(event, Backward) and event.accumulates:
        notes = [f"adds to a gradient of norm {figure(event.held_norm)}"] * bool(event.held)
        notes += [f"scaled by {figure(event.scale)}"] * bool(event.scale)
        return "backward", event.norm, "; ".join(notes)
    if isinstance(event, Clear):
        return "clear", 0.0, f"wipes a gradient of norm {figure(event.norm)}" if event.norm else ""
    if isinstance(event, Clip):
        note = f"from {figure(event.before)}" if event.after != event.before else "under the limit"
        return "clip", event.after, note if event.before else "nothing to clip"
    if isinstance(event, Update):
        notes = [f"LR {figure(max(event.lrs))}"] if event.lrs else []
        notes += ["skipped: overflow"] * event.skipped + ["no gradient"] * (not event.with_gradient)
        return "step", event.grad_norm, "; ".join(notes)
    if isinstance(event, ScheduleStep):
        rates = (figure(max(rates, default=None)) for rates in (event.before, event.after))
        return "schedule", norm, "LR {} to {}".format(*rates)
    if isinstance(event, ScalerCall) and event.enabled and event.method == "unscale":
        # The norm afterwards is what the next call to look at the gradient saw.
        seen = next((e for e in following if isinstance(e, Clip | Update)), None)
        after = None if seen is None else seen.before if isinstance(seen, Clip) else seen.grad_norm
        return "unscale", after, "inside the scaler's step" if event.implicit else ""
    if isinstance(event, ScalerCall) and event.enabled and event.method == "update":
        return "scaler update", norm, ""
    return "", norm, ""
