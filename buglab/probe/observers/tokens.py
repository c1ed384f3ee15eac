"""How the targets of a loss over sequences line up with the tokens and their padding."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from buglab.analysis.row_sets import is_beyond_chance
from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.gradients import nodes_below
from buglab.probe.recorder import Observation
from buglab.probe.tensors import Array
from buglab.trace.events import Forward, Loss, TokenTargets

_OFFSETS = (1, 0, 2, -1)  # where several fit, as in a text that repeats, the first counts
_LONGEST_GAP = 2  # a model that shifts its own labels scores one position fewer than it embeds
_LEAST_MATCHES, _LEAST_POSITIONS = 8, 3
_INSPECTED_CALLS = 6  # from each call site
_INSPECTED_STEPS = 8
_MOST_LOOKUPS = 8


@dataclass
class Layout:
    """Tokens and their targets, each with a row for a sequence."""

    tokens: Array
    targets: Array
    counted: Array
    indices: Array  # of each target in the flattened tensor that the loss was given
    is_time_first: bool
    first_row: int  # of the embedded batch
    is_whole_batch: bool  # and the targets are flattened in the same order as the tokens

    @property
    def length_gap(self) -> int:
        return int(self.tokens.shape[1] - self.targets.shape[1])

    @cached_property
    def offset(self) -> int | None:
        """How many positions ahead of each target its own token stands in the input."""
        for offset in _OFFSETS:
            tokens, is_inside = self._ahead(offset)
            compared = self.counted & is_inside
            compared[:, 0] = False  # a start token may have been put at the first position
            targets = self.targets[compared]
            is_varied = len(targets) >= _LEAST_MATCHES and targets.min() < targets.max()
            if is_varied and (targets == tokens[compared]).all():
                return offset
        return None

    @cached_property
    def next_token_hits(self) -> Array:
        """Which targets count, and are the input's next token."""
        tokens, is_inside = self._ahead(1)
        hits: Array = self.counted & is_inside & (self.targets == tokens)
        return hits

    @property
    def predicts_next_tokens(self) -> bool:
        """Like an `offset` of 1, for a single batch that may have very few targets."""
        hits, counted = self.next_token_hits, self.counted & self._ahead(1)[1]
        # One miss in a row is allowed: the last target may be an end mark that the input lacks.
        if (counted & ~hits).sum(1).max() > 1 or len(np.unique(self.targets[hits])) < 2:
            return False
        # A target that is the present token too tells nothing. Another is the next one by chance as
        # often as it stands in the text.
        telling = counted & (self.targets != self._ahead(0)[0])
        found = self.targets[hits & telling]
        values, counts = np.unique(self.tokens, return_counts=True)
        return len(found) > 0 and is_beyond_chance(
            len(found),
            int(telling.sum()),
            float(counts[np.searchsorted(values, found)].mean()) / self.tokens.size,
        )

    def arrange(self, values: Array) -> Array | None:
        """Lay out a value for each position, or for all but the last, as the tokens are."""
        rows, length = self.tokens.shape
        if values.size not in (rows * length, rows * (length - 1)):
            return None
        if values.ndim == 2 and values.shape[self.is_time_first] != rows:
            return None
        return values.reshape(-1, rows).T if self.is_time_first else values.reshape(rows, -1)

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        return self.offset == 1, self.offset is not None, self._padding is not None

    @property
    def is_scattered(self) -> bool:
        """Whether most targets are ignored, and those that count are not side by side."""
        starts = (self.counted[:, 1:] & ~self.counted[:, :-1]).sum()
        return bool(self.counted.mean() < 0.5 and 2 * starts > self.counted.sum())

    def inner_target(self) -> tuple[int, int] | None:
        """Pick a counted target that has real tokens before it and after it."""
        is_inner = self.counted & self._ahead(2)[1]
        if self._padding is not None:
            is_inner &= self._ahead(2)[0] != self._padding[0]
        is_inner[:, :1] = False
        spots = np.argwhere(is_inner)
        return (int(spots[0, 0]), int(spots[0, 1])) if len(spots) else None

    def describe_padding(self, event: TokenTargets, masks: Sequence[Array], ignored: int) -> None:
        if self._padding is None:
            return
        event.pad, is_padding = self._padding
        length = self.targets.shape[1]
        # Between two pads, a target is padding whichever way the labels are shifted.
        deep = is_padding & np.roll(is_padding, 1, 1) & np.roll(is_padding, -1, 1)
        trained = self.targets[deep[:, :length] & self.counted]
        event.padded = int(deep[:, :length].sum())
        event.padded_counted = len(trained) if len(np.unique(trained)) == 1 else 0
        if self.offset != 1:
            return
        is_real = ~is_padding
        last_tokens = self.tokens[:, :-1][is_real[:, :-1] & is_padding[:, 1:]]
        event.pad_ends_text = len(np.unique(last_tokens)) > 1 and not is_padding[:, 0].any()
        for whole in (mask.T if self.is_time_first else mask for mask in masks):
            mask = whole[self.first_row : self.first_row + len(is_real)]
            if mask.shape == is_real.shape and not mask.all() and is_padding[mask == 0].all():
                is_real, event.pad_ends_text = mask != 0, False
        following, is_inside = self._ahead(1)
        next_is_real = np.roll(is_real, -1, 1)[:, :length] & is_inside & is_real[:, :length]
        lost = next_is_real & ~self.counted
        # A prompt is ignored on purpose. The end of an answer, or the pad's id in a text, is not.
        is_last = ~np.roll(is_real, -2, 1)[:, :length] & self._ahead(2)[1]
        ends = next_is_real & is_last & np.roll(self.counted, 1, 1)
        if ends.any() and lost[ends].all():
            event.real_ignored = int(ends.sum())
        elif ignored == event.pad:
            event.real_ignored = int((lost & (following == ignored)).sum())

    def _ahead(self, offset: int) -> tuple[Array, Array]:
        """Give the token this far ahead of each target, and whether there is one."""
        positions = np.arange(self.targets.shape[1]) + offset
        is_inside = (positions >= 0) & (positions < self.tokens.shape[1])
        tokens = self.tokens.take(positions, axis=1, mode="clip")
        return tokens, np.broadcast_to(is_inside, tokens.shape)

    @cached_property
    def _padding(self) -> tuple[int, Array] | None:
        """Find the token that fills one end of the rows, each to another length, and where."""
        for side in (-1, 1):
            tokens = self.tokens[:, ::side]
            values, counts = np.unique(tokens[:, 0], return_counts=True)
            pad = values[counts.argmax()]
            filled = np.logical_and.accumulate(tokens == pad, axis=1)
            repeats = tokens[:, 1:] == tokens[:, :-1]
            # Sorted or slowly changing sequences repeat their other tokens too.
            stands_out = filled[:, 1:].sum() > (repeats & ~filled[:, 1:]).sum()
            if stands_out and len(np.unique(filled.sum(1))) > 2:
                return int(pad), filled[:, ::side]
        return None


