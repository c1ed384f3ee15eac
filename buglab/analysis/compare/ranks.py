"""Comparing two jobs rank by rank. A job of one process is the case of one rank."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from buglab.analysis.compare.difference import Difference
from buglab.analysis.run import Run


def rank_pairs(old: Run, new: Run) -> Iterator[tuple[Run, Run]]:
    """Each rank with its counterpart. Where there are more on one side, with the other's first."""
    if len(old.ranks) == len(new.ranks):
        return zip(old.ranks, new.ranks, strict=True)
    if len(old.ranks) < len(new.ranks):
        return ((old, rank) for rank in new.ranks)
    return ((rank, new) for rank in old.ranks)


def earliest(by_rank: Iterable[Difference | None]) -> Difference | None:
    """The first in step and causal order, so that the rank at fault comes before those it upset."""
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
    """Whether each rank holds the same parts of the weights in both, as sketches require."""
    layouts = [
        [{shard for _, shard in rank.trace.shards if not shard.is_whole} for rank in run.ranks]
        for run in (old, new)
    ]
    return layouts[0] == layouts[1]


def has_whole_replicas(run: Run) -> bool:
    """Whether every rank had all the weights, and the same ones, at every update."""
    weights = {tuple((u.digest, u.sketch) for s in r.steps for u in s.updates) for r in run.ranks}
    return len(weights) == 1 and not is_sharded(run)
