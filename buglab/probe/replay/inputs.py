"""The replays that change a model's input: later tokens, other rows and padding."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from buglab.analysis.row_sets import is_beyond_chance
from buglab.probe.inspection.attempts import Blocked
from buglab.probe.recorder import Stacks
from buglab.probe.replay.call import Call, Change
from buglab.probe.replay.leaks import Leak, Origin, by_share, find_origin
from buglab.trace.experiments import Mixing, Obstacle

_NO_TARGET = -100
_MOST_INPUTS = 3


@dataclass(frozen=True)
class Targets:
    """What a classification loss was given."""

    classes: Tensor
    ignored: int
    vocabulary: int | None  # None where the model returns the targets' log-probabilities

    @staticmethod
    def pulled_up_by(gradient: Tensor) -> Iterator["Targets"]:
        """Read them from the gradient of the scores, for each axis that may hold the classes."""
        for axis in {2: [1], 3: [2, 1]}.get(gradient.ndim, []):
            # A preference loss pushes a rejected answer's tokens down, so take the larger side.
            (pull, up), (push, down) = gradient.min(axis), gradient.max(axis)
            classes = up.where(-pull >= push, down).where(pull < 0, _NO_TARGET)
            yield Targets(classes, _NO_TARGET, gradient.shape[axis])


@dataclass(frozen=True)
class _Text:
    """An input whose next tokens are the targets. Its tensors are laid out as (row, position)."""

    place: int
    time_major: bool
    tokens: Tensor
    scored: Tensor
    targets: Targets

    def laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.time_major else tensor

    def changed(self, positions: slice) -> Change:
        # Tokens that are targets, and not the commonest: padding or a separator may move a mask.
        values, counts = self.tokens[:, 1:][self.scored].unique(return_counts=True)
        middle = len(values) // 2
        one, other = values[counts.argsort(stable=True)][middle - 1 : middle + 1]
        tokens = self.tokens.clone()
        tokens[:, positions] = torch.where(tokens[:, positions] == one, other, one)
        return Change({self.place: self.laid_out(tokens).contiguous()})

    def by_position(self, logits: Tensor) -> Tensor | None:
        """The largest value for each position, if these are logits for this text."""
        if self.targets.vocabulary is None:
            # Each also depends on its own target, so it counts as the next position's.
            return torch.nn.functional.pad(logits[:, :-1], (1, 0))
        if logits.ndim == 3 and logits.shape[1] == self.targets.vocabulary != logits.shape[2]:
            logits = logits.transpose(1, 2)
        if logits.shape[-1] != self.targets.vocabulary or logits.ndim not in (2, 3):
            return None
        return _as_table(logits.amax(-1), self.tokens, self.time_major)


def later_tokens(call: Call, sources: Sequence[list[Targets]], stacks: Stacks) -> Leak | None:
    """The first of the `sources` that has next tokens for targets counts."""
    texts = next(filter(None, (_texts(call, losses) for losses in sources)), [])
    leaks = []
    for text in texts or _scored_by_the_model(call):
        cut = int(text.scored.nonzero()[:, 1].median().clamp(max=text.tokens.shape[1] - 2)) + 1
        later = text.changed(slice(cut, None))
        if text.by_position(call.unchanged.values) is None:
            continue
        moved = call.unchanged.gaps(call.replay(later))
        gaps = text.by_position(moved)
        if gaps is None or not moved.any():  # labels, which only the loss reads
            continue
        # Padding on the left has nothing to attend to, so it may attend to everything.
        begun = (text.tokens != text.tokens[:, :1]).cumsum(1) > 0
        watched = (text.scored & begun[:, :-1])[:, :cut]
        if not watched.any():
            continue
        gap = float(gaps[:, :cut][watched].max())
        if len(text.tokens) == text.tokens.shape[1] and moved.shape[:-1] == text.tokens.shape:
            # Nothing tells which way round the logits of a square batch lie.
            gap = min(gap, float(text.laid_out(moved.amax(-1)).T[:, :cut][watched].max()))
        if gap <= call.unchanged.resolution:
            return None  # any other such text is an encoder's, in a task of copying
        leaks.append((text, cut, later, gap))
    if not leaks:
        raise Blocked(Obstacle.NO_NEXT_TOKEN)
    text, cut, later, gap = leaks[0]
    call.require_repeating()
    if _is_fed_its_labels(call, text):
        raise Blocked(Obstacle.NO_NEXT_TOKEN)
    length = text.tokens.shape[1]
    origin = find_origin(call, stacks, later, text.changed(slice(cut)), by_share(cut / length))
    return Leak(gap, origin, length - cut, length)


def is_text(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype in (torch.int32, torch.int64)


def _texts(call: Call, losses: list[Targets]) -> list[_Text]:
    return [
        text
        for targets in losses
        for place, tokens in enumerate(call.inputs)
        for time_major in (False, True)
        if is_text(tokens) and (text := _predicted(place, tokens, time_major, targets))
    ]


def _scored_by_the_model(call: Call) -> list[_Text]:
    """Find the text of a model that returns each next token's log-probability, as trl's do."""
    for place, tokens in enumerate(call.inputs):
        if is_text(tokens) and tokens.min() >= 0 and len(tokens.unique()) > 2:
            scores = call.unchanged.values
            if scores.shape != tokens[:, 1:].shape or scores.max() > 0:
                break
            classes = tokens[:, 1:].where(scores.to(tokens.device) < 0, _NO_TARGET)
            text = _predicted(place, tokens, False, Targets(classes, _NO_TARGET, None))
            return [text] if text else []
    return []


def _as_table(values: Tensor, tokens: Tensor, time_major: bool) -> Tensor | None:
    """Lay out one value for each of the text's positions. Its last position is left out."""
    rows, length = tokens.shape
    if values.numel() not in (rows * length, rows * (length - 1)):
        return None
    if values.ndim == 2 and values.shape[int(time_major)] != rows:
        return None
    table = values.reshape(-1, rows).T if time_major else values.reshape(rows, -1)
    return table[:, : length - 1]


