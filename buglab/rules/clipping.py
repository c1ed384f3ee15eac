"""Rules for clipping and loss scaling, which change gradients between backward() and step()."""

import math
from collections import defaultdict
from collections.abc import Iterator

from buglab.analysis.ledger import Use
from buglab.analysis.run import Run, by_call_site, union
from buglab.analysis.wording import figure, line_of
from buglab.rules.findings import Severity, Sighting, rule
from buglab.trace.events import Backward, Clip, Params, Update
from buglab.trace.ranks import Collective, Subject


def _is_unscaled_by_hand(use: Use) -> bool:
    """Whether an edit brought the gradient nearer to its true size than to its scaled one."""
    last = next((each.backward for each in reversed(use.sources) if each.backward.scale), None)
    if last is None or not use.update.edited:
        return False
    return not use.update.grad_norm > last.norm / math.sqrt(last.scale or 1)


def _is_scaled_by_hand(use: Use) -> bool:
    """Whether an edit made up for the division by the scale."""
    if not use.update.edited:
        return False
    last = use.sources[-1].backward
    return not use.update.grad_norm < last.norm / math.sqrt(use.update.scale or 1)


@rule(
    "step-bypasses-scaler",
    severity=Severity.ERROR,
    what="the optimizer steps without the scaler that scaled its gradients",
    why="`scaler.step` unscales the gradients, and skips the update if any has overflowed. A "
    "plain `step` applies them as they are, infinities included.",
    fix="call scaler.step(optimizer) in place of optimizer.step()",
    explains=("clip-on-scaled-gradients",),
)
def step_bypasses_scaler(run: Run) -> Iterator[Sighting]:
    for uses in run.ledger.uses_by_optimizer():
        bypassed = [
            use
            for use in uses
            if use.update.scale is None
            and not _is_unscaled_by_hand(use)
            and any(source.backward.scale for source in use.sources)
        ]
        if bypassed and bypassed[0].update.optimizer is not None:
            update = bypassed[0].update
            overflowed = sum(not use.update.grad_norm < float("inf") for use in bypassed)
            seen = f"{len(bypassed):,} of {len(uses):,} updates bypassed the scaler; "
            seen += f"{sum(bool(use.scaled) for use in bypassed):,} of them used gradients that "
            seen += f"were still scaled, and {overflowed:,} used ones that were not finite"
            yield Sighting(update.stack, seen, params=update.params)


@rule(
    "loss-not-scaled",
    severity=Severity.ERROR,
    what="a gradient is unscaled that was never scaled",
    why="The scaler divides every gradient by its scale. One from a plain `backward` ends up "
    "thousands of times too small.",
    fix="call scaler.scale(loss).backward()",
    explains=("parameter-never-moves",),
)
def loss_not_scaled(run: Run) -> Iterator[Sighting]:
    scales = {
        id(source.backward): (source.backward, use.update.scale)
        for use in run.ledger.uses
        for source in use.sources
        if use.update.scale not in (None, 1.0)
        and source.backward.accumulates
        and source.backward.scale is None
        and not _is_scaled_by_hand(use)
    }
    for passes in by_call_site(backward for backward, _ in scales.values()):
        seen = f"{len(passes):,} gradients from this line were divided by the loss scale "
        seen += (
            f"({figure(scales[id(passes[0])][1])} at first) without having been multiplied by it"
        )
        yield Sighting(passes[0].stack, seen, params=passes[0].reached)


@rule(
    "clip-on-scaled-gradients",
    severity=Severity.ERROR,
    what="gradients are clipped while they are still multiplied by the loss scale",
    why="The limit is meant for the true gradients. Scaled ones are always far above it, so they "
    "are cut down to the limit and then divided by the scale.",
    fix="call scaler.unscale_(optimizer) before the clip",
    explains=("parameter-never-moves",),
)
def clip_on_scaled_gradients(run: Run) -> Iterator[Sighting]:
    scaled = {id(c.clip): c for c in run.ledger.clippings if c.scaled and c.guards is not None}
    for clips in by_call_site(clip for clip in run.of(Clip) if id(clip) in scaled):
        pairs = [(clip, update) for clip in clips if (update := scaled[id(clip)].guards)]
        clip, update = next((pair for pair in pairs if not pair[1].skipped), pairs[0])
        # If the limit is nearer to the scale than to 1, by ratio, the script has scaled it too.
        if update.scale is not None and clip.limit >= math.sqrt(update.scale):
            continue
        seen = f"on {len(clips):,} updates the clip saw scaled gradients; at update "
        seen += f"{update.step:,} it saw a norm of {figure(clip.before)} against a limit of "
        seen += f"{figure(clip.limit)}, and the optimizer got {figure(update.grad_norm)}"
        fix = f"scaler.unscale_(optimizer) must run once, before {line_of(clip.stack, clip.stack)}"
        yield Sighting(clip.stack, seen, fix, (update.stack,), clip.params)


