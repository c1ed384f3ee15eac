"""Find the statement that made a mistake in the data, from the lineage that a second run records.

A chain lists a value's ancestors, earliest first, and ends with the value. Each `where_` function
returns the call stack to blame and then others worth showing, or nothing if it cannot tell. If
the lineage shows that there is no mistake, it returns the reason.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise

from buglab.trace.events import Event, Forward
from buglab.trace.sites import Stack
from buglab.trace.watch import Call, Lineage, Sought, Value

Chain = list[Value]


@dataclass(frozen=True)
class Followed:
    """A call of the model or the loss, with the ancestors of its data."""

    lineage: Lineage
    chain: Chain
    inputs: list[Chain]

    @property
    def dropped(self) -> list[Stack]:
        """The statements that computed from this data, and threw the result away."""
        return [
            value.route
            for number, value in enumerate(self.lineage.values)
            if value.dropped and _shared(self.lineage.chain(number), self.chain)
        ]


@dataclass(frozen=True)
class Inquiry:
    """A question that a second run can answer. `locate` gets a `Followed` for each call."""

    locate: Callable[..., Sequence[Stack] | str]
    calls: tuple[Sought, ...]

    @staticmethod
    def about(locate: Callable[..., Sequence[Stack] | str], *calls: Event) -> "Inquiry":
        """Ask about these calls. A `Forward` is a call of a model, and any other is of a loss."""
        sought = (
            Sought(each.stack, each.step, Call.MODEL if isinstance(each, Forward) else Call.LOSS)
            for each in calls
        )
        return Inquiry(locate, tuple(sought))

    def answer(self, lineage: Lineage) -> list[Stack] | str:
        followed = {
            each.sought: Followed(
                lineage, lineage.chain(each.value), [lineage.chain(at) for at in each.inputs]
            )
            for each in lineage.reached
        }
        if not followed.keys() >= set(self.calls):
            return []
        answer = self.locate(*map(followed.get, self.calls))
        return answer if isinstance(answer, str) else list(filter(None, answer))


def _shared(one: Chain, other: Chain) -> int:
    """Count the ancestors that two chains have in common."""
    return sum(a is b for a, b in zip(one, other, strict=False))


def where_targets_diverge(loss: Followed) -> list[Stack]:
    """The statement that shifts the input tokens, or first treats the targets differently."""
    if not loss.inputs:
        return []
    tokens = max(loss.inputs, key=lambda chain: _shared(chain, loss.chain))
    depth = _shared(tokens, loss.chain)
    return [
        *(value.route for value in tokens[depth:] if value.skips_first),
        loss.chain[depth].route,
    ]


def where_inputs_diverge(loss: Followed) -> list[Stack]:
    """The statement that threw away a change to the inputs, or that first made them differ."""
    if not loss.inputs:
        return []
    *earlier, call = loss.inputs[0]
    own = earlier[_shared(earlier, loss.chain) :]
    return [*loss.dropped[-1:], *(value.route for value in own[:1]), call.route]


def where_targets_were_masked(loss: Followed) -> list[Stack]:
    """The statement that put negative numbers, which a loss ignores, among the targets."""
    return [
        value.route
        for parent, value in pairwise(loss.chain)
        if parent.shape == value.shape and value.least < min(parent.least, 0)
    ][-1:]


def where_mask_was_made(attention: Followed) -> list[Stack]:
    """The statement that gave the mask its pattern, or that created it if it has none."""
    squares = [value for value in attention.chain if value.shape[-2:-1] == value.shape[-1:]]
    return [next((value for value in squares if value.deviation), squares[0]).route]


def where_columns_were_chosen(loss: Followed) -> list[Stack]:
    """The statement that left the target among the inputs, or that took it from them."""
    if not loss.inputs:
        return []
    inputs = loss.inputs[0]
    depth = _shared(inputs, loss.chain)
    taken = loss.chain[depth].route
    is_table = len(inputs[-1].shape) == 2 and any(len(each.shape) == 2 for each in inputs[:depth])
    if depth and not is_table:  # a window of a series, which ends at its own target
        return [taken, *(value.route for value in inputs[depth:][:1])]
    steps = list(pairwise(inputs))[max(depth - 1, 0) :]
    narrowed = [value for parent, value in steps if value.shape[-1:] != parent.shape[-1:]]
    copied = [value for parent, value in steps if value.shape == parent.shape]
    chosen = narrowed[-1:] or (copied if depth else inputs)[:1]
    return [*(value.route for value in chosen), taken]


def where_rows_were_reordered(loss: Followed) -> list[Stack]:
    """The last statement that reorders the inputs or the targets, or else that picks a batch."""
    if not loss.inputs:
        return []
    depth = _shared(loss.inputs[0], loss.chain)
    sides = [list(pairwise(chain))[max(depth - 1, 0) :] for chain in (loss.inputs[0], loss.chain)]
    indices = [{value.index for _, value in steps} - {None} for steps in sides]
    alone = [
        (value, parent)
        for steps, others in zip(sides, indices[::-1], strict=True)
        for parent, value in steps
        if value.index not in others
    ]
    reordered = [value for value, parent in alone if _is_reordered(parent, value)]
    picked = [value for value, _ in alone if value.index is not None]
    cut = [value for parent, value in sides[1] if value.shape[:1] < parent.shape[:1]]
    return [value.route for value in (reordered or picked or cut)[::-1][:2]]


def _is_reordered(parent: Value, value: Value) -> bool:
    is_alike = _distance(parent, value) <= 1e-9 * (abs(value.mean) + value.deviation)
    return parent.shape == value.shape and parent.digest != value.digest and is_alike


def where_rows_were_split(training: Followed, validation: Followed) -> list[Stack]:
    """The later of the two statements that cut the sets, or their indices, from one whole.

    Where training takes its batches straight from the whole, it is the statement that does so.
    """
    lineage, batch = training.lineage, training.chain[-1].shape[:1]
    chains, cuts = (training.chain, validation.chain), list[Value]()
    while depth := _shared(*chains):
        whole = chains[0][depth - 1].shape
        ours, theirs = (
            next((v for v in chain[depth:] if v.shape[:1] != whole[:1]), None) for chain in chains
        )
        if ours is None or theirs is None:
            break
        if not (batch < ours.shape[:1] < whole[:1] and len(ours.shape) == len(whole)):
            is_batch = ours.shape[:1] <= batch or len(ours.shape) < len(whole)
            cuts = cuts or ([chains[0][depth], chains[1][depth]] if is_batch else [])
            break
        cuts = sorted((ours, theirs), key=lineage.values.index, reverse=True)
        chains = lineage.chain(ours.index), lineage.chain(theirs.index)
    return [
        _without_shared_frames(one.route, other.route)
        for one, other in zip(cuts, cuts[::-1], strict=True)
    ]


def where_scales_diverge(training: Followed, validation: Followed) -> list[Stack] | str:
    """The statement that rescales validation alone, or where it skips training's rescaling."""
    ours, theirs = training.chain, validation.chain
    depth, gap = _shared(ours, theirs), _distance(ours[-1], theirs[-1])
    # A library may have normalised data that are not followed from their start.
    is_followed = depth or ours[0].operation in ("rand", "randn", "linspace", "arange")
    if is_followed and not _rescalings(ours, gap) and _is_wider(theirs[-1], ours[-1]):
        return "neither was normalised, so the evaluation is out of distribution"
    scaled, strayed = (_rescalings(chain, gap, depth) for chain in (ours, theirs))
    is_unfinished = any(_distance(each, theirs[-1]) < gap / 2 for each in ours)
    if strayed and not (scaled and is_unfinished):
        return [theirs[strayed[-1]].route]
    if not scaled:
        return [_without_shared_frames(theirs[depth].route, ours[depth].route)]
    scaling = ours[scaled[-1]].route
    return [*validation.dropped[-1:], _counterpart(ours[depth:], theirs[depth:], scaling), scaling]