def layouts(tokens: Array, targets: Array, counted: Array) -> Iterator[Layout]:
    """Yield each way to read the targets as one for each position of some of these sequences."""
    for is_time_first, grid in ((False, tokens), (True, tokens.T)):
        for scored in range(max(2, grid.shape[1] - _LONGEST_GAP), grid.shape[1] + 1):
            rows, rest = divmod(targets.size, scored)
            if rest or not 0 < rows <= len(grid):
                continue
            order = np.arange(targets.size)
            orders = [order.reshape(rows, scored), order.reshape(scored, rows).T]
            # A loss may take the first or the last rows only, such as a pair's chosen answers.
            for start in {0, len(grid) - rows}:
                for indices in orders[::-1] if is_time_first else orders:
                    laid_out = targets.take(indices), counted.take(indices), indices
                    is_whole = indices is orders[is_time_first] and rows == len(grid)
                    part = grid[start : start + rows]
                    layout = Layout(part, *laid_out, is_time_first, start, is_whole)
                    # Only matching tokens show a slice, or a flattening along the other axis.
                    if is_whole or layout.offset is not None:
                        yield layout


@dataclass
class _Lookup:
    """A call of `embedding`."""

    tokens: Array
    node: int | None  # the sequence number of its autograd node
    padding_idx: int | None


