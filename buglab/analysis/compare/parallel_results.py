"""What jobs of different sizes evaluate, hold, save and print, once they are shown to train alike.

A result that may be one rank's share of the whole proves nothing either way, and is only named.
"""

from collections.abc import Collection

from buglab.analysis.compare.checkpoints import checkpoint_difference, saves_anything
from buglab.analysis.compare.difference import Comparison, Difference, Ignored
from buglab.analysis.compare.evaluations import pooled_evaluation_difference
from buglab.analysis.compare.memory import memory_difference
from buglab.analysis.compare.printed import differing_numbers, line_difference
from buglab.analysis.compare.proof import Proof
from buglab.analysis.compare.ranks import earliest, on_any_rank, rank_pairs
from buglab.analysis.compare.state import saved_difference, saved_gaps, state_difference
from buglab.analysis.run import Run
from buglab.analysis.wording import some_of
from buglab.trace.events import Checkpoint, SavedArray


def results_across_sizes(
    proof: Proof, result: Comparison, ignore: Collection[Ignored], noisy: Collection[str]
) -> list[Difference | None]:
    """Adds what it leaves out to `result.uncompared`."""
    old, new, tolerances = proof.old, proof.new, proof.tolerances
    found = [
        on_any_rank(lambda a, b: state_difference(a, b, tolerances.state), old, new),
        pooled_evaluation_difference(old, new, tolerances.evaluation, result),
    ]
    if Ignored.MEMORY not in ignore:
        found.append(on_any_rank(memory_difference, old, new))
    if Ignored.CHECKPOINT not in ignore:
        found.append(_saved_difference(proof, noisy, result.uncompared))
    if Ignored.PRINTED not in ignore:
        found.append(_printed_difference(proof, noisy, result.uncompared))
    return found


def _saved_difference(
    proof: Proof, noisy: Collection[str], uncompared: list[str]
) -> Difference | None:
    old, new, tolerance_at = proof.old, proof.new, proof.tolerances.saved
    saver = next(filter(saves_anything, old.ranks), None)
    if saver and new.ran_to_its_end and not any(map(saves_anything, new.ranks)):
        return checkpoint_difference(saver, new, tolerance_at, noisy)
    if names := _files_left_out(old, new):
        uncompared.append(f"what is saved in {some_of(sorted(names))}")
    return on_any_rank(lambda a, b: saved_difference(a, b, tolerance_at), old, new)


def _files_left_out(old: Run, new: Run) -> set[str]:
    saves = (event for event in old.of_all_ranks(Checkpoint) if event.action == "save")
    names = {event.name or "memory" for event in saves}
    names |= {array.name for array in old.of_all_ranks(SavedArray)}
    compared = (each for pair in rank_pairs(old, new) for each in saved_gaps(*pair))
    # A number beside the tensors, such as the best loss, may be one rank's own.
    return names - {own.name for own, a, b, _ in compared if a.scalars == b.scalars}


def _printed_difference(
    proof: Proof, noisy: Collection[str], uncompared: list[str]
) -> Difference | None:
    """A fraction that every rank prints alike after an update is no rank's own, and so counts."""
    by_rank = [
        differing_numbers(a, b, proof.tolerances.printed, noisy)
        for a, b in rank_pairs(proof.old, proof.new)
    ]
    fractions = [
        {
            (a.step, column, a.numbers[column], b.numbers[column]): line_difference(a, b)
            for a, b, column in differing
            if a.step and "." in a.numbers[column]
        }
        for differing in by_rank
    ]
    if shared := [key for key in fractions[0] if all(key in others for others in fractions)]:
        return earliest(each[shared[0]] for each in fractions)
    if lines := next(filter(None, by_rank), None):
        pairs = (f'"{a.text}" and "{b.text}"' for a, b, _ in lines)
        uncompared.append(f"printed numbers that may be a rank's own: {some_of(pairs)}")
    return None