def _rescalings(chain: Chain, gap: float, start: int = 0) -> list[int]:
    """The indices at which the values change to their final scale."""
    is_near = [_distance(each, chain[-1]) < gap / 2 for each in chain]
    return [at for at in range(max(start, 1), len(chain)) if is_near[at] and not is_near[at - 1]]


def _is_wider(one: Value, other: Value) -> bool:
    """Whether it is larger and further from standardised, which no normalisation would make it."""
    sizes = ([math.hypot(v.mean, v.deviation - unit) for v in (one, other)] for unit in (0, 1))
    return all(first > second for first, second in sizes)


def _distance(one: Value, other: Value) -> float:
    return math.hypot(one.mean - other.mean, one.deviation - other.deviation)


def _counterpart(ours: Chain, theirs: Chain, route: Stack) -> Stack:
    """Align the chains by their operations, and find the step of `theirs` that matches `route`."""
    at = max(index for index, value in enumerate(ours) if value.route == route)
    common = {value.route[-1:] for value in ours} & {value.route[-1:] for value in theirs}

    def steps(chain: Chain) -> list[object]:
        """Align shared lines by their location, and other lines by their operation."""
        return [(v.operation, v.route[-1:] in common and v.route[-1:]) for v in chain[:-1]]

    blocks = SequenceMatcher(None, steps(ours), steps(theirs), False).get_matching_blocks()
    # The last block is empty, and stands at the two calls of the model.
    pairs = [(a + step, b + step) for a, b, size in blocks for step in range(size or 1)]

    def nearness(pair: tuple[int, int]) -> tuple[int, bool, int]:
        sites = zip(ours[pair[0]].route, route, strict=False)
        is_same = [one.place == other.place for one, other in sites]
        return [*is_same, False].index(False), pair[0] >= at, -abs(pair[0] - at)

    one, other = max(pairs, key=nearness)
    return _without_shared_frames(theirs[other].route, ours[one].route)


def _without_shared_frames(route: Stack, other: Stack) -> Stack:
    """Drop the innermost frames that both call stacks share."""
    while len(route) > 1 and route[-1:] == other[-1:]:
        route, other = route[:-1], other[:-1]
    return route
