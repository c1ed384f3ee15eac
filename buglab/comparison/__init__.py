"""Compare two runs: whether they trained the same, and if not, where they first diverge."""

import math
from collections.abc import Collection

from buglab.analysis.experiments import BLIND_SPOTS
from buglab.analysis.leaks import (
    first_leaking_update,
    likely_holder,
    most_kept_steps,
    needless_graphs,
)
from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.comparison.difference import (
    Cause,
    Comparison,
    Difference,
    Ignored,
    Proof,
    Shown,
    between,
    on_any_rank,
    rank_pairs,
    site_of,
)
from buglab.comparison.evaluations import (
    count_compared,
    evaluation_difference,
    pooled_evaluation_difference,
)
from buglab.comparison.first_step import (
    first_divergence,
    judge_ranks,
    order_difference,
    setup_difference,
)
from buglab.comparison.layers import state_difference, unmatched_state
from buglab.comparison.outputs import Outputs
from buglab.comparison.parallel import first_rounding
from buglab.comparison.precision import (
    SAME_WEIGHTS,
    Tolerance,
    bound,
    forwards_ulp,
    has_nan_weights,
)
from buglab.trace.events import Forward, Update

__all__ = ["Cause", "Comparison", "Difference", "Ignored", "Shown", "compare", "why_unfit"]


def compare(
    old: Run,
    new: Run,
    *,
    exact: bool = False,
    noisy: Collection[str] = (),
    steady: Collection[str] = (),
    proof: Proof | None = None,
    ignore: Collection[Ignored] = (),
) -> Comparison:
    """Compare two runs rank by rank. Once their weights diverge, `proof` gives the tolerances.

    With neither `exact` nor a `proof`, a divergence that looks like rounding is left undecided.
    Every output of OLD counts, except the `noisy` and `steady` ones that `outputs.variation` found.
    """
    result = Comparison(
        steps=min(old.trace.steps, new.trace.steps), evaluations=len(new.evaluations)
    )
    outputs = Outputs(old, noisy, steady, ignore)
    if len(old.ranks) != len(new.ranks):
        return _compare_world_sizes(old, new, result, proof, outputs)
    diverges_at = first_divergence(old, new)
    memory = None if Ignored.MEMORY in ignore else on_any_rank(memory_difference, old, new)
    training, comparable_until = None, result.steps
    if diverges_at is not None:
        result.weights_identical = False
        if proof is None:
            training, comparable_until = (
                _difference_without_proof(old, new, diverges_at, exact, result),
                diverges_at - 1,
            )
        else:
            training, old, new = proof.difference, proof.old, proof.new
            result.layer_gaps, result.gaps_step = proof.layer_gaps, proof.gaps_step
            result.undecided_after = proof.holds_until
            steps = min(old.trace.steps, new.trace.steps)
            comparable_until = steps if training is None else training.step - 1
        if training is None or training.step > diverges_at:
            result.rounding_from = diverges_at
    training = training or _length_difference(old, new, result)

    def within(after_divergence: Tolerance | None, least: float = 0.0) -> Tolerance:
        def tolerance_at(step: int) -> float | None:
            if step > comparable_until:
                return None
            if diverges_at is not None and step >= diverges_at and after_divergence is not None:
                return after_divergence(step)
            return 0.0 if exact else max(SAME_WEIGHTS, least)

        return tolerance_at

    proven = proof and proof.tolerances
    evaluation_at = within(proven.evaluation if proven else None)
    state_at = within(proven.state if proven else None)
    narrow = forwards_ulp(old.of(Forward)) if Ignored.AUTOCAST in ignore else 0.0
    found = [
        training,
        memory,
        on_any_rank(lambda a, b: state_difference(a, b, state_at), old, new),
        evaluation_difference(old, new, evaluation_at),
    ]
    printed_at = within(proven.printed if proven else None, bound(narrow))

    def array_at(step: int) -> float | None:  # a file may hold weights, or a model's outputs
        return state_at(step) and max(state_at(step) or 0, evaluation_at(step) or 0)

    if training is None:
        count_compared(old, new, (), result, ignore)
    found += outputs.differences(old, new, (printed_at, array_at), result, are_alike=not training)
    return _concluded(old, new, result, found)


def _compare_world_sizes(
    old: Run,
    new: Run,
    result: Comparison,
    proof: Proof | None,
    outputs: Outputs,
) -> Comparison:
    """Compare jobs with different numbers of ranks. Digests cannot match, so `proof` decides."""
    result.weights_identical = False
    if proof is None:
        sizes = (str(len(run.ranks)) for run in (old, new))
        resized = between(1, Cause.UPDATE, "the number of ranks", sizes, (None, None))
        return _concluded(old, new, result, [_length_difference(old, new, result) or resized])
    result.layer_gaps, result.gaps_step = proof.layer_gaps, proof.gaps_step
    if training := proof.difference or _length_difference(old, new, result):
        return _concluded(old, new, result, [training])
    result.rounding_from = first_rounding(proof)
    old, new, within = proof.old, proof.new, proof.tolerances
    found = [
        None if Ignored.MEMORY in outputs.ignore else on_any_rank(memory_difference, old, new),
        on_any_rank(lambda a, b: state_difference(a, b, within.state), old, new),
        pooled_evaluation_difference(old, new, within.evaluation, result, outputs.ignore),
        *outputs.differences(old, new, (within.printed, within.evaluation), result),
    ]
    return _concluded(old, new, result, found)


