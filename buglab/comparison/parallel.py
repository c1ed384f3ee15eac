"""Compare jobs with different numbers of ranks, such as a DDP run with a single process.

Lockstep decides, from each rank's gradients and updates. What the ranks split among them, such as
the batch, is summed over the ranks and only serves to explain a difference.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from buglab.analysis.run import Run, Step
from buglab.analysis.wording import count, figure, told_apart
from buglab.comparison import precision
from buglab.comparison.difference import Cause, Difference, Proof, Shown, between, site_of
from buglab.comparison.first_step import batch_site, fed_forwards, norm_difference
from buglab.comparison.lockstep import LockstepPair, Measure
from buglab.comparison.precision import alike, describe, rounding_of, total
from buglab.trace.events import Summary
from buglab.trace.ranks import unwrapped

# A gradient has kept its direction if rescaling it leaves at most this share of the gap. What is
# left comes from a difference of squares, so its error is about the square root of rounding.
_SAME_DIRECTION = 0.01
_ADVICE = {
    Cause.INITIAL_WEIGHTS: "the runs start from different weights; build the model from one seed",
    Cause.BATCH: "the runs can be equal only if the ranks' batches together are the other run's "
    "batch: divide the batch size by the number of ranks, and draw the rows in the same order",
    Cause.RNG: "dropout is no mistake, but is enough to make the runs differ; set it to 0 in "
    "both to compare the rest",
    Cause.MODE: "batch normalisation is no mistake, but is enough to make the runs differ; keep "
    "it in eval mode in both to compare the rest",
}


class ParallelPair(LockstepPair):
    """One rank in lockstep with rank 0 of the other job, which may have another batch."""

    def __init__(self, old: Run, new: Run, ulp: float, jobs: tuple[Run, Run]) -> None:
        super().__init__(old, new, ulp)
        self._jobs = jobs

    def prove(self, control: LockstepPair | None) -> Proof:
        proof = super().prove(control)
        causes = list(self._input_differences(proof.difference.step)) if proof.difference else []
        if proof.difference in causes:
            proof.notes += dict.fromkeys(_ADVICE[each.cause] for each in causes)
        return proof

    def difference_at(self, step: int, measures: list[Measure]) -> Difference | None:
        gradients = self.handovers[step].gradients
        if any(measure.cause is Cause.GRADIENT for measure in measures) or (
            measures and not gradients
        ):
            causes = self._input_differences(step)
            if (
                found := self._rescaled_gradient(step)
                or next(causes, None)
                or self._other_output(step)
            ):
                return found
        found = super().difference_at(step, measures)
        if found is None or found.cause is not Cause.GRADIENT or found.layer is not None:
            return found
        if (layer := self._first_changed(step)) is None:
            return found
        detail = f"every layer's gradient, and most in {found.detail}"
        return replace(found, detail=detail, layer=layer)

    def seen_at(self, step: int) -> Difference | None:
        """A rank sees only its share of the batch, so its own loss and batch prove nothing."""
        return None

    def parameter_of(self, measure: Measure) -> str:
        return unwrapped(super().parameter_of(measure))

    def located(self, difference: Difference) -> Difference:
        return difference

    def unmatched_at(self, step: int) -> Difference | None:
        a, b = self.old.steps[step - 1], self.new.steps[step - 1]
        lacking = None if a.grad_norm and b.grad_norm else norm_difference(a, b, 0.0)
        return lacking or next(self._input_differences(step), None)

    def _input_differences(self, number: int) -> Iterator[Difference]:
        """Differences in weights, batch, dropout or BatchNorm that explain another gradient."""
        sides = [_steps(job, number) for job in self._jobs]
        tolerance = rounding_of(sides[0][0].forwards)
        sites = [site_of(*steps[0].forwards) for steps in sides]
        whole = [total(dict.fromkeys(map(_initial_weights, steps))) for steps in sides]
        own = [_initial_weights(run.steps[number - 1]) for run in (self.old, self.new)]
        for a, b in (own, whole):  # the first for a replica, and the second for shards
            if a[1] == b[1] and not alike(a, b, tolerance):
                values = describe(a), describe(b)
                yield between(
                    number, Cause.INITIAL_WEIGHTS, "the weights", values, sites, Shown.DIGESTS
                )
        if found := _other_rows(number, sides, tolerance):
            yield found
        shares = [_rows(steps[:1]) for steps in sides]
        if number > 1 or shares[0] == shares[1]:
            return  # the batch is not split, or splitting it did no harm in the first step
        forwards = [forward for steps in sides for forward in steps[0].forwards]
        layer = self._first_other_layer(number)
        if any(forward.dropout_on for forward in forwards):
            detail = "dropout's masks, which each rank draws for its own rows"
            drawn = (f"drawn for {count(rows, 'row')}" for rows in shares)
            yield between(number, Cause.RNG, detail, drawn, sites, layer=layer)
        if any(forward.norm_on for forward in forwards) and layer is not None:
            detail = "batch normalisation's statistics, which each rank takes from its own rows"
            taken = (f"taken from {count(rows, 'row')}" for rows in shares)
            yield between(number, Cause.MODE, detail, taken, sites, layer=layer)

    def _rescaled_gradient(self, step: int) -> Difference | None:
        """Find a gradient with the same direction but another norm, as a sum for a mean gives."""
        handover, a, b = self.handovers[step], self.old.steps[step - 1], self.new.steps[step - 1]
        gaps = handover.gradients.values()
        distance, norm = (math.hypot(*(each[part] for each in gaps)) for part in (0, 1))
        # The direction changes if one parameter's does, or if parameters are rescaled unevenly.
        within = max(distance**2 - math.hypot(*handover.norm_gaps.values()) ** 2, 0.0)
        uneven = (own - size * distance / (norm or 1.0) for own, size in gaps)
        turned = math.hypot(math.sqrt(within), *uneven)
        rounding = precision.bound(self.ulp) * max(a.grad_norm, b.grad_norm)
        if not (a.grad_norm and turned <= max(_SAME_DIRECTION * distance, rounding) < distance):
            return None
        norms = told_apart(a.grad_norm, b.grad_norm)
        values = (
            f"norm {norms[0]}",
            f"norm {norms[1]}, {figure(b.grad_norm / a.grad_norm, 3)} times that",
        )
        sites = (site_of(*reversed(each.clips), *reversed(each.backwards)) for each in (a, b))
        detail = "the size of the gradient that the optimizer got, and not in its direction"
        return between(step, Cause.GRADIENT, detail, values, sites, layer=self._first_changed(step))

    def _first_changed(self, step: int) -> str | None:
        bound = precision.bound(self.ulp)
        return next((name for name, size in self.layer_gaps(step).items() if size > bound), None)

    def _other_output(self, step: int) -> Difference | None:
        if (layer := self._first_other_layer(step)) is None:
            return None
        sites = (site_of(*side.steps[step - 1].forwards) for side in (self.old, self.new))
        values = (_over("the values", len(job.ranks)) for job in self._jobs)
        detail = "a layer's output for the same rows"
        return between(step, Cause.FORWARD, detail, values, sites, Shown.DIGESTS, layer)

    def _first_other_layer(self, step: int) -> str | None:
        if step != self.old.trace.layers_at:
            return None
        old, new = map(_layer_sums, self._jobs)
        for layer, (values, signed, absolute) in old.items():
            theirs = new.get(layer)
            if layer and theirs is not None and theirs[0] == values:
                apart = max(abs(signed - theirs[1]), abs(absolute - theirs[2]))
                if apart > precision.bound(self.ulp) * absolute:
                    return layer
        return None


def _steps(job: Run, number: int) -> list[Step]:
    return [rank.steps[number - 1] for rank in job.ranks if number <= len(rank.steps)]


def _initial_weights(step: Step) -> Summary:
    return total(backward.weights for backward in step.backwards)


def _rows(steps: Iterable[Step]) -> int:
    return sum(forward.rows for step in steps for forward in fed_forwards(step))


def _over(what: str, ranks: int) -> str:
    return f"{what} in one process" if ranks == 1 else f"{what} over {ranks} ranks"


def _other_rows(number: int, sides: list[list[Step]], tolerance: float) -> Difference | None:
    """Compare the rows of all ranks together. A batch that several ranks share counts once."""
    by_batch = [
        {total(forward.inputs for forward in fed_forwards(step)): step for step in steps}
        for steps in sides
    ]
    a, b = (total(batches) for batches in by_batch)
    rows = [_rows(batches.values()) for batches in by_batch]
    # With the same rows, the number of values depends on how each batch was padded.
    if alike(a, b, tolerance) or (rows[0] == rows[1] and a[1] != b[1]):
        return None
    shown = Shown.DIGESTS if rows[0] == rows[1] else Shown.VALUES
    values = (
        _over(describe(inputs) if shown is Shown.DIGESTS else count(n, "row"), len(steps))
        + ", with the same batch on several ranks" * (len(batches) < len(steps))
        for inputs, n, steps, batches in zip((a, b), rows, sides, by_batch, strict=True)
    )
    detail = "the rows that the ranks train on together"
    return between(number, Cause.BATCH, detail, values, (batch_site(s[0]) for s in sides), shown)


def _layer_sums(job: Run) -> dict[str, tuple[float, ...]]:
    """For each layer, its outputs' count and sums, which do not depend on the order of the rows."""
    sums: dict[str, dict[tuple[float, ...], None]] = defaultdict(dict)
    for rank in job.ranks:
        own: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        for output in rank.trace.layer_outputs:
            own[unwrapped(output.name)].append((math.prod(output.shape), *output.sums))
        for layer, calls in own.items():
            sums[layer][tuple(map(sum, zip(*calls, strict=True)))] = None
    return {layer: tuple(map(sum, zip(*each, strict=True))) for layer, each in sums.items()}


def first_rounding(proof: Proof) -> int | None:
    """The first step in lockstep at which a gradient or an update was not bit-identical."""
    handovers = (
        each for run in (proof.old, proof.new) for r in run.ranks for each in r.trace.handovers
    )
    apart = (
        h.step for h in handovers if any(g[0] for g in (*h.gradients.values(), *h.weights.values()))
    )
    return min(apart, default=None)
