"""The replays that change a model's input: later tokens, other rows and padding."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.trials import Blocked
from buglab.probe.observers.tokens import Layout, layouts
from buglab.probe.replay.call import Call, Change, Targets
from buglab.probe.replay.leaks import Origin, blame, by_share, find_origin
from buglab.probe.tensors import Array
from buglab.trace.experiments import Dependence, Experiment, Mixing, Obstacle

NO_TARGET = -100
_MOST_INPUTS = 3


@dataclass(frozen=True)
class _Text:
    """An input whose next tokens are the targets."""

    index: int  # in `Call.inputs`
    layout: Layout
    targets: Targets

    def changed(self, call: Call, positions: slice) -> Change:
        # Tokens that are targets, and not the commonest: padding or a separator may move a mask.
        layout, tokens = self.layout, self.layout.tokens.copy()
        values, counts = np.unique(layout.targets[layout.next_token_hits], return_counts=True)
        middle = len(values) // 2
        one, other = values[counts.argsort(kind="stable")][middle - 1 : middle + 1]
        tokens[:, positions] = np.where(tokens[:, positions] == one, other, one)
        changed = torch.from_numpy(tokens.T if layout.is_time_first else tokens).contiguous()
        return Change({self.index: changed.to(call.inputs[self.index])})

    def by_position(self, logits: Tensor) -> list[Array]:
        """Lay out each position's largest value, in each way that fits. Empty for other logits."""
        vocabulary = self.targets.vocabulary
        if vocabulary is None:
            # A log-probability also depends on its own target, so it counts as the next position's.
            return [np.pad(tensors.array_of(logits)[:, :-1], ((0, 0), (1, 0)))]
        if logits.ndim == 3 and logits.shape[1] == vocabulary != logits.shape[2]:
            logits = logits.transpose(1, 2)
        if logits.shape[-1] != vocabulary or logits.ndim not in (2, 3):
            return []
        largest = tensors.array_of(logits.amax(-1))
        if (table := self.layout.arrange(largest)) is None:
            return []
        # Nothing tells which way round the logits of a square batch lie.
        return [table, table.T] if largest.shape == self.layout.tokens.shape[:1] * 2 else [table]


@experiment(Experiment.LATER_TOKENS, When.REPLAY, reads_tape=False)
def later_tokens(scene: Scene) -> Iterator[Dependence]:
    """A model that predicts the next token must not see later ones."""
    call, leaks = scene.call, []
    texts = _texts(call, call.targets) or _texts(call, call.implied_targets)
    for text in texts or _scored_by_the_model(call):
        tokens, scored = text.layout.tokens, text.layout.next_token_hits
        cut = min(statistics.median_low(scored.nonzero()[1].tolist()), tokens.shape[1] - 2) + 1
        if not text.by_position(call.unchanged.values):
            continue
        moved = call.gaps(text.changed(call, slice(cut, None)))
        # Padding on the left has nothing to attend to, so it may attend to everything.
        begun = (tokens != tokens[:, :1]).cumsum(1) > 0
        watched = scored[:, :cut] & begun[:, :cut]
        if not (moved.any() and watched.any()):  # labels move nothing: only the loss reads them
            continue
        gap = min(float(each[:, :cut][watched].max()) for each in text.by_position(moved))
        if gap <= call.unchanged.resolution:
            return  # any other such text is an encoder's, in a task of copying
        leaks.append((text, cut, gap))
    if not leaks or _is_fed_its_labels(call, leaks[0][0]):
        raise Blocked(Obstacle.NO_NEXT_TOKEN)
    text, cut, gap = leaks[0]
    length = text.layout.tokens.shape[1]
    later, earlier = text.changed(call, slice(cut, None)), text.changed(call, slice(cut))
    found = Dependence(Experiment.LATER_TOKENS, (), gap=gap, changed=length - cut, of=length)
    yield blame(scene, found, find_origin(scene, later, earlier, by_share(cut / length)))


