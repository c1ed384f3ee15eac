"""What the two runs save, and load back."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from buglab.analysis.compare.arrays import array_difference, final_arrays, noisy_arrays
from buglab.analysis.compare.closeness import Tolerance, alike, describe, gap
from buglab.analysis.compare.difference import Cause, Difference, Shown, between, site_of
from buglab.analysis.compare.printed import ChangedSettings
from buglab.analysis.run import Run
from buglab.analysis.wording import count, told_apart
from buglab.trace.events import Checkpoint
from buglab.trace.ranks import Access, FileAccess


def writers_difference(old: Run, new: Run) -> Difference | None:
    """A file that more ranks write than before. Which of them it then holds is a race."""
    before, after = _writers(old), _writers(new)
    for name, saves in after.items():
        if 0 < len(before.get(name, ())) < len(saves):
            added = tuple(rank for rank in saves if rank not in before[name])
            save, counts = saves[added[0]], (count(len(w[name]), "rank") for w in (before, after))
            sites = site_of(*before[name].values()), site_of(save)
            found = between(
                save.step, Cause.CHECKPOINT, f"the number of writers of {name}", counts, sites
            )
            return replace(found, ranks=added)
    return None


def saves_anything(run: Run) -> bool:
    return bool(_of(run, "save") or final_arrays(run))


def by_who_saves(old: Run, new: Run) -> list[tuple[Run, Run]]:
    """Pair each of NEW's ranks with OLD's, so that handing the saving to another is no change."""
    savers = [{n for n, rank in enumerate(run.ranks) if saves_anything(rank)} for run in (old, new)]
    gone, come = sorted(savers[0] - savers[1]), sorted(savers[1] - savers[0])
    swaps = dict(zip(gone + come, come + gone, strict=True)) if len(gone) == len(come) else {}
    return [(old.ranks[swaps.get(rank, rank)], run) for rank, run in enumerate(new.ranks)]


def _writers(job: Run) -> dict[str, dict[int, FileAccess]]:
    """By name, each rank's first write to the file of that name that the most ranks write."""
    by_path: dict[tuple[str, int], dict[int, FileAccess]] = defaultdict(dict)
    for rank, run in enumerate(job.ranks):
        for event in run.of(FileAccess):
            if event.access is not Access.LOAD:
                by_path[event.name, event.path].setdefault(rank, event)
    return {name: each for (name, _), each in sorted(by_path.items(), key=lambda p: len(p[1]))}


def checkpoint_difference(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> Difference | None:
    found = [
        _tensor_difference(old, new, tolerance_at, noisy),
        array_difference(old, new, tolerance_at, noisy),
    ]
    return min(filter(None, found), key=lambda difference: difference.order, default=None)


def _tensor_difference(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> Difference | None:
    settings = ChangedSettings(old, new)
    saves = [_of(run, "save") for run in (old, new)]
    final = [{event.name: event for event in side} for side in saves]
    pairs: list[tuple[Checkpoint, Checkpoint | None]] = []
    for name, saved in final[0].items():
        # Under another name it may be any of the new saves. Saving more is no difference.
        candidates = [final[1][name]] if name in final[1] else saves[1]
        matching = (other for other in candidates if _holds_the_same(saved, other, tolerance_at))
        pairs.append((saved, next(matching, candidates[-1] if candidates else None)))
    loads = [_of(run, "load") for run in (old, new)]
    if len(loads[0]) == len(loads[1]):
        pairs += zip(loads[0][-1:], loads[1][-1:], strict=True)

    for a, b in sorted(pairs, key=lambda pair: pair[0].step):
        what = "what is loaded" if a.action == "load" else f"what is saved in {a.name or 'memory'}"
        if b is None:
            was_unseen = new.trace.format == 1 and a.name.endswith(".safetensors")
            if not was_unseen and (new.ran_to_its_end or new.trace.steps > a.step):
                return Difference(
                    a.step, Cause.CHECKPOINT, what, _describe(a), "nothing", site_of(a)
                )
        elif not _holds_the_same(a, b, tolerance_at):
            values = _describe(a), _describe(b)
            return between(
                max(a.step, b.step),
                Cause.CHECKPOINT,
                what,
                values,
                (site_of(a), site_of(b)),
                Shown.DIGESTS,
            )
        elif a.action == "save" and len(b.scalars) < len(a.scalars):
            values = ", ".join(a.scalars), ", ".join(b.scalars) or "none"
            detail = f"the numbers saved beside the tensors in {a.name or 'memory'}"
            return between(a.step, Cause.CHECKPOINT, detail, values, (site_of(a), site_of(b)))
        elif (tolerance := tolerance_at(a.step)) is not None:
            for key in sorted(a.scalars.keys() & b.scalars.keys()):
                x, y = a.scalars[key], b.scalars[key]
                is_excused = key in noisy or settings.explain(key, x, y)
                if gap(x, y) > max(tolerance, 1e-6) and not is_excused:
                    values = told_apart(x, y)
                    detail = f"{key!r} saved in {a.name}"
                    return between(a.step, Cause.PRINTED, detail, values, (site_of(a), site_of(b)))
    return None


def noisy_scalars(run: Run, rerun: Run) -> set[str]:
    return noisy_arrays(run, rerun) | {
        key
        for a, b in zip(_of(run, "save"), _of(rerun, "save"), strict=False)
        for key, value in a.scalars.items()
        if gap(value, b.scalars.get(key))
    }


def _of(run: Run, action: str) -> list[Checkpoint]:
    return [event for event in run.of(Checkpoint) if event.action == action and event.contents]


def _holds_the_same(a: Checkpoint, b: Checkpoint, tolerance_at: Tolerance) -> bool:
    assert a.contents is not None and b.contents is not None
    tolerance = tolerance_at(max(a.step, b.step))
    if tolerance is None:
        return a.contents[1] == b.contents[1]
    if a.contents[:2] == b.contents[:2]:
        return True
    if not tolerance or a.step != b.step or a.aliased_step != b.aliased_step:
        return False
    if tolerance > (tolerance_at(0) or 0.0):
        return alike(a.contents, b.contents, tolerance)
    # The trained weights are identical, so only what is derived from them can have been rounded.
    # Weights from another step are close too, and so the bound is that of independent errors.
    (_, size, total, squares), (_, other_size, other_total, other_squares) = (
        a.contents,
        b.contents,
    )
    near = (
        abs(total - other_total) <= 2e-6 * math.sqrt(squares) and gap(squares, other_squares) < 1e-6
    )
    return size == other_size and near


def _describe(event: Checkpoint) -> str:
    assert event.contents is not None
    return f"{describe(event.contents)}, after update {event.step:,}"
