"""What can still be compared once rounding has set the weights apart."""

from dataclasses import dataclass, field

from buglab.analysis.compare.closeness import gap, rescaled, rounding_of, total, weight_distance
from buglab.analysis.compare.difference import Cause, Difference, between, site_of
from buglab.analysis.compare.gradients import clip_difference, handling_difference
from buglab.analysis.compare.inputs import (
    batch_difference,
    fed_forwards,
    mode_difference,
    rate_difference,
)
from buglab.analysis.compare.model_io import same_inputs
from buglab.analysis.run import Run, Step
from buglab.analysis.wording import figure, told_apart
from buglab.trace.events import ScheduleBuilt

_CLOSE = 2e-5  # while the runs have drifted less than this, their metrics are still comparable
_JUMP = 1000  # drift grows by far less than this from one step to the next


@dataclass
class Aftermath:
    difference: Difference | None = None
    close_until: int = 0  # the last step whose evaluations and output can be compared
    uncompared: list[str] = field(default_factory=list)


def follow(old: Run, new: Run, start: int) -> Aftermath:
    result = Aftermath(close_until=start - 1)
    follows_metric = any(built.wants for built in old.of(ScheduleBuilt))
    drift, batches_follow_weights = 0.0, not same_inputs(old, new)
    if batches_follow_weights:
        result.uncompared.append("batches, which the two scripts give their models in other forms")
    for a, b in zip(old.steps[start - 1 :], new.steps[start - 1 :], strict=False):
        tolerance = rounding_of(a.forwards)
        if a.number > start:
            batch = None if batches_follow_weights else batch_difference(a, b, tolerance)
            if batch is None and not batches_follow_weights and _inputs_drift(a, b):
                batches_follow_weights = True
                result.uncompared.append(
                    f"batches after update {a.number:,}, which differ by rounding themselves"
                )
            rates_are_fixed = not follows_metric or drift <= _CLOSE
            result.difference = (
                batch
                or mode_difference(a, b)
                or _jump(a, b, max(drift, tolerance / 100), is_next=a.number == start + 1)
                or clip_difference(a, b)
                or handling_difference(old, new, a, b)
                or (rate_difference(old, new, a, b, 1e-6) if rates_are_fixed else None)
            )
            if result.difference is not None:
                return result
        distance, norm = weight_distance(a, b)
        drift = max(drift, gap(a.loss, b.loss), distance / norm if norm else 0.0)
        if drift <= _CLOSE:
            result.close_until = a.number

    result.uncompared.append(f"exact weights, losses and gradients from update {start:,} on")
    if result.close_until < old.trace.steps:
        what = "metrics, checkpoint values" + (" and rates that follow a metric" * follows_metric)
        result.uncompared.append(
            f"{what} after update {result.close_until:,} (drift {figure(drift, 2)})"
        )
    return result


def _inputs_drift(a: Step, b: Step) -> bool:
    """As a generator's samples or an agent's states do."""
    digests = [total(forward.inputs for forward in fed_forwards(step))[0] for step in (a, b)]
    return digests[0] != digests[1] and len(a.forwards) == len(b.forwards) > 1


def _jump(a: Step, b: Step, drift: float, is_next: bool) -> Difference | None:
    # One step of rounding moves only those weights far that the loss does not depend on.
    allowed = 10 * rounding_of(a.forwards) if is_next else max(0.01, _JUMP * drift)
    change = abs((a.loss or 0) - (b.loss or 0))
    if gap(a.loss, b.loss) > allowed and change > allowed / 10 and not rescaled(a, b):
        sites = site_of(*a.forwards, *a.backwards), site_of(*b.forwards, *b.backwards)
        return between(a.number, Cause.FORWARD, "the loss", told_apart(a.loss, b.loss), sites)
    if gap(a.grad_norm, b.grad_norm) > max(0.2, _JUMP * drift) and not (a.skipped or b.skipped):
        norms = told_apart(a.grad_norm, b.grad_norm)
        detail = "the gradient norm that the optimizer got"
        return between(
            a.number, Cause.GRADIENT, detail, norms, (site_of(*a.updates), site_of(*b.updates))
        )
    return None
