"""Padding that a mask marks must have no effect on the output, and the real positions must."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from buglab.probe.inspection.attempts import Blocked
from buglab.probe.replay.call import Call, Change
from buglab.probe.replay.origin import Leak, Origin, by_share, find_origin
from buglab.probe.stacks import Stacks
from buglab.trace.experiments import Mixing, Obstacle


@dataclass(frozen=True)
class _Padded:
    """A padded input, and the row of it with the most padding."""

    place: int
    batch: Tensor
    axis: int  # of the rows
    row: int
    real: list[int]  # that row's positions, ending next to the padding
    padding: list[int]  # beginning next to the real ones

    def changed(self, positions: list[int]) -> Change:
        """Change the values there. For tokens change the embeddings, so that masks stay."""
        if self.batch.is_floating_point():
            return Change({self.place: self._disturbed(self.batch, positions)})

        def embedded(name: str, args: tuple[Any, ...], result: Any) -> Tensor | None:
            if name != "embedding":
                return None
            tokens = self.batch.to(args[0])
            if torch.equal(args[0], tokens):
                return self._disturbed(result, positions)
            if torch.equal(args[0], tokens.T):
                return self._disturbed(result.transpose(0, 1), positions).transpose(0, 1)
            return None

        return Change(listener=embedded)

    def _disturbed(self, values: Tensor, positions: list[int]) -> Tensor:
        values = values.clone()
        row = values.select(self.axis, self.row)
        noise = torch.randn(
            row[positions].shape, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        row[positions] += noise.to(values) * values.std()
        return values

    def reach(self, gaps: Tensor, positions: list[int]) -> float:
        """How far the row's output moved: at these positions, if it has a value for each.

        Only a change to every value counts, so an output whose layout is not known, with a part
        that belongs to the padding, does not.
        """
        if len(gaps) == self.batch.shape[:2].numel():
            gaps = gaps.unflatten(0, self.batch.shape[:2])
        if gaps.shape[:2] == self.batch.shape[:2]:
            parts = list(gaps.select(self.axis, self.row)[positions])
        else:
            sizes = enumerate(gaps.shape[:2])
            rows = self.batch.shape[self.axis]
            parts = [gaps.select(axis, self.row) for axis, size in sizes if size == rows]
        if not parts:
            raise Blocked(Obstacle.NO_PREDICTIONS)
        return max(float(part.max()) if part.all() else 0.0 for part in parts)


def padding(call: Call, stacks: Stacks) -> Leak | None:
    ran = False
    for padded in _padded_inputs(call):
        # A mask that is made from the tokens may take a real end mark for the first of the padding.
        real, blank = padded.real, padded.padding[1:]
        leaking = padded.changed(blank)
        gaps = call.unchanged.gaps(call.replay(leaking))
        gap = padded.reach(gaps, real)
        if gaps.any() and gap <= call.unchanged.resolution:
            ran = True
            if leak := _only_padding_is_attended(call, padded, stacks):
                return leak
            continue
        if not gaps.any():  # the control: the same change to real positions must reach the output
            ran |= bool(call.unchanged.gaps(call.replay(padded.changed(real))).any())
            continue
        if _moves_a_mask(call, leaking):
            continue
        call.require_repeating()
        ran = True
        rest, length = [*real, padded.padding[0]], len(real) + len(padded.padding)
        origin = find_origin(
            call, stacks, leaking, padded.changed(rest), by_share(len(rest) / length)
        )
        last = call.unchanged.gaps(call.replay(padded.changed(real[-1:])))
        inverted = not padded.reach(last, real[:-1])
        if origin and _is_mistake(origin, padded, inverted):
            return Leak(
                gap, origin, len(blank), length, inverted and origin.kind is not Mixing.SELECTION
            )
    if not ran:
        raise Blocked(Obstacle.NO_MASK)
    return None


def _only_padding_is_attended(call: Call, padded: _Padded, stacks: Stacks) -> Leak | None:
    """Under a causal mask an inverted one lets no padding through, but cuts off the real tokens."""

    def reach(positions: list[int]) -> float:
        moved = call.unchanged.gaps(call.replay(padded.changed(positions[::2])))
        return padded.reach(moved, positions[1::2])

    real, blank = sorted(padded.real), sorted(padded.padding)
    if reach(real) or (gap := reach(blank)) <= call.unchanged.resolution:
        return None
    even, odd = padded.changed(blank[::2]), padded.changed(blank[1::2])
    if _moves_a_mask(call, even):
        return None
    call.require_repeating()
    origin = find_origin(call, stacks, even, odd, by_share(len(blank[1::2]) / len(blank)))
    if origin is None or origin.kind is not Mixing.ATTENTION:
        return None
    return Leak(gap, origin, len(blank[::2]), len(real) + len(blank), inverted=True)


def _is_mistake(origin: Origin, padded: _Padded, inverted: bool) -> bool:
    """A convolution, or a recurrence that runs backwards, is often let over the edge knowingly."""
    match origin.kind:
        case Mixing.SUM | Mixing.PRODUCT if origin.cause and origin.cause.masks:
            return True  # even zeros take a share of the softmax
        case Mixing.SUM | Mixing.PRODUCT:  # zeros add nothing, so they need no mask
            return inverted or origin.zeros < len(padded.padding) / padded.batch.shape[:2].numel()
        case Mixing.RECURRENCE:
            return not getattr(origin.step.layer, "bidirectional", True)
    return origin.kind in (Mixing.ATTENTION, Mixing.SOFTMAX, Mixing.STATISTIC, Mixing.SELECTION)


def _moves_a_mask(call: Call, change: Change) -> bool:
    """Whether the model finds its padding from the values that were changed."""
    if not change.inputs:
        return False
    _, masks = call.replay_for_masks(change)
    return len(masks) != len(call.masks) or not all(map(torch.equal, masks, call.masks))


def _padded_inputs(call: Call) -> Iterator[_Padded]:
    for place, batch in enumerate(call.inputs):
        if batch.ndim != (3 if batch.is_floating_point() else 2) or batch.dtype is torch.bool:
            continue
        if batch.min() < 0 and batch.ndim == 2:  # labels
            continue
        found = (
            _marked(place, batch, axis, mask)
            for mask in (*call.inputs, *call.masks)
            if mask is not batch and mask.numel() == batch.shape[:2].numel()
            for axis in (0, 1)
        )
        if padded := next(filter(None, found), None):
            yield padded


def _marked(place: int, batch: Tensor, axis: int, mask: Tensor) -> _Padded | None:
    """Read the mask as one of padding: it cuts rows at different places, and one side is blank."""
    rows, mask = batch.movedim(axis, 0), mask.squeeze().to(batch.device)
    if mask.shape == batch.shape[:2]:
        mask = mask.movedim(axis, 0)
    if mask.shape != rows.shape[:2] or len(mask.unique()) != 2:
        return None
    for side in (mask == mask.min(), mask == mask.max()):
        blank, counts = rows[side], side.sum(1)
        if (
            (blank != blank[0]).any()
            or len(rows[~side].unique()) <= 2
            or counts.min() == counts.max()
        ):
            continue
        for order in (list(range(side.shape[1])), list(reversed(range(side.shape[1])))):
            if (side[:, order].int().diff(dim=1) >= 0).all():
                count, row = map(int, counts.where(counts <= len(order) - 2, 0).max(0))
                if count >= 2:
                    return _Padded(place, batch, axis, row, order[:-count], order[-count:])
    return None
