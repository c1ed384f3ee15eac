"""The precision in which a run computes, and the size of its rounding."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from buglab.analysis.run import Run
from buglab.trace.events import TF32, Forward

FLOAT32 = 2.0**-23
_LAST_PLACE = {"bfloat16": 2.0**-7, "float16": 2.0**-10, TF32: 2.0**-10}


def last_place(dtypes: Iterable[str]) -> float:
    """One unit in the last place of the coarsest type, relative. Never finer than float32's."""
    return max((_LAST_PLACE.get(dtype, FLOAT32) for dtype in dtypes), default=FLOAT32)


def weights_place(run: Run) -> float:
    trained = (cohort for rank in run.trace.ranks for cohort in rank.cohorts_in(rank.moved))
    return last_place(dtype for cohort in trained for dtype in cohort.dtypes)


def forwards_place(forwards: Iterable[Forward]) -> float:
    return last_place({dtype for f in forwards for dtype in (f.autocast, *f.dtypes)})


def training_place(run: Run) -> float:
    return max(weights_place(run), *(forwards_place(rank.training) for rank in run.ranks))


def bound(place: float) -> float:
    """The relative gap that needs no experiment to pass for rounding.

    Errors of float32 add up along a sum. Narrower types are summed in float32, and rounded once.
    """
    return max(128 * FLOAT32, 2 * place)


def nudge(place: float, float32_places: int) -> float:
    """How far to nudge weights: half a narrow type's last place, or so many of float32's."""
    return place / 2 if place > FLOAT32 else float32_places * FLOAT32


def uses_tf32(run: Run) -> bool:
    return any(TF32 in forward.dtypes for rank in run.ranks for forward in rank.of(Forward))


def under_tf32_alike(old: Run, new: Run) -> tuple[Run, Run]:
    """If one run may have computed in TF32, judge both in it."""
    if uses_tf32(old) == uses_tf32(new):
        return old, new

    def relabelled(run: Run) -> Run:
        return _with_forwards(run, lambda _, f: replace(f, dtypes=(*f.dtypes, TF32)))

    return (old, relabelled(new)) if uses_tf32(old) else (relabelled(old), new)


def under_one_autocast(old: Run, new: Run) -> tuple[Run, Run]:
    """Relabel both runs' training, and their other passes, with the coarser side's autocast."""
    coarsest = {True: "", False: ""}
    for run in (*old.ranks, *new.ranks):
        for forward in run.of(Forward):
            trains = id(forward) in run.training_ids
            if last_place([forward.autocast]) > last_place([coarsest[trains]]):
                coarsest[trains] = forward.autocast

    def relabelled(rank: Run, forward: Forward) -> Forward:
        return replace(forward, autocast=coarsest[id(forward) in rank.training_ids])

    return _with_forwards(old, relabelled), _with_forwards(new, relabelled)


def _with_forwards(run: Run, change: Callable[[Run, Forward], Forward]) -> Run:
    events = [change(run, e) if isinstance(e, Forward) else e for e in run.trace.events]
    peers = [_with_forwards(peer, change).trace for peer in run.ranks[1:]]
    return Run(replace(run.trace, events=events, peers=peers))
