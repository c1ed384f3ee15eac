"""Judge two runs in lockstep: side by side, with every step starting from the same weights.

A gap within `precision.bound` is rounding. A larger gap is compared with a control, in which OLD
runs in lockstep with itself on slightly perturbed (nudged) weights. The control shows how much
rounding can change each parameter of this script.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from buglab.analysis.run import Run
from buglab.analysis.wording import figure
from buglab.comparison import precision
from buglab.comparison.difference import (
    MARGIN,
    Cause,
    Difference,
    Proof,
    Tolerances,
    between,
    site_of,
)
from buglab.comparison.first_step import judge, setup_difference
from buglab.comparison.layers import layer_of, located, most_changed, state_gaps
from buglab.comparison.precision import SAME_WEIGHTS, gap
from buglab.trace.events import Forward
from buglab.trace.watch import Handover

# Rounding sometimes flips a ReLU or a maximum, and the gradient then jumps for one step. The
# control's nudge is far larger than rounding, so that it shows such jumps wherever they can occur.
CONTROL_ULPS = 256
_LASTING_STEPS = 3  # a gap that lasts this long is no jump, and must match the control's median
_NEARBY_STEPS = 5
# A gradient that should be zero is all noise, so a gap is divided by at least this share of the
# whole gradient's norm. For 16-bit types the share is smaller, or it would hide real changes.
_LEAST_SHARE, _LEAST_NARROW_SHARE = 0.03, 0.001
# For the same gradient, updates differ most when Adam's 1 - 0.999**t is taken in float32.
_SAME_UPDATE = 2000 * precision.FLOAT32
_LOSS_NEAR_ZERO = 1e-3  # the largest relative error allowed for cancellation in float32


class Measure(NamedTuple):
    cause: Cause  # GRADIENT or UPDATE
    key: str
    in_norm: bool = False  # compare norms, which rounding changes less than directions


class LockstepPair:
    """One process of each run, with the relative gap of each parameter at each step."""

    def __init__(self, old: Run, new: Run, ulp: float) -> None:
        self.old, self.new, self.ulp = old, new, ulp
        self.handovers = {each.step: each for each in new.trace.handovers or old.trace.handovers}
        self.steps = min(old.trace.steps, new.trace.steps)
        self._weights_ulp = precision.weights_ulp(old)

    @cached_property
    def held_steps(self) -> int:
        """How many steps began with the same weights, with every parameter matched to another."""
        for step in range(1, self.steps + 1):
            if step not in self.handovers or self.handovers[step].unmatched:
                return step - 1
        return self.steps

    @property
    def shared_gradients(self) -> bool:
        return all(h.shared for h in self.handovers.values() if h.gradients)

    @cached_property
    def gaps(self) -> list[dict[Measure, float]]:
        """The gaps in each of the `held_steps`."""
        return [self._gaps(self.handovers[step]) for step in range(1, self.held_steps + 1)]

    @cached_property
    def suspects(self) -> dict[int, list[Measure]]:
        """By step, the gaps that are too large to count as rounding without a control."""
        found = {
            step: [measure for measure, size in gaps.items() if size > self._bound(step, measure)]
            for step, gaps in enumerate(self.gaps, 1)
        }
        return {step: measures for step, measures in found.items() if measures}

    def prove(self, control: "LockstepPair | None") -> Proof:
        """Without a `control`, every suspect is a difference."""
        proof = Proof(self.old, self.new, self._tolerances())
        excess = self.suspects if control is None else self._beyond_control(control)
        for step in range(1, self.held_steps + 1):
            proof.difference = self.difference_at(step, excess.get(step, []))
            if proof.difference is not None:
                proof.layer_gaps, proof.gaps_step = self.layer_gaps(step), step
                return proof
        if self.held_steps < self.steps:
            proof.holds_until = self.held_steps
            proof.difference = self.unmatched_at(self.held_steps + 1)
        elif self.gaps:
            worst = max(range(self.steps), key=lambda i: max(self.gaps[i].values(), default=0.0))
            proof.layer_gaps, proof.gaps_step = self.layer_gaps(worst + 1), worst + 1
        return proof

    def difference_at(self, step: int, measures: list[Measure]) -> Difference | None:
        """`measures` are those that rounding does not explain in this step."""
        setup = setup_difference(self.old, self.new, step)
        return self._explain(step, measures) if measures and setup is None else setup

    def seen_at(self, step: int) -> Difference | None:
        """The difference that the step's loss, gradient norm and batch show without lockstep."""
        return judge(self.old, self.new, step, exact=False)

    def unmatched_at(self, step: int) -> Difference | None:
        """What can be said of the first step in which a parameter has no counterpart."""
        return self.seen_at(step)

    def parameter_of(self, measure: Measure) -> str:
        return measure.key.rpartition("#")[0]

    def located(self, difference: Difference) -> Difference:
        return located(difference, self.old, self.new, self.ulp)

    def _gaps(self, handover: Handover) -> dict[Measure, float]:
        share = _LEAST_SHARE if self.ulp == precision.FLOAT32 else _LEAST_NARROW_SHARE
        least = share * math.hypot(*(norm for _, norm in handover.gradients.values()))
        gaps = {
            Measure(Cause.GRADIENT, key): distance and distance / max(norm, least)
            for key, (distance, norm) in handover.gradients.items()
        }
        for key, apart in handover.norm_gaps.items():
            norm = max(handover.gradients[key][1], least)
            gaps[Measure(Cause.GRADIENT, key, in_norm=True)] = apart and apart / norm
        least = _LEAST_SHARE * math.hypot(*(moved for _, _, moved in handover.weights.values()))
        edited = set(handover.edited)
        for key, (distance, norm, moved) in handover.weights.items():
            # The sum of a weight and its update is rounded too.
            ulp = self._weights_ulp
            distance -= (precision.bound(ulp) if key in edited else 2 * ulp) * norm
            size = max(moved, least, distance)
            gaps[Measure(Cause.UPDATE, key)] = distance / size if distance > 0 else 0.0
        return {measure: math.inf if math.isnan(size) else size for measure, size in gaps.items()}

    def _bound(self, step: int, measure: Measure) -> float:
        if measure.cause is Cause.GRADIENT:
            return precision.bound(self.ulp)
        is_shared = self.handovers[step].shared
        return max(_SAME_UPDATE, precision.bound(self._weights_ulp if is_shared else self.ulp))

    def _beyond_control(self, control: "LockstepPair") -> dict[int, list[Measure]]:
        series: dict[Measure, list[float]] = defaultdict(list)
        for measure in {measure for measures in self.suspects.values() for measure in measures}:
            series[measure] = [gaps.get(measure, 0.0) for gaps in control.gaps] or [0.0]
        largest = {m: max(filter(math.isfinite, sizes), default=0.0) for m, sizes in series.items()}
        # Smooth gaps grow with the nudge, and the sum of many small jumps with its square root.
        overstated = math.sqrt(CONTROL_ULPS) if self.ulp == precision.FLOAT32 else 1.0

        def is_unusual(step: int, measure: Measure) -> bool:
            if measure not in self.suspects.get(step, ()):
                return False
            nearby = series[measure][max(step - 1 - _NEARBY_STEPS, 0) : step + _NEARBY_STEPS]
            usual = statistics.median(nearby or [0.0])
            # A gradient that is all noise has a large gap, however small the nudge.
            usual = usual if usual * MARGIN > 1 else usual / overstated
            return self.gaps[step - 1][measure] > MARGIN * usual

        def is_real(step: int, measure: Measure) -> bool:
            # A gap in norm is one number, which chance alone can make large for a step.
            if not measure.in_norm and self.gaps[step - 1][measure] > MARGIN * largest[measure]:
                return True
            return all(is_unusual(later, measure) for later in range(step, step + _LASTING_STEPS))

        for step, measures in self.suspects.items():
            if real := [measure for measure in measures if is_real(step, measure)]:
                return {step: real}
        return {}

    def _explain(self, step: int, measures: list[Measure]) -> Difference:
        a, b = self.old.steps[step - 1], self.new.steps[step - 1]
        handover, gaps = self.handovers[step], self.gaps[step - 1]
        updates = [measure for measure in measures if measure.cause is Cause.UPDATE]
        sites = site_of(*a.updates), site_of(*b.updates)
        if edited := [measure for measure in updates if measure.key in handover.edited]:
            worst = max(edited, key=gaps.__getitem__)
            distance, norm, _ = handover.weights[worst.key]
            detail = "weights that the script changes between updates"
            found = between(step, Cause.UPDATE, detail, _describe_gap(distance, norm), sites)
            return _with_parameter(found, self.parameter_of(worst))
        seen = self.seen_at(step)
        if len(updates) == len(measures):
            worst = max(updates, key=gaps.__getitem__)
            distance, _, moved = handover.weights[worst.key]
            found = between(step, Cause.UPDATE, "the update", _describe_gap(distance, moved), sites)
            if seen is not None and not handover.gradients:
                return self.located(seen)
            return _with_parameter(found, self.parameter_of(worst))
        layer = most_changed(self.layer_gaps(step))
        if seen is None:
            worst = max((m for m in measures if m not in updates), key=gaps.__getitem__)
            sites = site_of(*reversed(a.backwards)), site_of(*reversed(b.backwards))
            values = _describe_gap(*handover.gradients[worst.key])
            detail = f"the gradient of {self.parameter_of(worst) or 'a tensor'}"
            seen = between(step, Cause.GRADIENT, detail, values, sites)
        if seen.cause is Cause.GRADIENT:
            seen = replace(seen, layer=layer)
        return self.located(seen)

    def layer_gaps(self, step: int) -> dict[str, float]:
        by_layer: dict[str, float] = {}
        for measure, size in self.gaps[step - 1].items():
            if measure.cause is Cause.GRADIENT and (layer := layer_of(self.parameter_of(measure))):
                by_layer[layer] = max(min(size, 2.0), by_layer.get(layer, 0.0))
        return by_layer

    def _tolerances(self) -> Tolerances:
        """Both runs have the same weights, so results may differ only by one pass's rounding."""
        old, new, most = self.old, self.new, 2 * precision.bound(self.ulp)
        is_narrow = self.ulp > precision.FLOAT32
        # Buffers are computed from activations, and pass their rounding errors on to evaluation.
        drifted = (
            min(most, MARGIN * max([0.0, *state_gaps(old, new).values()])) if is_narrow else 0.0
        )
        state = max(SAME_WEIGHTS, drifted)
        losses = (gap(a.loss, b.loss) for a, b in zip(old.steps, new.steps, strict=False))
        seen = MARGIN * max(losses, default=0.0)
        printed = max(state, min(seen, max(most, _LOSS_NEAR_ZERO)))
        evaluation = max(state, min(seen, _LOSS_NEAR_ZERO))
        others = (forward for forward in old.of(Forward) if id(forward) not in old.training_ids)
        if (ulp := precision.forwards_ulp(others)) > precision.FLOAT32:
            evaluation = printed = max(printed, precision.bound(ulp))
        return Tolerances(lambda _: state, lambda _: evaluation, lambda _: printed)


def _describe_gap(distance: float, norm: float) -> tuple[str, str]:
    return f"norm {figure(norm, 3)}", f"{figure(distance, 3)} away from that"


def _with_parameter(difference: Difference, parameter: str) -> Difference:
    return replace(difference, parameter=parameter or None, layer=layer_of(parameter) or None)
