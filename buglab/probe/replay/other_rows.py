"""In eval mode, a row's output must not depend on the other rows, where each is an example."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from buglab.probe.inspection.attempts import Blocked
from buglab.probe.replay.call import Call, Change
from buglab.probe.replay.origin import Leak, Origin, find_origin
from buglab.probe.stacks import Stacks
from buglab.trace.experiments import Mixing, Obstacle

_MOST_INPUTS = 3


def other_rows(call: Call, batch_sizes: Collection[int], stacks: Stacks) -> Leak | None:
    """`batch_sizes` are those of the loaders that stack examples."""
    tables = [place for place, each in enumerate(call.inputs) if each.ndim >= 2]
    for place in tables[:_MOST_INPUTS]:
        batch = call.inputs[place]
        # The second axis may hold the rows, unless it holds the features.
        axes = [0, 1] if batch.ndim > 2 or not batch.is_floating_point() else [0]
        loaded = [axis for axis in axes if batch.shape[axis] in batch_sizes]
        suspects, apart = [], {}
        for axis in loaded or axes:
            chosen = torch.arange(batch.shape[axis], device=batch.device) % 3 == 0
            if len(chosen) < 2 or not _by_row(call.unchanged.values, batch, axis):
                continue
            gaps = call.unchanged.gaps(call.replay(_changed(call, place, axis, chosen)))
            if not gaps.any():
                continue
            gap = min(
                float(each[~chosen.to(each.device)].max()) for each in _by_row(gaps, batch, axis)
            )
            if gap <= call.unchanged.resolution:
                apart[axis] = gap
            if not gap:  # positions that mix faintly may hide the true rows, which do not at all
                break
            suspects.append((axis, chosen, gap))
        if apart:
            call.is_sequence_first = (place, min(apart, key=apart.__getitem__)) == (0, 1)
            return None
        leaks = []
        for axis, chosen, gap in suspects:
            changes = (_changed(call, place, axis, rows) for rows in (chosen, ~chosen))
            origin = find_origin(call, stacks, next(changes), next(changes), _disjoint)
            if origin is None or not _is_mistake(origin, len(chosen), axis in loaded):
                raise Blocked(Obstacle.NO_SEPARATE_ROWS)
            leaks.append(Leak(gap, origin, int(chosen.sum()), len(chosen)))
        if leaks:
            call.require_repeating()
            return leaks[0]
    raise Blocked(Obstacle.NO_SEPARATE_ROWS)


def _changed(call: Call, place: int, axis: int, rows: Tensor) -> Change:
    """Give these rows their neighbours' values, which are sure to be valid."""
    batch = call.inputs[place].clone()
    batch.movedim(axis, 0)[rows] = batch.movedim(axis, 0).roll(1, 0)[rows]
    return Change({place: batch})


def _by_row(output: Tensor, batch: Tensor, axis: int) -> list[Tensor]:
    """Each way in which the output can be laid out with the rows first."""
    if len(output) == batch.shape[0] * batch.shape[1] and len(output) not in batch.shape[:2]:
        output = output.unflatten(0, batch.shape[:2])
    sizes = enumerate(output.shape[:2])
    return [output.movedim(at, 0) for at, size in sizes if size == batch.shape[axis]]


def _disjoint(first: Tensor, second: Tensor) -> bool:
    return not (first & second).any()


def _is_mistake(origin: Origin, rows: int, loaded: bool) -> bool:
    """Whether this way of mixing confuses two axes. Products, gathers and scatters are meant.

    A single set, sequence or graph may fill the first axis, unless a loader stacked it.
    """
    step = origin.step
    has_two_axes = sum(size > 1 for size in step.shape[:2]) == 2
    match origin.kind:
        case Mixing.RESHAPE:  # and not rows put in groups, as for a critic's batch statistics
            return step.swaps_axes or step.given[0] != rows
        case Mixing.RECURRENCE | Mixing.ATTENTION:
            is_layer = isinstance(step.layer, nn.RNNBase | nn.MultiheadAttention)
            is_batched = len(step.given) == 3 and min(step.given[:2]) > 1
            return is_layer and (is_batched or (loaded and origin.kind is Mixing.RECURRENCE))
        case Mixing.SOFTMAX:
            return loaded or has_two_axes
        case Mixing.STATISTIC | Mixing.SUM:  # and not one scale for all, as in quantisation
            return loaded and bool(step.shape)
    return False
