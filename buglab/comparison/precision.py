"""How large a run's rounding errors are, and whether two values differ by more than that."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from buglab.analysis.run import Run, Step
from buglab.trace.events import TF32, Forward, Summary

FLOAT32 = 2.0**-23
_ULPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, TF32: 2.0**-10}
# Relative tolerances by autocast type: some hundred ULPs of float32, or about one of a 16-bit type.
_ROUNDING = {"": 2e-5, "float16": 1e-3, "bfloat16": 6e-3, TF32: 1e-3}

SAME_WEIGHTS = 2e-5  # relative, for a result of the same weights that is summed in another order

# Gives the relative tolerance for values after an update, or None if they cannot be compared.
Tolerance = Callable[[int], float | None]


def coarsest_ulp(dtypes: Iterable[str]) -> float:
    """The relative size of one unit in the last place (ULP) of the coarsest type, or of float32."""
    return max((_ULPS.get(dtype, FLOAT32) for dtype in dtypes), default=FLOAT32)


def weights_ulp(run: Run) -> float:
    trained = (cohort for rank in run.trace.ranks for cohort in rank.cohorts_in(rank.moved))
    return coarsest_ulp(dtype for cohort in trained for dtype in cohort.dtypes)


def forwards_ulp(forwards: Iterable[Forward]) -> float:
    return coarsest_ulp({dtype for f in forwards for dtype in (f.autocast, *f.dtypes)})


def training_ulp(run: Run) -> float:
    return max(weights_ulp(run), *(forwards_ulp(rank.training) for rank in run.ranks))


def bound(ulp: float) -> float:
    """The largest relative gap that counts as rounding without an experiment.

    Float32 errors add up along a sum. 16-bit types are summed in float32, and rounded once.
    """
    return max(128 * FLOAT32, 2 * ulp)


def nudge(ulp: float, float32_ulps: int) -> float:
    """How far to perturb the weights: half a ULP of a 16-bit type, or `float32_ulps` of float32."""
    return ulp / 2 if ulp > FLOAT32 else float32_ulps * FLOAT32


def uses_tf32(run: Run) -> bool:
    return any(TF32 in forward.dtypes for rank in run.ranks for forward in rank.of(Forward))


def under_tf32_alike(old: Run, new: Run) -> tuple[Run, Run]:
    """If only one run may have used TF32, label both as TF32 so that one tolerance applies."""
    if uses_tf32(old) == uses_tf32(new):
        return old, new

    def relabelled(run: Run) -> Run:
        return _with_forwards(run, lambda _, f: replace(f, dtypes=(*f.dtypes, TF32)))

    return (old, relabelled(new)) if uses_tf32(old) else (relabelled(old), new)


def under_one_autocast(old: Run, new: Run) -> tuple[Run, Run]:
    """Label both runs with the coarser side's autocast type, training and evaluation separately."""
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
    """The difference relative to the larger. Two values that are not finite count as equal."""
    if old is None or new is None or old == new:
        return 0.0
    if not (math.isfinite(old) and math.isfinite(new)):
        return math.inf if math.isfinite(old) or math.isfinite(new) else 0.0
    return abs(old - new) / max(abs(old), abs(new))


def rescaled(a: Step, b: Step) -> bool:
    """Whether one side sums the loss and the other averages it, while the gradients still agree."""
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


def alike(old: Summary, new: Summary, tolerance: float) -> bool:
    """Whether two summaries describe the same values, in any order."""
    if old[:2] == new[:2]:
        return True
    if old[1] != new[1] or not tolerance or gap(old[3], new[3]) > 2 * tolerance:
        return False
    return not abs(old[2] - new[2]) > tolerance * math.sqrt(old[1] * old[3])


def describe(summary: Summary) -> str:
    mean = summary[2] / summary[1] if summary[1] else 0.0
    return f"{summary[1]:,} values with mean {mean:.6g} (digest {summary[0] % 2**32:08x})"


def weight_distance(old: Step, new: Step) -> tuple[float, float]:
    """Estimate the distance between two steps' weights, and the norm of the old weights."""
    a, b = ([update.sketch for update in step.updates] for step in (old, new))
    return projected_distance(a, b), projected_norm(*a)


@np.errstate(all="ignore")
def has_nan_weights(step: Step) -> bool:
    return bool(np.isnan(_unpacked(update.sketch for update in step.updates)).any())


def _unpacked(projections: Iterable[bytes]) -> np.ndarray:
    """Add up projections. They are linear, so the sum stands for all their tensors together."""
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
    """Estimate `gap` for two tensors from their projections."""
    norms = projected_norm(old), projected_norm(new)
    if old == new or not all(map(math.isfinite, norms)) or not any(norms):
        return gap(*norms)
    return projected_distance([old], [new]) / max(norms)
