"""What a job's ranks did, and what about them went unexamined. Field names are keys of the JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from buglab.analysis.rank_pairs import pairs_of
from buglab.analysis.replicas import partings, replica_distance, replicated
from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.trace.events import InputRows
from buglab.trace.ranks import Collective, Standing


@dataclass(frozen=True)
class RanksOverview:
    world_size: int
    updates: tuple[int, ...]  # on each rank
    rows_trained: tuple[int, ...]
    collectives: dict[str, int]  # that rank 0 made, by kind
    # Rank 0's trained parameters: those compared with another rank's, those sharded, and the rest.
    replicated: int
    sharded: int
    uncompared: int
    parted_at: int | None  # the first update after which replicas differed
    exchange_weights: bool  # they are then brought together, as in local SGD
    distance: float | None  # at the end, as a share of the weights' norm


def ranks_overview(job: Run) -> RanksOverview | None:
    if len(job.ranks) < 2:
        return None
    own = [pair for pair in pairs_of(job) if pair.ranks[0] == 0]
    compared = len({id(ours) for pair in own for ours, _ in replicated(pair)})
    sharded = sum(history.standing is Standing.SHARDED for history in job.trace.histories)
    parted = list(partings(job))
    return RanksOverview(
        world_size=len(job.ranks),
        updates=tuple(rank.trace.steps for rank in job.ranks),
        rows_trained=tuple(map(_rows_trained, job.ranks)),
        collectives=dict(Counter(each.kind.value for each in job.of(Collective)).most_common()),
        replicated=compared,
        sharded=sharded,
        uncompared=len(job.trace.histories) - compared - sharded,
        parted_at=min((each.step for each in parted), default=None),
        exchange_weights=bool(parted) and all(each.is_mended for each in parted),
        distance=next((distance for _, distance in reversed(replica_distance(job))), None),
    )


def _rows_trained(run: Run) -> int:
    """Layers that are called one after another see the same rows, so the first layer counts."""
    return sum(each.rows for each in run.training if each.params == run.training[0].params)


def rank_lines(ranks: RanksOverview) -> Iterator[tuple[str, str]]:
    """Each line's label and text."""

    def of_each(numbers: tuple[int, ...], noun: str) -> str:
        if len(set(numbers)) == 1:
            return f"{count(numbers[0], noun)} each"
        return f"{' / '.join(f'{number:,}' for number in numbers)} {noun}s"

    work = f"{of_each(ranks.updates, 'update')} and {of_each(ranks.rows_trained, 'training row')}"
    yield "ranks", f"{ranks.world_size}, with {work}"
    yield "replicas", _replicas(ranks)
    made = ", ".join(f"{times:,} {kind}" for kind, times in ranks.collectives.items())
    yield "collectives", f"{made or 'none'} (this line and those below are rank 0's)"


def _replicas(ranks: RanksOverview) -> str:
    sharded = f"; {count(ranks.sharded, 'parameter')} sharded" if ranks.sharded else ""
    compared = count(ranks.replicated, "parameter")
    if not ranks.replicated:
        return f"none{sharded}"
    if ranks.parted_at is None:
        return f"{compared}, equal on the ranks at every update compared{sharded}"
    text = f"{compared}, which part at update {ranks.parted_at:,}"
    if ranks.distance is not None:
        text += f" and are about {figure(100 * ranks.distance, 2)}% apart after the last"
    return text + ("; the ranks exchange weights" if ranks.exchange_weights else "") + sharded


def unexamined_across_ranks(job: Run) -> Iterator[str]:
    if (ranks := ranks_overview(job)) is None:
        return
    if ranks.uncompared:
        yield (
            f"{count(ranks.uncompared, 'parameter')} of rank 0 were not compared with another "
            "rank's, because nothing showed that they are replicas"
        )
    if not any(pair.is_data_parallel for pair in pairs_of(job)):
        yield (
            "the ranks' data, noise and metrics were not compared, because the ranks were not "
            "seen to average what they learn"
        )
    elif not job.of(InputRows):
        yield "the ranks' rows were not compared, because no module was given a tensor of rows"
