"""Tell rounding from a change when lockstep is impossible, as it is against a baseline.

A run on slightly perturbed (nudged) weights shows how far this script drifts through rounding
alone. NEW may be up to `MARGIN` times as far from OLD.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from enum import StrEnum

from buglab.analysis.run import Run, Step
from buglab.analysis.wording import figure
from buglab.comparison import precision
from buglab.comparison.difference import (
    MARGIN,
    Cause,
    Difference,
    Proof,
    Tolerances,
    between,
    on_any_rank,
    proof_of_ranks,
    rank_pairs,
    site_of,
)
from buglab.comparison.evaluations import evaluation_difference
from buglab.comparison.files import largest_cell_gap, saved_gaps
from buglab.comparison.first_step import judge, order_difference, setup_difference
from buglab.comparison.layers import most_changed, state_gaps
from buglab.comparison.precision import (
    SAME_WEIGHTS,
    Tolerance,
    gap,
    projected_distance,
    projected_norm,
    rescaled,
    weight_distance,
)
from buglab.comparison.printed import printed_difference
from buglab.trace.watch import Drift

# More than a refactor's rounding, so that the nudged run is the first of the two to flip a ReLU.
NUDGE_ULPS = 16
_LOOK_AHEAD = 2  # steps; drift grows in jumps, which come at different steps in two runs
_LEAST_SHARE = 0.03  # of the whole gradient, for a layer whose own is mostly noise
_BLIND = 0.5  # a tolerance this wide would pass nearly anything
_TOLERANCES: list[float] = [SAME_WEIGHTS * 2**index for index in range(18)]


class Quantity(StrEnum):
    """In causal order. Baselines store the values."""

    LOSS = "loss"
    GRADIENT = "gradient"
    LAYER = "layer"
    # Drift mostly changes a gradient's direction, so norms reveal a rescaling that it would hide.
    NORM = "norm"
    LAYER_NORM = "layer norm"
    WEIGHTS = "weights"
    STATE = "state"


_MEANINGS = {
    Quantity.LOSS: (Cause.FORWARD, "the loss"),
    Quantity.GRADIENT: (Cause.GRADIENT, "the gradient"),
    Quantity.LAYER: (Cause.GRADIENT, "a layer's gradient"),
    Quantity.NORM: (Cause.GRADIENT, "the gradient norm"),
    Quantity.LAYER_NORM: (Cause.GRADIENT, "a layer's gradient norm"),
    Quantity.WEIGHTS: (Cause.UPDATE, "the weights after the update"),
}


def measure_drift(run: Run, nudged: Run, noisy: Collection[str]) -> Drift:
    """How far the nudged run drifts from `run` at each step, on the rank that drifts most."""
    by_rank = [_all_gaps(a, b, noisy) for a, b in rank_pairs(run, nudged)]

    def series(quantity: Quantity) -> list[float]:
        by_step = itertools.zip_longest(*(gaps[quantity] for gaps in by_rank), fillvalue=0.0)
        return [float(f"{size:.1e}") for size in itertools.accumulate(map(max, by_step), max)]

    def printed(at: Tolerance) -> Difference | None:
        return on_any_rank(lambda a, b: printed_difference(a, b, at, noisy), run, nudged)

    return Drift(
        {quantity.value: series(quantity) for quantity in Quantity},
        _least_tolerance(lambda at: evaluation_difference(run, nudged, at)),
        max(_least_tolerance(printed), 2 * largest_cell_gap(run, nudged, noisy)),
    )


def _all_gaps(run: Run, nudged: Run, noisy: Collection[str]) -> dict[Quantity, list[float]]:
    gaps = _gaps(run, nudged)
    steps = len(gaps[Quantity.LOSS])
    gaps[Quantity.STATE] = [0.0] * steps
    for step, size in (*state_gaps(run, nudged).items(), *saved_gaps(run, nudged, noisy)):
        # State is sampled at steps 1, 2, 4 and so on, and a sample stands for those since the last.
        if 0 < step <= steps:
            gaps[Quantity.STATE][step // 2] = max(size, gaps[Quantity.STATE][step // 2])
    return gaps


def prove_by_drift(old: Run, new: Run, drift: Drift, diverges_at: int) -> Proof:
    by_rank = [_prove_on_rank(a, b, drift, diverges_at) for a, b in rank_pairs(old, new)]
    return proof_of_ranks(old, new, by_rank)


def first_blind_step(drift: Drift, ulp: float, diverges_at: int) -> int | None:
    """The first step at which a 1% change in the gradient could pass. Float32 tests only one."""
    last = diverges_at if ulp == precision.FLOAT32 else len(drift.series[Quantity.GRADIENT])
    steps = range(diverges_at, last + 1)
    return next((s for s in steps if _allowed(drift, Quantity.GRADIENT, s, ulp) > 0.01), None)


def _allowed(drift: Drift, quantity: Quantity, step: int, ulp: float) -> float:
    series = drift.series[quantity]
    seen = series[min(max(step - 1, 0) + _LOOK_AHEAD, len(series) - 1)] if series else 0.0
    return max(precision.bound(ulp), MARGIN * seen)


def _prove_on_rank(old: Run, new: Run, drift: Drift, diverges_at: int) -> Proof:
    ulp, stored_ulp = precision.training_ulp(old), precision.weights_ulp(old)

    def allowed(quantity: Quantity, step: int) -> float:
        is_stored = quantity in (Quantity.WEIGHTS, Quantity.STATE)
        return _allowed(drift, quantity, step, stored_ulp if is_stored else ulp)

    def tolerance(least: float, *quantities: Quantity) -> Tolerance:
        return lambda step: max(SAME_WEIGHTS, least, *(allowed(each, step) for each in quantities))

    results = Quantity.WEIGHTS, Quantity.LOSS
    tolerances = Tolerances(
        tolerance(0.0, Quantity.WEIGHTS, Quantity.STATE),
        tolerance(MARGIN / 2 * drift.evaluation, *results),
        tolerance(MARGIN / 2 * max(drift.evaluation, drift.printed), *results),
    )
    proof, gaps = Proof(old, new, tolerances), _gaps(old, new)
    measured = len(drift.series[Quantity.WEIGHTS])
    for a, b in zip(old.steps[diverges_at - 1 :], new.steps[diverges_at - 1 :], strict=False):
        step = a.number
        is_blind = step > measured or min(allowed(each, step) for each in results) > _BLIND
        if is_blind and proof.holds_until is None:
            proof.holds_until = step - 1
        # A learning rate that follows a metric drifts with it, so only the weights can judge it.
        found = setup_difference(
            old, new, step, with_rates=step == diverges_at or not old.follows_a_metric
        )
        beyond = [each for each in _MEANINGS if gaps[each][step - 1] > allowed(each, step)]
        if beyond and step <= measured and found is None:
            size, limit = gaps[beyond[0]][step - 1], allowed(beyond[0], step)
            found = judge(old, new, step, exact=False) if step == diverges_at else None
            found = (
                found or order_difference(old, new, step) or _too_far(a, b, beyond[0], size, limit)
            )
        if found := found or (order_difference(old, new, step) if step > diverges_at else None):
            proof.layer_gaps = _layer_gaps(a, b)
            proof.gaps_step = step if proof.layer_gaps else None
            layer = most_changed(proof.layer_gaps) if found.cause is Cause.GRADIENT else None
            proof.difference = replace(found, layer=layer)
            return proof
    if proof.holds_until is None and max(drift.evaluation, drift.printed) * MARGIN / 2 > _BLIND:
        proof.holds_until = min(old.trace.steps, new.trace.steps)
    return proof


def _too_far(a: Step, b: Step, quantity: Quantity, size: float, limit: float) -> Difference:
    cause, detail = _MEANINGS[quantity]
    values = (
        f"rounding explains a relative gap of {figure(limit, 2)}",
        f"a gap of {figure(size, 2)}",
    )
    events = [step.updates if cause is Cause.UPDATE else step.backwards[::-1] for step in (a, b)]
    return between(a.number, cause, detail, values, (site_of(*each) for each in events))


def _gaps(old: Run, new: Run) -> dict[Quantity, list[float]]:
    gaps: dict[Quantity, list[float]] = {quantity: [] for quantity in _MEANINGS}
    usual_loss = 0.0
    for a, b in zip(old.steps, new.steps, strict=False):
        loss = 0.0
        if a.loss is not None and b.loss is not None and not rescaled(a, b):
            # A loss that crosses zero is measured against its recent size.
            usual_loss = 0.9 * usual_loss + 0.1 * abs(a.loss) if math.isfinite(a.loss) else 0.0
            size = max(abs(a.loss), abs(b.loss))
            loss = gap(a.loss, b.loss) * (size / usual_loss if size < usual_loss else 1.0)
        gradient = gradient_norm = gap(a.grad_norm, b.grad_norm)
        whole = [[update.gradient for update in s.updates if update.gradient] for s in (a, b)]
        if all(whole) and 0 < a.grad_norm + b.grad_norm < math.inf:
            gradient = projected_distance(*whole) / max(a.grad_norm, b.grad_norm)
        distance, norm = weight_distance(a, b)
        layer = max(_layer_gaps(a, b).values(), default=0.0)
        layer_norm = max(_layer_gaps(a, b, in_norm=True).values(), default=0.0)
        sizes = loss, gradient, layer, gradient_norm, layer_norm, distance / norm if norm else 0.0
        for quantity, size in zip(_MEANINGS, sizes, strict=True):
            gaps[quantity].append(2.0 if math.isnan(size) else min(size, 2.0))
    return gaps


def _layer_gaps(a: Step, b: Step, *, in_norm: bool = False) -> dict[str, float]:
    """Each layer's relative gradient gap. Empty unless both sides have the same layer names."""
    sides: list[dict[str, list[bytes]]] = [{}, {}]
    for side, step in zip(sides, (a, b), strict=True):
        for update in step.updates:
            for layer, projection in update.layer_gradients.items():
                side.setdefault(layer, []).append(projection)
    if sides[0].keys() != sides[1].keys() or not 0 < a.grad_norm + b.grad_norm < math.inf:
        return {}
    least = _LEAST_SHARE * max(a.grad_norm, b.grad_norm)

    def apart(mine: list[bytes], theirs: list[bytes]) -> float:
        if in_norm:
            return abs(projected_norm(*mine) - projected_norm(*theirs))
        return projected_distance(mine, theirs)

    return {
        layer: apart(mine, sides[1][layer]) / max(projected_norm(*mine), least)
        for layer, mine in sides[0].items()
        if layer
    }


def _least_tolerance(differs: Callable[[Tolerance], Difference | None]) -> float:
    index = bisect.bisect_left(_TOLERANCES, True, key=lambda size: differs(lambda _: size) is None)
    return _TOLERANCES[min(index, len(_TOLERANCES) - 1)]