def is_text(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype in (torch.int32, torch.int64)


def _texts(call: Call, losses: list[Targets]) -> list[_Text]:
    return [
        _Text(index, layout, targets)
        for targets in losses
        for classes in [tensors.array_of(targets.classes)]
        for index, tokens in enumerate(call.inputs)
        if is_text(tokens)
        for layout in layouts(tensors.array_of(tokens), classes, classes != targets.ignored)
        if layout.is_whole_batch and layout.arrange(classes) is not None
        if layout.predicts_next_tokens
    ]


def _scored_by_the_model(call: Call) -> list[_Text]:
    """Find the text of a model that returns each next token's log-probability, as trl's do."""
    for index, tokens in enumerate(call.inputs):
        if is_text(tokens) and tokens.min() >= 0 and len(tokens.unique()) > 2:
            scores = call.unchanged.values
            if scores.shape != tokens[:, 1:].shape or scores.max() > 0:
                break
            classes = tokens[:, 1:].where(scores.to(tokens.device) < 0, NO_TARGET)
            texts = _texts(call, [Targets(classes, NO_TARGET, None)])
            return [each for each in texts if each.index == index][:1]
    return []


def _is_fed_its_labels(call: Call, text: _Text) -> bool:
    """Whether a decoder makes its own input from the labels, so that the text is an encoder's."""
    classes = text.targets.classes.flatten()
    for index, labels in enumerate(call.inputs):
        if index == text.index or labels.numel() != len(classes):
            continue
        if (labels.flatten().to(classes) == classes)[classes != text.targets.ignored].all():
            other = labels.where(labels < 0, labels.max() - labels)
            if call.gaps(Change({index: other})).any():
                return True
    return False


@experiment(Experiment.OTHER_ROWS, When.REPLAY, reads_tape=False)
def other_rows(scene: Scene) -> Iterator[Dependence]:
    """In eval mode, a row's output must not depend on the other rows, where each is an example."""
    call = scene.call
    tables = [index for index, each in enumerate(call.inputs) if each.ndim >= 2]
    for index in tables[:_MOST_INPUTS]:
        batch = call.inputs[index]
        # The second axis may hold the rows, unless it holds the features.
        axes = [0, 1] if batch.ndim > 2 or not batch.is_floating_point() else [0]
        loaded = [axis for axis in axes if batch.shape[axis] in call.batch_sizes]
        suspects, apart = [], {}
        for axis in loaded or axes:
            chosen = torch.arange(batch.shape[axis], device=batch.device) % 3 == 0
            if len(chosen) < 2 or not _by_row(call.unchanged.values, batch, axis):
                continue
            gaps = call.gaps(_changed(call, index, axis, chosen))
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
            call.is_sequence_first = (index, min(apart, key=apart.__getitem__)) == (0, 1)
            return
        leaks = []
        for axis, chosen, gap in suspects:
            changes = (_changed(call, index, axis, rows) for rows in (chosen, ~chosen))
            origin = find_origin(scene, next(changes), next(changes), _disjoint)
            if origin is None or not _confuses_axes(origin, len(chosen), axis in loaded):
                raise Blocked(Obstacle.NO_SEPARATE_ROWS)
            found = Dependence(Experiment.OTHER_ROWS, (), gap=gap, of=len(chosen))
            found.changed = int(chosen.sum())
            leaks.append(blame(scene, found, origin))
        if leaks:
            yield leaks[0]
            return
    raise Blocked(Obstacle.NO_SEPARATE_ROWS)


def _changed(call: Call, index: int, axis: int, rows: Tensor) -> Change:
    """Give these rows their neighbours' values, which are sure to be valid."""
    batch = call.inputs[index].clone()
    batch.movedim(axis, 0)[rows] = batch.movedim(axis, 0).roll(1, 0)[rows]
    return Change({index: batch})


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

    index: int
    batch: Tensor
    axis: int  # of the rows
    row: int
    real: list[int]  # that row's positions, ending next to the padding
    padding: list[int]  # beginning next to the real ones

    def changed(self, positions: list[int]) -> Change:
        """Change the values there. For tokens change the embeddings, so that masks stay."""
        if self.batch.is_floating_point():
            return Change({self.index: self._disturbed(self.batch, positions)})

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


@experiment(Experiment.PADDING, When.REPLAY, reads_tape=False)
def padding(scene: Scene) -> Iterator[Dependence]:
    """Padding that a mask marks must not affect the output, and the real positions must."""
    call, ran = scene.call, False
    for padded in _padded_inputs(call):
        # A mask that is made from the tokens may take a real end mark for the first of the padding.
        real, blank = padded.real, padded.padding[1:]
        leaking = padded.changed(blank)
        gaps = call.gaps(leaking)
        gap, found = padded.reach(gaps, real), None
        if not gaps.any():  # the control: the same change to real positions must reach the output
            ran |= bool(call.gaps(padded.changed(real)).any())
        elif gap <= call.unchanged.resolution:
            ran, found = True, _only_padding_is_attended(scene, padded)
        elif not _moves_a_mask(call, leaking):
            ran, found = True, _padding_leaks(scene, padded, gap)
        if found:
            yield found
            return
    if not ran:
        raise Blocked(Obstacle.NO_MASK)


def _padding_leaks(scene: Scene, padded: _Padded, gap: float) -> Dependence | None:
    real, blank = padded.real, padded.padding[1:]
    rest, length = [*real, padded.padding[0]], len(real) + len(padded.padding)
    changes = padded.changed(blank), padded.changed(rest)
    origin = find_origin(scene, *changes, by_share(len(rest) / length))
    inverted = not padded.reach(scene.call.gaps(padded.changed(real[-1:])), real[:-1])
    if origin is None or not _is_padding_mistake(origin, padded, inverted):
        return None
    found = Dependence(Experiment.PADDING, (), gap=gap, changed=len(blank), of=length)
    found.inverted = inverted and origin.kind is not Mixing.SELECTION
    return blame(scene, found, origin)


def _only_padding_is_attended(scene: Scene, padded: _Padded) -> Dependence | None:
    """Under a causal mask an inverted one lets no padding through, but cuts off the real tokens."""
    call = scene.call

    def reach(positions: list[int]) -> float:
        return padded.reach(call.gaps(padded.changed(positions[::2])), positions[1::2])

    real, blank = sorted(padded.real), sorted(padded.padding)
    if reach(real) or (gap := reach(blank)) <= call.unchanged.resolution:
        return None
    even, odd = padded.changed(blank[::2]), padded.changed(blank[1::2])
    if _moves_a_mask(call, even):
        return None
    origin = find_origin(scene, even, odd, by_share(len(blank[1::2]) / len(blank)))
    if origin is None or origin.kind is not Mixing.ATTENTION:
        return None
    found = Dependence(Experiment.PADDING, (), gap=gap, inverted=True)
    found.changed, found.of = len(blank[::2]), len(real) + len(blank)
    return blame(scene, found, origin)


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
    for index, batch in enumerate(call.inputs):
        if batch.ndim != (3 if batch.is_floating_point() else 2) or batch.dtype is torch.bool:
            continue
        if batch.min() < 0 and batch.ndim == 2:  # labels
            continue
        found = (
            _marked(index, batch, axis, mask)
            for mask in (*call.inputs, *call.masks)
            if mask is not batch and mask.numel() == batch.shape[:2].numel()
            for axis in (0, 1)
        )
        if padded := next(filter(None, found), None):
            yield padded


def _marked(index: int, batch: Tensor, axis: int, mask: Tensor) -> _Padded | None:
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
                    return _Padded(index, batch, axis, row, order[:-count], order[-count:])
    return None