class TokenObserver:
    def __init__(self, context: Context, *, may_differentiate: bool) -> None:
        """Only an inspection run may make a backward pass that the script did not ask for."""
        self._may_differentiate = may_differentiate
        self._recorder = recorder = context.recorder
        self._lookups: list[_Lookup] = []
        self._masks: list[Array] = []
        self._calls = Counter[int]()
        self._is_scored = False
        context.on_batch.append(self._given)
        context.on_targets.append(self._scored)
        recorder.patch(nn.functional, "embedding", self._embedded)

    def _given(self, forward: Forward, inputs: Sequence[Tensor]) -> None:
        self._forget_scored()
        if self._is_inspecting():
            arrays = (tensors.array_of(each) for each in inputs if _is_grid(each))
            masks = [array for array in arrays if array.min() >= 0 and array.max() == 1]
            self._masks = masks or self._masks

    def _scored(self, loss: Loss, given: Tensor, target: Tensor, options: dict[str, Any]) -> None:
        site, self._is_scored = id(loss.stack), True
        if loss.function not in ("cross_entropy", "nll_loss") or target.is_floating_point():
            return
        if not (loss.graph and self._is_inspecting()) or self._calls[site] >= _INSPECTED_CALLS:
            return
        self._calls[site] += 1
        values, ignored = tensors.array_of(target), options.get("ignore_index", -100)
        counted = values != ignored
        if isinstance(weight := options.get("weight"), Tensor):
            counted &= tensors.values_of(weight).take(values, mode="clip") != 0
        event = TokenTargets(loss.step, loss.stack, values.size, int(counted.sum()))
        self._recorder.events.append(event)
        found = [
            (layout, lookup)
            for lookup in self._lookups
            for layout in layouts(lookup.tokens, values, counted)
            if layout.targets.shape[1] >= _LEAST_POSITIONS
        ]
        if not (found and event.counted):
            return
        layout, lookup = max(found, key=lambda pair: pair[0].rank)
        event.offset, event.length_gap = layout.offset, layout.length_gap
        event.scattered, event.ignore_index = layout.is_scattered, int(ignored)
        event.adjacent = bool(layout.indices[0, 1] == 1)
        # Targets that are scored one by one may be masked afterwards.
        if options.get("reduction") != "none":
            layout.describe_padding(event, self._masks, ignored)
            event.pad_ends_text &= event.pad != lookup.padding_idx
        # Not at first: a branch that starts at zero would hide what it reads.
        if layout.offset not in (None, 1) and self._may_differentiate and loss.step:
            event.sees_ahead = _sees_ahead(given, values, layout, lookup)

    def _is_inspecting(self) -> bool:
        return self._recorder.step < _INSPECTED_STEPS and torch.is_grad_enabled()

    def _forget_scored(self) -> None:
        if self._is_scored:
            self._lookups, self._masks, self._is_scored = [], [], False

    def _embedded(self, tokens: Any = None, /, *args: Any, **kwargs: Any) -> Observation | None:
        if not (self._is_inspecting() and _is_grid(tokens)):
            return None
        return self._look_up(tokens, args[1] if len(args) > 1 else kwargs.get("padding_idx"))

    def _look_up(self, tokens: Tensor, padding_idx: int | None) -> Observation:
        self._forget_scored()
        node = (yield None).grad_fn
        number = None if node is None else node._sequence_nr()
        lookup = _Lookup(tensors.array_of(tokens), number, padding_idx)
        self._lookups = [*self._lookups[1 - _MOST_LOOKUPS :], lookup]


def _is_grid(value: Any) -> bool:
    is_table = tensors.is_strided(value) and value.ndim == 2 and value.numel() > 0
    return is_table and not value.is_floating_point()


def _sees_ahead(logits: Tensor, targets: Array, layout: Layout, lookup: _Lookup) -> int | None:
    """Differentiate one prediction, and find the last token that it depends on."""
    nodes = list(nodes_below([logits]))
    embedding = next((node for node in nodes if node._sequence_nr() == lookup.node), None)
    spot = layout.inner_target()
    # A function written in Python may do anything when it runs, or refuse to run twice.
    if embedding is None or spot is None or any(isinstance(n, BackwardCFunction) for n in nodes):
        return None
    row, position = spot
    index = [int(i) for i in np.unravel_index(layout.indices[row, position], targets.shape)]
    logit = logits[(index[0], int(targets[tuple(index)]), *index[1:])]
    (gradient,) = torch.autograd.grad(logit, [GradientEdge(embedding, 0)], retain_graph=True)
    reached = tensors.array_of((gradient != 0).any(-1))
    seen = np.flatnonzero((reached.T if layout.is_time_first else reached)[layout.first_row + row])
    return int(seen[-1]) - position if len(seen) else None
