"""Naming the layer, or the tensor of a batch, at which a difference begins."""

from collections import defaultdict
from dataclasses import replace

from buglab.analysis.compare import precision
from buglab.analysis.compare.closeness import projected_gap
from buglab.analysis.compare.difference import Cause, Difference, Shown
from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.trace.shards import unwrapped
from buglab.trace.watch import Projected

_STANDS_OUT = 4  # times another layer's gap


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def most_changed(gaps: dict[str, float]) -> str | None:
    """Of the layers whose gradient changed most, the one that the backward pass reaches first.

    None where all changed alike, as they do when the loss is scaled or a clip is removed.
    """
    worst = max(gaps.values(), default=0.0)
    changed = [layer for layer, size in gaps.items() if size * _STANDS_OUT > worst]
    return changed[-1] if changed and (len(changed) < len(gaps) or len(gaps) == 1) else None


def located(difference: Difference, old: Run, new: Run, place: float) -> Difference:
    """Add what the runs' batches and layer outputs show, if those are from its step."""
    if difference.step != old.trace.layers_at:
        return difference
    bound = precision.bound(place)
    if difference.cause in (Cause.BATCH, Cause.FORWARD):
        pairs = _paired(old.trace.batch_tensors, new.trace.batch_tensors)
        for a, b in pairs:
            if a.shape != b.shape or projected_gap(a.projection, b.projection) > bound:
                return _batch_difference(difference, a, b)
    if difference.cause in (Cause.INITIAL_WEIGHTS, Cause.FORWARD, Cause.GRADIENT):
        for a, b in _paired(old.trace.layer_outputs, new.trace.layer_outputs):
            if a.shape == b.shape and projected_gap(a.projection, b.projection) > bound:
                return replace(difference, layer=a.name)
    return difference


def _paired(old: list[Projected], new: list[Projected]) -> list[tuple[Projected, Projected]]:
    """Pair by name, where both sides have that name equally often."""
    by_name: list[dict[str, list[Projected]]] = [defaultdict(list), defaultdict(list)]
    for side, found in zip(by_name, (old, new), strict=True):
        for each in found:
            side[unwrapped(each.name)].append(each)
    partners = {
        name: iter(by_name[1][name])
        for name, mine in by_name[0].items()
        if len(mine) == len(by_name[1][name])
    }
    return [(a, next(partners[name])) for a in old if (name := unwrapped(a.name)) in partners]


def _batch_difference(difference: Difference, a: Projected, b: Projected) -> Difference:
    found = replace(difference, cause=Cause.BATCH, detail=f"the model's input, {a.name}")
    if a.shape == b.shape:
        size = figure(projected_gap(a.projection, b.projection), 2)
        apart = f"other values (a relative gap of {size})"
        return replace(found, old=f"values of shape {a.shape}", new=apart, shown=Shown.DIGESTS)
    if a.shape and b.shape and a.shape[1:] == b.shape[1:]:
        old, new = count(a.shape[0], "row"), count(b.shape[0], "row")
    else:
        old, new = f"shape {a.shape}", f"shape {b.shape}"
    return replace(found, old=old, new=new, shown=Shown.VALUES)
