"""The norms of sharded gradients, which no rank can know by itself without a collective."""

import math
from collections import Counter

from buglab.trace.events import Backward, Clear, Clip, Event, Update
from buglab.trace.model import Trace

_NORMS: dict[type, tuple[str, ...]] = {
    Backward: ("norm", "held_norm"),
    Clear: ("norm",),
    Clip: ("before", "after"),
    Update: ("grad_norm",),
}
_Place = tuple[type, int, int]  # an event's kind, its step, and its number among those


def make_norms_whole(job: Trace) -> None:
    """Replace each rank's share of a gradient's norm by the norm of the whole gradient."""
    for mesh in {rank.norms_shared_by for rank in job.ranks} - {()}:
        sharing = [rank for rank in job.ranks if rank.norms_shared_by == mesh]
        by_rank = [_by_place(rank) for rank in sharing]
        for place in {place for events in by_rank for place in events}:
            alike = [events[place] for events in by_rank if place in events]
            for name in _NORMS[place[0]]:
                # The share of a rank that made no such call is taken to be like the others'.
                whole = math.hypot(*(getattr(event, name) for event in alike))
                whole *= math.sqrt(len(mesh) / len(alike))
                for event in alike:
                    setattr(event, name, whole)
        for rank in sharing:
            rank.norms_shared_by = ()


def _by_place(rank: Trace) -> dict[_Place, Event]:
    seen: Counter[tuple[type, int]] = Counter()
    found = {}
    for event in rank.events:
        if (kind := type(event)) in _NORMS:
            seen[kind, event.step] += 1
            found[kind, event.step, seen[kind, event.step]] = event
    return found
