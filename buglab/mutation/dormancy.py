"""Explains why clipping, a GradScaler or a scheduler had no effect on a run.

Each function returns the reason, or None if there was an effect.
"""

import math
from collections.abc import Iterable

from buglab.analysis.run import Run
from buglab.trace.events import Clip, Event, ScalerCall, Update


def clip_has_no_effect(events: Iterable[Event]) -> str | None:
    # The scaler skips a step that has overflowed, whatever the clip did.
    finite = [clip for clip in events if isinstance(clip, Clip) and math.isfinite(clip.before)]
    if not finite or any(clip.after < clip.before for clip in finite):
        return None
    closest = max(finite, key=lambda clip: (clip.before - clip.limit, clip.before))
    if math.isinf(closest.limit):
        return "the clip never takes effect, because its limit is infinite"
    if closest.by_value:
        return f"the clip never takes effect: no gradient value is above {closest.limit}"
    return (
        f"the clip never takes effect: the largest gradient norm is {closest.before:.3g}, "
        f"the limit {closest.limit}"
    )


def no_clip_has_effect(run: Run) -> str | None:
    """As `clip_has_no_effect`, and also for a clip that is written by hand."""
    if run.of(Clip):
        return clip_has_no_effect(run.of(Clip))
    norms = [(use.sources[-1].backward, use.update) for use in run.ledger.uses if use.sources]
    made = ((backward.norm / (backward.scale or 1), update) for backward, update in norms)
    if norms and all(math.isclose(norm, update.grad_norm, rel_tol=1e-6) for norm, update in made):
        return "the clip never takes effect: the gradient norm is the same before and after it"
    return None


def scaler_disabled(events: Iterable[Event]) -> str | None:
    if any(isinstance(call, ScalerCall) and call.enabled for call in events):
        return None
    return "the GradScaler is disabled, so the loss is never scaled"


def rate_never_moves(run: Run) -> str | None:
    rates = {(update.optimizer, update.lrs) for update in run.of(Update)}
    if len(rates) > len(dict(rates)):
        return None
    return f"the learning rate is the same on all {run.trace.steps:,} updates"
