"""Why a clip, a GradScaler or a schedule had no effect on a run. None if it had one."""

import math
from collections.abc import Iterable

from buglab.analysis.run import Run
from buglab.trace.events import Clip, Event, ScalerCall, Update


def clip_never_binds(events: Iterable[Event]) -> str | None:
    # The scaler skips a step that has overflowed, whatever the clip did.
    finite = [clip for clip in events if isinstance(clip, Clip) and math.isfinite(clip.before)]
    if not finite or any(clip.after < clip.before for clip in finite):
        return None
    closest = max(finite, key=lambda clip: clip.before - clip.limit)
    if closest.by_value:
        return f"the clip never binds: no gradient value is above the limit {closest.limit}"
    return (
        f"the clip never binds: the largest gradient norm is {closest.before:.3g}, "
        f"the limit {closest.limit}"
    )


def scaler_disabled(events: Iterable[Event]) -> str | None:
    if any(isinstance(call, ScalerCall) and call.enabled for call in events):
        return None
    return "the GradScaler is disabled, so the loss is never scaled"


def rate_never_moves(run: Run) -> str | None:
    rates = {(update.optimizer, update.lrs) for update in run.of(Update)}
    if len(rates) > len(dict(rates)):
        return None
    return f"the learning rate is the same on all {run.trace.steps:,} updates"