def _clips_without_effect(run: Run) -> Iterator[tuple[Clip, list[Update], Backward, bool]]:
    """Yield each clip that affects no update, its updates, a backward, and whether it is early."""
    guarding = {id(c.clip) for c in run.ledger.clippings if c.guards is not None}
    fresh = {id(c.clip) for c in run.ledger.clippings if c.is_fresh}
    for clips in by_call_site(run.of(Clip)):
        first = clips[0]
        updates = [update for update in run.of(Update) if update.params & first.params]
        passes = [backward for backward in run.of(Backward) if backward.reached & first.params]
        if not updates or not passes or math.isinf(first.limit):  # an infinite limit only measures
            continue
        # Per-sample clipping copies each clipped gradient, and writes their sum back by hand.
        if any(id(clip) in fresh for clip in clips) and _are_written_by_hand(run, updates):
            continue
        if not any(update.with_gradient for update in updates):
            continue  # there was nothing to clip, wherever the call stands
        if not any(id(clip) in guarding and clip.before for clip in clips):
            following = next((b for b in passes if run.position(b) > run.position(first)), None)
            is_early = run.position(first) < run.position(updates[0]) and following is not None
            yield first, updates, (following if is_early else None) or passes[0], is_early


def _are_written_by_hand(run: Run, updates: list[Update]) -> bool:
    is_reduced = any(each.carries is Subject.GRADIENTS for each in run.of(Collective))
    return any(update.edited for update in updates) and not is_reduced


def _unclipped(clip: Clip, updates: list[Update]) -> str:
    norms = [update.grad_norm for update in updates if math.isfinite(update.grad_norm)]
    largest = figure(max(norms, default=None))
    if clip.by_value:
        return f"none of {len(updates):,} updates used clipped gradients (largest norm {largest})"
    above = sum(norm > clip.limit * 1.001 for norm in norms)
    return (
        f"on {above:,} of {len(updates):,} updates the optimizer got a gradient norm above "
        f"{figure(clip.limit)} (largest {largest}), and the clip affected none"
    )


@rule(
    "clip-before-backward",
    severity=Severity.ERROR,
    what="gradients are clipped before the backward pass has made them",
    why="The clip rescales what is in `.grad` at that moment. What `backward` adds afterwards "
    "reaches the optimizer unclipped.",
    fix="clip after the last backward() and before step()",
)
def clip_before_backward(run: Run) -> Iterator[Sighting]:
    for clip, updates, backward, is_early in _clips_without_effect(run):
        if is_early:
            here = clip.stack
            fix = f"move {line_of(here, here)} below {line_of(backward.stack, here)}"
            yield Sighting(here, _unclipped(clip, updates), fix, (backward.stack,), clip.params)


@rule(
    "clip-after-step",
    severity=Severity.ERROR,
    what="gradients are clipped after the optimizer has used them",
    why="By then the weights have moved. The clipped gradients are cleared without being used.",
    fix="clip after the last backward() and before step()",
)
def clip_after_step(run: Run) -> Iterator[Sighting]:
    for clip, updates, _, is_early in _clips_without_effect(run):
        if not is_early:
            here, step = clip.stack, updates[0].stack
            fix = f"move {line_of(here, here)} above {line_of(step, here)}"
            yield Sighting(here, _unclipped(clip, updates), fix, (step,), clip.params)


@rule(
    "clip-without-parameters",
    severity=Severity.ERROR,
    what="the clip is given none of the parameters that are trained",
    why="`model.parameters()` is a generator. Kept in a variable, it is empty after its first use.",
    fix="call parameters() of the trained model for each clip, or keep them in a list",
)
def clip_without_parameters(run: Run) -> Iterator[Sighting]:
    with_gradient: dict[int, Params] = defaultdict(int)
    for update in run.of(Update):
        with_gradient[update.step - 1] |= update.with_gradient
    for clips in by_call_site(clip for clip in run.of(Clip) if with_gradient[clip.step]):
        # A call that clips one task's head has nothing to do while that head has no gradient.
        meant = union(clip.params for clip in clips) & run.ledger.updated
        due = [clip for clip in clips if not meant or meant & with_gradient[clip.step]]
        if empty := sum(not (clip.params & meant or clip.before) for clip in due):
            largest = max(update.grad_norm for update in run.of(Update))
            seen = f"{empty:,} of {len(clips):,} calls got no parameter with a gradient; gradient "
            seen += f"norms reached {figure(largest)} against a limit of {figure(clips[0].limit)}"
            yield Sighting(clips[0].stack, seen)
