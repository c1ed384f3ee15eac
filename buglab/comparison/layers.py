"""Compare two runs layer by layer: outputs, gradients, and tensors that no optimizer trains.

Untrained tensors are buffers, EMA copies and target networks. One that never changes is a constant,
and a refactor may add or remove it. One that changes must be in both runs, under any name.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.comparison import precision
from buglab.comparison.difference import Cause, Difference, Shown
from buglab.comparison.precision import Tolerance, projected_gap, projected_norm
from buglab.trace.ranks import unwrapped
from buglab.trace.watch import Projected

_STANDS_OUT = 4  # a layer counts as changed most if its gap is within this factor of the worst


def layer_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def most_changed(gaps: dict[str, float]) -> str | None:
    """Of the layers whose gradient changed most, the one that the backward pass reaches first.

    None where all changed alike, as they do when the loss is scaled or a clip is removed.
    """
    worst = max(gaps.values(), default=0.0)
    changed = [layer for layer, size in gaps.items() if size * _STANDS_OUT > worst]
    return changed[-1] if changed and (len(changed) < len(gaps) or len(gaps) == 1) else None


def located(difference: Difference, old: Run, new: Run, ulp: float) -> Difference:
    """Add the first batch tensor or layer output that differs, if its step recorded them."""
    if difference.step != old.trace.layers_at:
        return difference
    bound = precision.bound(ulp)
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


@dataclass
class _Snapshot:
    """One run's untrained tensors at one step."""

    tensors: dict[int, Projected] = field(default_factory=dict)
    changing: set[int] = field(default_factory=set)  # at any time in the run


def _snapshots(old: Run, new: Run) -> Iterator[tuple[int, _Snapshot, _Snapshot]]:
    if not (old.trace.state_watched and new.trace.state_watched):
        return
    sides, steps = (_Snapshot(), _Snapshot()), min(old.trace.steps, new.trace.steps)
    changes = [{(s.step, s.final): s.tensors for s in run.trace.states} for run in (old, new)]
    for held, side in zip(sides, changes, strict=True):
        seen: set[int] = set()
        for tensors in side.values():
            held.changing |= seen & tensors.keys()
            seen |= tensors.keys()
    ends = [(run.trace.steps, run.ran_to_its_end) for run in (old, new)]
    for step, final in sorted(changes[0].keys() | changes[1].keys()):
        # A stopped run ends at an arbitrary point of its next step, so its final state is skipped.
        if step > steps or (final and ends != [(steps, True)] * 2):
            continue
        for held, side in zip(sides, changes, strict=True):
            held.tensors |= side.get((step, final), {})
        yield step, *sides


def _nearest(
    mine: _Snapshot, theirs: _Snapshot
) -> Iterator[tuple[Projected, Projected | None, float]]:
    """Yield each changing tensor with its closest match in the other run, and their gap."""
    by_size: dict[int, list[tuple[int, Projected]]] = defaultdict(list)
    for number, other in theirs.tensors.items():
        by_size[math.prod(other.shape)].append((number, other))
    for own in (tensor for number, tensor in mine.tensors.items() if number in mine.changing):
        alike = by_size[math.prod(own.shape)]
        if any(other.projection == own.projection for _, other in alike):
            continue
        same_name = [other for _, other in alike if other.name == own.name]
        renamed = [other for number, other in alike if number in theirs.changing]
        gaps = [(projected_gap(own.projection, o.projection), o) for o in same_name + renamed]
        size, nearest = min(gaps, key=lambda pair: pair[0], default=(0.0, None))
        # Reject a match under another name if this side has a tensor of that name too.
        name_is_taken = (
            nearest is not None
            and not same_name
            and any(tensor.name == nearest.name for tensor in mine.tensors.values())
        )
        yield (own, None, 0.0) if name_is_taken else (own, nearest, size)


def state_gaps(old: Run, new: Run) -> dict[int, float]:
    """The largest gap between the two runs' untrained tensors, by step."""
    return {
        step: max((size for _, _, size in _nearest(a, b)), default=0.0)
        for step, a, b in _snapshots(old, new)
    }


def state_difference(old: Run, new: Run, tolerance_at: Tolerance) -> Difference | None:
    for step, a, b in _snapshots(old, new):
        if (tolerance := tolerance_at(step)) is None:
            break
        for own, other, size in (*_nearest(a, b), *_nearest(b, a)):
            if other is not None and size > tolerance:
                before = own if any(own is tensor for tensor in a.tensors.values()) else other
                detail = f"{own.name}, which a module holds and no optimizer trains"
                layer = layer_of(own.name) or None
                values = _apart(before, size)
                return Difference(
                    step, Cause.STATE, detail, *values, layer=layer, parameter=own.name
                )
    return None


def unmatched_state(old: Run, new: Run) -> list[str]:
    """The names of changing tensors that have no counterpart in the other run."""
    if not old.trace.state_watched:  # a format 1 baseline
        seen = Counter(number for state in new.trace.states for number in state.tensors)
        names = {n: each.name for state in new.trace.states for n, each in state.tensors.items()}
        return [name for number, name in names.items() if seen[number] > 1]
    last = list(_snapshots(old, new))[-1:]
    return [own.name for _, a, b in last for own, other, _ in _nearest(a, b) if other is None]


def _apart(old: Projected, size: float) -> tuple[str, str]:
    norm = figure(projected_norm(old.projection), 2)
    return f"values of norm about {norm}", f"other values (a relative gap of {figure(size, 2)})"
