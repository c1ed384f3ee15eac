"""The results of a comparison, and how those of a job's ranks are combined into one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import NamedTuple

from buglab.analysis.run import Run
from buglab.comparison.precision import Tolerance
from buglab.trace.events import Event
from buglab.trace.sites import Site, innermost

NOTHING = "nothing"  # the value of an output that a run lacks
# A gap counts only when it is this many times that of a run with nudged (slightly perturbed)
# weights. Both compared runs have rounding errors, and one nudged run is only one random sample.
MARGIN = 4


class Cause(StrEnum):
    """What differs. Within a step, each can cause those listed after it. Values are public."""

    INITIAL_WEIGHTS = "initial weights"
    BATCH = "batch"
    RNG = "RNG"
    MODE = "mode"
    FORWARD = "forward"
    GRADIENT = "gradient"
    LR = "LR"
    UPDATE = "update"
    STATE = "state"  # a buffer, or a module that no optimizer holds
    EVALUATION = "evaluation"
    CHECKPOINT = "checkpoint"
    PRINTED = "printed metric"
    MEMORY = "memory"
    FINDING = "finding"
    CRASH = "crash"
    # Only the lab looks for these.
    REPEATABILITY = "repeatability"
    HOST_SYNCS = "host syncs"
    MAIN_PROCESS_BATCHES = "main-process batches"


class Ignored(StrEnum):
    """A kind of difference that the user says does not count. Values are public."""

    AUTOCAST = "autocast"
    PRINTED = "printed"
    CHECKPOINT = "checkpoint"
    MEMORY = "memory"


class Shown(StrEnum):
    """What a difference's `old` and `new` are, for the sentence that quotes them."""

    VALUES = "values"
    DIGESTS = "digests"  # hashes, which prove a change but are not worth quoting
    MODES = "modes"


@dataclass(frozen=True)
class Difference:
    step: int  # the update that differs, or the last one before what differs
    cause: Cause
    detail: str  # the quantity that `old` and `new` are values of
    old: str
    new: str
    old_site: Site | None = None
    new_site: Site | None = None
    shown: Shown = Shown.VALUES
    layer: str | None = None  # as in `named_modules()`
    parameter: str | None = None  # as in `named_parameters()`
    ranks: tuple[int, ...] = ()  # the ranks that show it, in a distributed job

    @property
    def order(self) -> tuple[int, int]:
        # An unused graph often belongs to the next step, whose backward pass is missing.
        return self.step + (self.cause == Cause.MEMORY), list(Cause).index(self.cause)


class Mismatch(NamedTuple):
    """An output of OLD that NEW lacks or has changed. `key` identifies the output across runs."""

    key: str
    difference: Difference
    is_sure: bool = True  # false where the two sides have no value that could be compared
    is_setting: bool = False  # it only repeats the configuration, which may change
    is_discrete: bool = False  # such as a label or an image, which rounding could flip
    is_unread: bool = False  # a whole file that could be compared only by its bytes
    name: str = ""  # what a note calls it, if not the difference's detail


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)  # the first of each kind, in order
    rounding_from: int | None = None
    uncompared: list[str] = field(default_factory=list)
    # OLD's results that could not be compared. With any, the runs cannot be called the same.
    unverified: list[str] = field(default_factory=list)
    steps: int = 0
    evaluations: int = 0
    weights_identical: bool = True
    # By layer, in the model's order: the relative gap between the two gradients at `gaps_step`.
    layer_gaps: dict[str, float] = field(default_factory=dict)
    gaps_step: int | None = None
    undecided_after: int | None = None  # after this step, a change could hide in rounding

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None


def between(
    step: int,
    cause: Cause,
    detail: str,
    values: Iterable[str],
    sites: Iterable[Site | None],
    shown: Shown = Shown.VALUES,
    layer: str | None = None,
) -> Difference:
    """Build a difference from a pair of values and a pair of sites, each old and then new."""
    (old, new), (old_site, new_site) = values, sites
    return Difference(step, cause, detail, old, new, old_site, new_site, shown, layer)


def site_of(*events: Event | None) -> Site | None:
    """The user's line of the first event that is not None."""
    return next((innermost(event.stack) for event in events if event is not None), None)


@dataclass(frozen=True)
class Tolerances:
    """For each kind of result, the relative gap that rounding explains after a given update."""

    state: Tolerance  # buffers, and copies of the weights
    evaluation: Tolerance
    printed: Tolerance


@dataclass
class Proof:
    """What an experiment showed about two runs whose weights diverge: rounding, or a change."""

    old: Run  # the runs whose results are compared within `tolerances`
    new: Run
    tolerances: Tolerances
    difference: Difference | None = None  # in training; the first that is more than rounding
    holds_until: int | None = None  # the last step judged, if it could not judge them all
    layer_gaps: dict[str, float] = field(default_factory=dict)
    gaps_step: int | None = None
    notes: list[str] = field(default_factory=list)


def proof_of_ranks(old: Run, new: Run, by_rank: Sequence[Proof]) -> Proof:
    """Combine the ranks' proofs. Ranks exchange results, so the widest tolerance applies to all."""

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


def rank_pairs(old: Run, new: Run) -> Iterator[tuple[Run, Run]]:
    """Pair rank k with rank k. If the sizes differ, pair each rank with the smaller job's first."""
    if len(old.ranks) == len(new.ranks):
        return zip(old.ranks, new.ranks, strict=True)
    if len(old.ranks) < len(new.ranks):
        return ((old, rank) for rank in new.ranks)
    return ((rank, new) for rank in old.ranks)


def earliest(by_rank: Iterable[Difference | None]) -> Difference | None:
    """The first difference by step and cause, so the faulty rank comes before those it affects."""
    each = list(by_rank)
    first = min(filter(None, each), key=lambda found: found.order, default=None)
    if first is None or len(each) == 1:
        return first
    ranks = (rank for rank, found in enumerate(each) if found and found.order == first.order)
    return replace(first, ranks=tuple(ranks))


def on_any_rank(
    find: Callable[[Run, Run], Difference | None], old: Run, new: Run
) -> Difference | None:
    return earliest(find(a, b) for a, b in rank_pairs(old, new))


def is_sharded(run: Run) -> bool:
    return any(not shard.is_whole for rank in run.ranks for _, shard in rank.trace.shards)


def are_laid_out_alike(old: Run, new: Run) -> bool:
    """Whether both runs shard their weights in the same way, so that their sketches compare."""
    layouts = [
        [{shard for _, shard in rank.trace.shards if not shard.is_whole} for rank in run.ranks]
        for run in (old, new)
    ]
    return layouts[0] == layouts[1]


def has_whole_replicas(run: Run) -> bool:
    """Whether every rank had all the weights, and the same ones, at every update."""
    weights = {tuple((u.digest, u.sketch) for s in r.steps for u in s.updates) for r in run.ranks}
    return len(weights) == 1 and not is_sharded(run)
