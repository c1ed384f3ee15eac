"""When two numbers differ by no more than rounding."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from buglab.analysis.run import Step
from buglab.trace.events import TF32, Forward, Summary

# Relative: some hundred units of float32's last place, or about one of the narrower type's.
_ROUNDING = {"": 2e-5, "float16": 1e-3, "bfloat16": 6e-3, TF32: 1e-3}

SAME_WEIGHTS = 2e-5  # for a result that is computed in another order

# The relative tolerance for what follows a given update. None: its values cannot be compared.
Tolerance = Callable[[int], float | None]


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