def _concluded(
    old: Run, new: Run, result: Comparison, found: list[Difference | None]
) -> Comparison:
    result.differences = sorted(filter(None, found), key=lambda difference: difference.order)
    unmatched = (name for a, b in rank_pairs(old, new) for name in unmatched_state(a, b))
    if result.same and (names := list(unmatched)):
        result.uncompared.append(f"{some_of(names, 3)}, which only one of the runs recorded")
    return result


def _difference_without_proof(
    old: Run, new: Run, diverges_at: int, exact: bool, result: Comparison
) -> Difference | None:
    """Judge the step where the weights diverge, and after it only what does not depend on them."""
    if found := judge_ranks(old, new, diverges_at, exact):
        return found
    result.undecided_after = diverges_at - 1

    def later(a: Run, b: Run) -> Difference | None:
        for step in range(diverges_at + 1, min(a.trace.steps, b.trace.steps) + 1):
            found = setup_difference(a, b, step, with_rates=not a.follows_a_metric)
            if found := found or order_difference(a, b, step):
                return found
        return None

    return on_any_rank(later, old, new)


def _length_difference(old: Run, new: Run, result: Comparison) -> Difference | None:
    found = on_any_rank(lambda a, b: _length_on_rank(a, b, result.uncompared), old, new)
    result.uncompared[:] = dict.fromkeys(result.uncompared)
    return found


def _length_on_rank(old: Run, new: Run, uncompared: list[str]) -> Difference | None:
    if old.trace.steps == new.trace.steps or len(old.of(Update)) == len(new.of(Update)):
        return None
    shorter = min(old, new, key=lambda run: run.trace.steps)
    if not shorter.ran_to_its_end and shorter.trace.steps == shorter.trace.setup.max_steps:
        uncompared.append(f"updates after {shorter.trace.steps:,}, where one run was stopped")
        return None
    counts = [f"{r.trace.steps:,}{'' if r.ran_to_its_end else ' or more'}" for r in (old, new)]
    sites = [site_of(*run.of(Update)[-1:]) for run in (old, new)]
    return between(shorter.trace.steps + 1, Cause.UPDATE, "the number of updates", counts, sites)


def memory_difference(old: Run, new: Run) -> Difference | None:
    """Whether NEW keeps or builds more autograd graphs. Unlike bytes, their counts are exact."""
    found = []
    leak = first_leaking_update(new)
    kept = most_kept_steps(old), most_kept_steps(new)
    if leak is not None and (first_leaking_update(old) is None or kept[1] > 2 * kept[0]):
        site = site_of(likely_holder(new, leak))
        detail = "the number of earlier steps whose graphs stay alive"
        found.append(
            Difference(leak.step, Cause.MEMORY, detail, f"{kept[0]:,}", f"{kept[1]:,}", None, site)
        )

    graphs = needless_graphs(old), needless_graphs(new)
    rows = [sum(forward.rows or 1 for forward in side) for side in graphs]
    without = [
        sum(f.rows or 1 for evaluation in run.evaluations for f in evaluation.forwards) - with_graph
        for run, with_graph in zip((old, new), rows, strict=True)
    ]
    # If OLD built such graphs too, evaluating more often is no new fault.
    if graphs[1] and (not graphs[0] or (rows[1] > rows[0] and without[1] < without[0])):
        detail = "the number of evaluation passes that build a graph"
        old_site = site_of(*(evaluation.forwards[0] for evaluation in old.evaluations))
        counts = (f"{len(side):,}" for side in graphs)
        first = graphs[1][0]
        found.append(between(first.step, Cause.MEMORY, detail, counts, (old_site, site_of(first))))
    return min(found, key=lambda difference: difference.step, default=None)


def why_unfit(run: Run) -> str | None:
    """Why finding no difference from this run would prove nothing. None if it would."""
    return next(filter(None, map(_why_unfit, run.ranks)), None)


def _why_unfit(run: Run) -> str | None:
    for spot in run.trace.blind_spots:
        return f"it {BLIND_SPOTS[spot]}"
    for step in run.steps:
        if has_nan_weights(step) or (
            math.isnan(step.grad_norm) and not step.skipped and _ends_with_nan_gradient(run)
        ):
            return f"it computes NaN from update {step.number:,} on, and NaNs hide any difference"
    return None


def _ends_with_nan_gradient(run: Run) -> bool:
    """The sketch samples the weights and can miss a NaN, which the last gradient then shows."""
    return math.isnan(run.steps[-1].grad_norm) and not run.steps[-1].skipped
