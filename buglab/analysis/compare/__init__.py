"""Whether two runs trained alike, and if not, where they part."""

from collections.abc import Collection

from buglab.analysis.compare import precision
from buglab.analysis.compare.checkpoints import (
    by_who_saves,
    checkpoint_difference,
    noisy_scalars,
    writers_difference,
)
from buglab.analysis.compare.closeness import SAME_WEIGHTS, Tolerance
from buglab.analysis.compare.difference import (
    Cause,
    Comparison,
    Difference,
    Ignored,
    Shown,
    between,
    site_of,
)
from buglab.analysis.compare.evaluations import evaluation_difference
from buglab.analysis.compare.first_step import (
    first_parting,
    judge_ranks,
    order_difference,
    setup_difference,
)
from buglab.analysis.compare.memory import memory_difference
from buglab.analysis.compare.parallel import first_rounding
from buglab.analysis.compare.parallel_results import results_across_sizes
from buglab.analysis.compare.printed import noisy_numbers, printed_difference
from buglab.analysis.compare.proof import Proof
from buglab.analysis.compare.ranks import earliest, on_any_rank, rank_pairs
from buglab.analysis.compare.state import saved_difference, state_difference, unmatched_state
from buglab.analysis.run import Run
from buglab.trace.events import Forward, Update

__all__ = ["Cause", "Comparison", "Difference", "Ignored", "Shown", "compare", "noisy_lines"]


def compare(
    old: Run,
    new: Run,
    *,
    exact: bool = False,
    noisy: Collection[str] = (),
    proof: Proof | None = None,
    ignore: Collection[Ignored] = (),
) -> Comparison:
    """Compare two runs rank by rank, and hold what follows the parting of their weights to `proof`.

    With neither `exact` nor a `proof`, a parting that looks like rounding is left `undecided`.
    """
    result = Comparison(
        steps=min(old.trace.steps, new.trace.steps), evaluations=len(new.evaluations)
    )
    if len(old.ranks) != len(new.ranks):
        return _across_sizes(old, new, result, proof, ignore, noisy)
    parting = first_parting(old, new)
    memory = None if Ignored.MEMORY in ignore else on_any_rank(memory_difference, old, new)
    training, comparable_until = None, result.steps
    if parting is not None:
        result.weights_identical = False
        if proof is None:
            training, comparable_until = _unproven(old, new, parting, exact, result), parting - 1
        else:
            training, old, new = proof.difference, proof.old, proof.new
            result.layer_gaps, result.gaps_step = proof.layer_gaps, proof.gaps_step
            result.undecided_after = proof.holds_until
            steps = min(old.trace.steps, new.trace.steps)
            comparable_until = steps if training is None else training.step - 1
        if training is None or training.step > parting:
            result.rounding_from = parting
    training = training or _length_difference(old, new, result)

    def within(after_parting: Tolerance | None, least: float = 0.0) -> Tolerance:
        def tolerance_at(step: int) -> float | None:
            if step > comparable_until:
                return None
            if parting is not None and step >= parting and after_parting is not None:
                return after_parting(step)
            return 0.0 if exact else max(SAME_WEIGHTS, least)

        return tolerance_at

    proven = proof and proof.tolerances
    evaluation_at = within(proven.evaluation if proven else None)
    state_at = within(proven.state if proven else None)
    narrow = precision.forwards_place(old.of(Forward)) if Ignored.AUTOCAST in ignore else 0.0
    found = [
        training,
        memory,
        on_any_rank(lambda a, b: state_difference(a, b, state_at), old, new),
        evaluation_difference(old, new, evaluation_at),
    ]
    if Ignored.PRINTED not in ignore:
        printed_at = within(proven.printed if proven else None, precision.bound(narrow))
        found.append(
            on_any_rank(lambda a, b: printed_difference(a, b, printed_at, noisy), old, new)
        )
    if Ignored.CHECKPOINT not in ignore and training is None and _equally_capped(old, new):
        saved_at = within(proven.saved if proven else None)
        saved = (
            checkpoint_difference(a, b, evaluation_at, noisy) or saved_difference(a, b, saved_at)
            for a, b in by_who_saves(old, new)
        )
        found.append(writers_difference(old, new) or earliest(saved))
    return _concluded(old, new, result, found)


def _across_sizes(
    old: Run,
    new: Run,
    result: Comparison,
    proof: Proof | None,
    ignore: Collection[Ignored],
    noisy: Collection[str],
) -> Comparison:
    """No digest of a job says anything of one of another size, so all rests on the proof."""
    result.weights_identical = False
    if proof is None:
        sizes = (str(len(run.ranks)) for run in (old, new))
        resized = between(1, Cause.UPDATE, "the number of ranks", sizes, (None, None))
        return _concluded(old, new, result, [_length_difference(old, new, result) or resized])
    result.layer_gaps, result.gaps_step = proof.layer_gaps, proof.gaps_step
    if training := proof.difference or _length_difference(old, new, result):
        return _concluded(old, new, result, [training])
    result.rounding_from = first_rounding(proof)
    found = results_across_sizes(proof, result, ignore, noisy)
    return _concluded(proof.old, proof.new, result, found)


def _concluded(
    old: Run, new: Run, result: Comparison, found: list[Difference | None]
) -> Comparison:
    result.differences = sorted(filter(None, found), key=lambda difference: difference.order)
    unmatched = (name for a, b in rank_pairs(old, new) for name in unmatched_state(a, b))
    if result.same and (names := list(dict.fromkeys(unmatched))):
        more = f" and {len(names) - 3:,} more" * (len(names) > 3)
        result.uncompared.append(f"{', '.join(names[:3])}{more}, which one side's trace lacks")
    return result


def _unproven(
    old: Run, new: Run, parting: int, exact: bool, result: Comparison
) -> Difference | None:
    """Judge the step at which the weights part, and after it what does not depend on them."""
    if found := judge_ranks(old, new, parting, exact):
        return found
    result.undecided_after = parting - 1

    def later(a: Run, b: Run) -> Difference | None:
        for step in range(parting + 1, min(a.trace.steps, b.trace.steps) + 1):
            found = setup_difference(a, b, step, with_rates=not a.follows_a_metric)
            if found := found or order_difference(a, b, step):
                return found
        return None

    return on_any_rank(later, old, new)


def noisy_lines(run: Run, rerun: Run) -> set[str]:
    pairs = rank_pairs(run, rerun)
    return {key for a, b in pairs for key in noisy_numbers(a, b) | noisy_scalars(a, b)}


def _equally_capped(old: Run, new: Run) -> bool:
    return old.trace.steps == new.trace.steps or (old.ran_to_its_end and new.ran_to_its_end)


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
