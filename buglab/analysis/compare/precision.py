"""How large a run's rounding errors are, and whether two values differ by more than that."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from buglab.analysis.run import Run, Step
from buglab.trace.events import TF32, Forward, Summary

FLOAT32 = 2.0**-23
_LAST_PLACE = {"bfloat16": 2.0**-7, "float16": 2.0**-10, TF32: 2.0**-10}
# Relative: some hundred units of float32's last place, or about one of the narrower type's.
_ROUNDING = {"": 2e-5, "float16": 1e-3, "bfloat16": 6e-3, TF32: 1e-3}

SAME_WEIGHTS = 2e-5  # for a result that is computed in another order

# The relative tolerance for what follows a given update. None: its values cannot be compared.
Tolerance = Callable[[int], float | None]


def coarsest_ulp(dtypes: Iterable[str]) -> float:
    """One unit in the last place of the coarsest type, relative. Never finer than float32's."""
    return max((_LAST_PLACE.get(dtype, FLOAT32) for dtype in dtypes), default=FLOAT32)


def weights_ulp(run: Run) -> float:
    trained = (cohort for rank in run.trace.ranks for cohort in rank.cohorts_in(rank.moved))
    return coarsest_ulp(dtype for cohort in trained for dtype in cohort.dtypes)


def forwards_ulp(forwards: Iterable[Forward]) -> float:
    return coarsest_ulp({dtype for f in forwards for dtype in (f.autocast, *f.dtypes)})


def training_ulp(run: Run) -> float:
    return max(weights_ulp(run), *(forwards_ulp(rank.training) for rank in run.ranks))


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
            if coarsest_ulp([forward.autocast]) > coarsest_ulp([coarsest[trains]]):
                coarsest[trains] = forward.autocast

    def relabelled(rank: Run, forward: Forward) -> Forward:
        return replace(forward, autocast=coarsest[id(forward) in rank.training_ids])

    return _with_forwards(old, relabelled), _with_forwards(new, relabelled)


def _with_forwards(run: Run, change: Callable[[Run, Forward], Forward]) -> Run:
    events = [change(run, e) if isinstance(e, Forward) else e for e in run.trace.events]
    peers = [_with_forwards(peer, change).trace for peer in run.ranks[1:]]
    return Run(replace(run.trace, events=events, peers=peers))


def rounding_of(forwards: Iterable[Forward]) -> float:
    kinds = (f.autocast or (TF32 if TF32 in f.dtypes else "") for f in forwards)
    return max((_ROUNDING.get(kind, _ROUNDING[""]) for kind in kinds), default=_ROUNDING[""])


def gap(old: float | None, new: float | None) -> float:
    """Relative to the larger. Two values that are not finite count as equal."""
    if old is None or new is None or old == new:
        return 0.0
    if not (math.isfinite(old) and math.isfinite(new)):
        return math.inf if math.isfinite(old) or math.isfinite(new) else 0.0
    return abs(old - new) / max(abs(old), abs(new))


def rescaled(a: Step, b: Step) -> bool:
    """Like gradients, from a loss that is summed on one side where the other averages it."""
    if not a.loss or not b.loss or math.isinf(gap(a.loss, b.loss)):
        return False
    ratio = max(a.loss / b.loss, b.loss / a.loss)
    return ratio > 1.5 and gap(ratio, round(ratio)) < 1e-2 and gap(a.grad_norm, b.grad_norm) < 0.1


def total(summaries: Iterable[Summary | None]) -> Summary:
    present = [summary for summary in summaries if summary is not None]
    return (
        sum(summary[0] for summary in present) % 2**64,
        sum(summary[1] for summary in present),
        sum(summary[2] for summary in present),
        sum(summary[3] for summary in present),
    )


def pooled(by_rank: Iterable[Summary | None]) -> Summary:
    """Add up what ranks share out. What several of them have alike counts once."""
    return total(dict.fromkeys(by_rank))


def alike(old: Summary, new: Summary, tolerance: float) -> bool:
    """The same values, in any order."""
    if old[:2] == new[:2]:
        return True
    if old[1] != new[1] or not tolerance or gap(old[3], new[3]) > 2 * tolerance:
        return False
    return not abs(old[2] - new[2]) > tolerance * math.sqrt(old[1] * old[3])


def describe(summary: Summary) -> str:
    mean = summary[2] / summary[1] if summary[1] else 0.0
    return f"{summary[1]:,} values with mean {mean:.6g} (digest {summary[0] % 2**32:08x})"


def sketch_of(step: Step) -> np.ndarray:
    sketches = [np.frombuffer(update.sketch, "<f4") for update in step.updates]
    with np.errstate(all="ignore"):
        return np.asarray(np.sum(sketches, axis=0, dtype=np.float64))


def weight_distance(old: Step, new: Step) -> tuple[float, float]:
    """Estimates: the distance between the weights, and the norm of the old ones."""
    a, b = sketch_of(old), sketch_of(new)
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(a - b)), float(np.linalg.norm(a))


def _unpacked(projections: Iterable[bytes]) -> np.ndarray:
    rows = [np.frombuffer(projection, "<f4") for projection in projections]
    return np.asarray(np.sum(rows, axis=0, dtype=np.float64))


@np.errstate(all="ignore")
def projected_norm(*projections: bytes) -> float:
    return float(np.linalg.norm(_unpacked(projections)))


@np.errstate(all="ignore")
def projected_distance(old: Iterable[bytes], new: Iterable[bytes]) -> float:
    """Estimate the distance between two sets of tensors."""
    return float(np.linalg.norm(_unpacked(old) - _unpacked(new)))


def projected_gap(old: bytes, new: bytes) -> float:
    """Relative to the larger. Two tensors that are not finite count as equal."""
    norms = projected_norm(old), projected_norm(new)
    if old == new or not all(map(math.isfinite, norms)) or not any(norms):
        return gap(*norms)
    return projected_distance([old], [new]) / max(norms)