def _predicted(place: int, tokens: Tensor, time_major: bool, targets: Targets) -> _Text | None:
    tokens = tokens.T if time_major else tokens
    if tokens.shape[1] < 3 or (classes := _as_table(targets.classes, tokens, time_major)) is None:
        return None
    classes = classes.to(tokens.device)
    counted = classes != targets.ignored
    scored = counted & (classes == tokens[:, 1:])
    # One miss in a row is allowed: the last target may be an end mark that the input lacks.
    if (counted & ~scored).sum(1).max() > 1 or len(classes[scored].unique()) < 2:
        return None
    # A target that is the present token too tells nothing. Another is the next one by chance as
    # often as it stands in the text.
    telling = counted & (classes != tokens[:, :-1])
    if not (hits := int((scored & telling).sum())):
        return None
    values, counts = tokens.unique(return_counts=True)
    times = counts[torch.searchsorted(values, classes[scored & telling].to(values))]
    if not is_beyond_chance(hits, int(telling.sum()), int(times.sum()) / hits / tokens.numel()):
        return None
    return _Text(place, time_major, tokens, scored, targets)


def _is_fed_its_labels(call: Call, text: _Text) -> bool:
    """Whether a decoder makes its own input from the labels, so that the text is an encoder's."""
    classes = text.targets.classes.flatten()
    for place, labels in enumerate(call.inputs):
        if place == text.place or labels.numel() != len(classes):
            continue
        if (labels.flatten().to(classes) == classes)[classes != text.targets.ignored].all():
            other = labels.where(labels < 0, labels.max() - labels)
            if call.unchanged.gaps(call.replay(Change({place: other}))).any():
                return True
    return False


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
            if origin is None or not _confuses_axes(origin, len(chosen), axis in loaded):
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


def _confuses_axes(origin: Origin, rows: int, loaded: bool) -> bool:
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
        if origin and _is_padding_mistake(origin, padded, inverted):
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


def _is_padding_mistake(origin: Origin, padded: _Padded, inverted: bool) -> bool:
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
