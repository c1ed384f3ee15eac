"""Which parameters the ranks each hold a copy of, and whether the copies stay equal."""

from buglab.analysis.compare.closeness import weight_distance
from buglab.analysis.run import Run


def replica_distance(run: Run) -> list[tuple[int, float]]:
    """For each update, how far the furthest rank's weights are from rank 0's, as a share of those.

    It is estimated from the sketches, and is empty where the ranks do not hold the same model.
    """
    if len(run.ranks) < 2:
        return []
    distances = []
    for first, *others in zip(*(rank.steps for rank in run.ranks), strict=False):
        gap, norm = max(weight_distance(first, other) for other in others)
        distances.append((first.number, gap / norm if norm else gap))
    return distances
