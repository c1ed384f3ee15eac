"""What an experiment has shown about two runs whose weights part."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from buglab.analysis.compare.closeness import Tolerance
from buglab.analysis.compare.difference import Difference
from buglab.analysis.compare.ranks import earliest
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


def proof_of_ranks(old: Run, new: Run, by_rank: Sequence[Proof]) -> Proof:
    """Join the ranks' proofs. Ranks hand each other results, so the widest tolerance holds."""

    def widest(kind: str) -> Tolerance:
        each: list[Tolerance] = [getattr(proof.tolerances, kind) for proof in by_rank]
        return lambda step: max(tolerance(step) or 0.0 for tolerance in each)

    first = earliest(proof.difference for proof in by_rank)
    return replace(
        by_rank[first.ranks[0] if first and first.ranks else 0],
        old=old,
        new=new,
        tolerances=Tolerances(*(widest(kind.name) for kind in fields(Tolerances))),
        difference=first,
        holds_until=min(
            (p.holds_until for p in by_rank if p.holds_until is not None), default=None
        ),
    )
