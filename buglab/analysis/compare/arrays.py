"""The arrays that the two runs save with NumPy."""

import math
from collections.abc import Collection

from buglab.analysis.compare.closeness import Tolerance
from buglab.analysis.compare.difference import Cause, Difference, Shown, between, site_of
from buglab.analysis.run import Run
from buglab.analysis.wording import told_apart
from buglab.trace.events import SavedArray


def array_difference(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> Difference | None:
    """Compare what each file holds in the end. Saving more, or under another name, is the same."""
    if new.trace.format == 1:
        return None
    before, after = final_arrays(old), final_arrays(new)
    renamed = [saved for place, saved in after.items() if place not in before]
    for place, a in before.items():
        candidates = [after[place]] if place in after else renamed
        if place in noisy or any(_alike(a, b, tolerance_at) for b in candidates):
            continue
        detail = f"the array saved {place}"
        if not candidates:
            return Difference(a.step, Cause.CHECKPOINT, detail, _describe(a), "nothing", site_of(a))
        b = next((b for b in candidates if b.shape == a.shape), candidates[-1])
        if _place(b) not in noisy:
            norms = told_apart(a.norm, b.norm)
            values = [f"{_describe(each)}, norm {n}" for each, n in zip((a, b), norms, strict=True)]
            step, sites = max(a.step, b.step), (site_of(a), site_of(b))
            return between(step, Cause.CHECKPOINT, detail, values, sites, Shown.DIGESTS)
    return None


def noisy_arrays(run: Run, rerun: Run) -> set[str]:
    pairs = zip(run.of(SavedArray), rerun.of(SavedArray), strict=False)
    return {_place(a) for a, b in pairs if a.digest != b.digest}


def final_arrays(run: Run) -> dict[str, SavedArray]:
    return {_place(saved): saved for saved in run.of(SavedArray)}


def _place(saved: SavedArray) -> str:
    return f"as {saved.key!r} in {saved.name}" if saved.key else f"in {saved.name}"


def _alike(a: SavedArray, b: SavedArray, tolerance_at: Tolerance) -> bool:
    if (a.shape, a.not_finite) != (b.shape, b.not_finite):
        return False
    tolerance = tolerance_at(max(a.step, b.step))
    if a.digest == b.digest or tolerance is None:
        return True
    distance = math.dist(a.projections, b.projections) / math.sqrt(len(a.projections))
    return bool(tolerance) and distance <= tolerance * max(a.norm, b.norm)


def _describe(saved: SavedArray) -> str:
    not_finite = f", {saved.not_finite:,} not finite" if saved.not_finite else ""
    return f"shape {saved.shape}{not_finite}, digest {saved.digest % 2**32:08x}"
