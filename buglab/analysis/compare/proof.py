"""What an experiment has shown about two runs whose weights part."""

from dataclasses import dataclass, field

from buglab.analysis.compare.closeness import Tolerance
from buglab.analysis.compare.difference import Difference
from buglab.analysis.run import Run

# Two roundings of one computation are each as far from the truth as a nudged run is, and a single
# nudged run is one draw. So a gap counts only when it is this many times the nudged run's.
MARGIN = 4


@dataclass(frozen=True)
class Tolerances:
    """For each kind of result, the relative gap that rounding explains after a given update."""

    state: Tolerance  # buffers, and copies of the weights
    saved: Tolerance  # the tensors in a checkpoint
    evaluation: Tolerance
    printed: Tolerance


@dataclass
class Proof:
    old: Run  # the runs whose results are to be held to `tolerances`
    new: Run
    tolerances: Tolerances
    difference: Difference | None = None  # in training; the first that is more than rounding
    holds_until: int | None = None  # the last step that it could judge, if that is not the last
    layer_gaps: dict[str, float] = field(default_factory=dict)
    gaps_step: int | None = None
    notes: list[str] = field(default_factory=list)
