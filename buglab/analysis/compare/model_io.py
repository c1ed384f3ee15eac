"""Whether the two scripts give and take the same tensors at their models' edges.

A refactor may move a softmax from the model into the loss, or a normalisation from the loader into
the model. The first step shows it: the training is the same, and the tensors are not.
"""

import functools

from buglab.analysis.compare.closeness import alike, rounding_of, total
from buglab.analysis.run import Run, by_place


@functools.lru_cache(maxsize=1)  # it is asked for every step
def same_inputs(old: Run, new: Run) -> bool:
    return _alike_at_first(old, new, "inputs")


def same_outputs(old: Run, new: Run) -> bool:
    return _alike_at_first(old, new, "outputs")


def _alike_at_first(old: Run, new: Run, edge: str) -> bool:
    firsts = [[place[0] for place in by_place(run.training)] for run in (old, new)]
    a, b = (
        total(getattr(forward, edge) for forward in side if not forward.step) for side in firsts
    )
    return alike(a, b, rounding_of(firsts[0]))
