"""Finding the operation at which a change first reaches values that it should not."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.frames import drops_result
from buglab.probe.recorder import Stacks, WeakMap
from buglab.probe.replay.call import Call, Change
from buglab.probe.tensors import is_data, is_square
from buglab.trace.experiments import Mixing
from buglab.trace.sites import Stack

_KINDS = {
    name: kind
    for kind, names in {
        Mixing.RESHAPE: "view reshape view_as reshape_as unflatten",
        Mixing.RECURRENCE: "lstm gru rnn_tanh rnn_relu",
        Mixing.ATTENTION: "multi_head_attention_forward scaled_dot_product_attention",
        Mixing.SOFTMAX: "softmax log_softmax",
        Mixing.PRODUCT: "matmul __matmul__ bmm baddbmm einsum",
        Mixing.SUM: "sum",
        Mixing.STATISTIC: "mean std var max amax min amin norm normalize adaptive_avg_pool1d "
        "adaptive_max_pool1d",
        Mixing.SELECTION: "__getitem__ select",
        Mixing.WINDOW: "conv1d conv2d avg_pool1d max_pool1d unfold",
    }.items()
    for name in names.split()
}


@dataclass
class Step:
    """One tensor that an operation made."""

    name: str
    stack: Stack
    layer: nn.Module | None
    parents: list[int]
    shape: tuple[int, ...]
    given: tuple[int, ...]  # the shape of its first argument
    zeros: float  # the share of its values that are zero
    slices: list[Tensor]  # for each axis, a checksum of each slice along it
    from_weights: bool
    from_inputs: bool
    dropped: bool  # its statement threw it away
    masks: bool  # it applies a table of two values to activations
    open_mask: bool  # that is square, and treats a later position like the present one

    @property
    def kind(self) -> Mixing:
        return _KINDS.get(self.name, Mixing.OTHER)

    @property
    def swaps_axes(self) -> bool:
        """Whether it reshapes to what a transpose would give."""
        before, after = self.given[:2], self.shape[:2]
        return self.kind is Mixing.RESHAPE and before != after and before == after[::-1]


class Tape:
    """The operations of one replay. It keeps checksums, and no activation."""

    def __init__(self, call: Call, change: Change, stacks: Stacks) -> None:
        self.steps: list[Step] = []
        self._stacks, self._made_by = stacks, WeakMap[int]()
        self._inputs = {id(each) for each in (*call.inputs, *change.inputs.values())}
        self.output = call.replay(change, self._note)

    def place_of(self, tensor: Tensor) -> int | None:
        return self._made_by.get(tensor)

    def _note(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        given = tensors.tensors_in(args)
        made = given[:1] if name == "__setitem__" else tensors.tensors_in(result)
        parents = [place for each in given if (place := self.place_of(each)) is not None]
        from_weights = any(isinstance(each, nn.Parameter) and each.requires_grad for each in given)
        from_weights |= any(self.steps[place].from_weights for place in parents)
        from_inputs = any(id(each) in self._inputs for each in given)
        from_inputs |= any(self.steps[place].from_inputs for place in parents)
        frames = self._stacks.user_frames(sys._getframe())
        is_dropped = bool(frames) and drops_result(frames[0], name)
        masks = list(filter(self._is_mask, given)) if from_weights else []
        for tensor in made:
            values = tensors.dense(tensor).real.float() + 0.0  # which turns -0.0 into 0.0
            bits = values.contiguous().view(torch.int32)
            others = [[b for b in range(bits.ndim) if b != a] for a in range(bits.ndim)]
            self._made_by[tensor] = len(self.steps)
            self.steps.append(
                Step(
                    name,
                    self._stacks.current(),
                    _running_layer(),
                    parents,
                    tuple(tensor.shape),
                    tuple(given[0].shape) if given else (),
                    float((values == 0).float().mean()),
                    [bits.sum(axes) if axes else bits for axes in others] or [bits[None]],
                    from_weights,
                    from_inputs,
                    is_dropped and not any(tensor is each for each in given),
                    bool(masks),
                    any(map(_is_open, masks)),
                )
            )

    def _is_mask(self, tensor: Tensor) -> bool:
        place = self.place_of(tensor)
        if not is_data(tensor) or (place is not None and self.steps[place].from_weights):
            return False
        if tensor.numel() < 2 or tensor.is_complex():
            return False
        return bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


def _is_open(mask: Tensor) -> bool:
    if not is_square(mask):
        return False
    square = mask[(0,) * (mask.ndim - 2)]
    return bool((square == square[0, 0]).triu(1).any())


def _running_layer() -> nn.Module | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not Call.replay.__code__:
        if frame.f_code is nn.Module._call_impl.__code__:
            layer: nn.Module = frame.f_locals["self"]
            return layer
        frame = frame.f_back
    return None


# Given the slices along one axis that each of two changes has reached: does it keep them apart?
Apart = Callable[[Tensor, Tensor], bool]


def by_share(share: float) -> Apart:
    """The first change spares this share of the slices. The second may reach any."""

    def apart(first: Tensor, second: Tensor) -> bool:
        return int((second & ~first).sum()) >= share * int((first | second).sum()) - 1e-6

    return apart


@dataclass(frozen=True)
class Origin:
    step: Step
    kind: Mixing
    zeros: float  # the largest share of zeros in what that step was given
    cause: Step | None = None  # another step, which left this one to leak


def find_origin(
    call: Call, stacks: Stacks, leaking: Change, rest: Change, apart: Apart
) -> Origin | None:
    """Follow a leak back from the output, for as long as no axis keeps the two changes apart.

    `rest` changes the part of the input that `leaking` leaves. Going backwards passes over what
    mixes harmlessly, such as attention scores before their mask.
    """
    base, first, second = (Tape(call, change, stacks) for change in (Change(), leaking, rest))
    steps, end = base.steps, base.place_of(base.output.values)
    plans = [[(step.name, step.shape) for step in tape.steps] for tape in (base, first, second)]
    if end is None or not plans[0] == plans[1] == plans[2]:
        return None

    def leaks(place: int) -> bool:
        axes = zip(*(tape.steps[place].slices for tape in (base, first, second)), strict=True)
        reached = [(one != was, other != was) for was, one, other in axes]
        return bool(reached[0][0].any()) and not any(apart(*pair) for pair in reached)

    chain, pending = set[int](), [end]
    while pending:
        if (place := pending.pop()) not in chain and leaks(place):
            chain.add(place)
            pending += steps[place].parents
    if not chain:
        return None
    root, *later = (steps[place] for place in sorted(chain))
    parents = [steps[place] for place in root.parents]
    zeros = max((parent.zeros for parent in parents), default=0.0)
    # Where one size divides the other, a wrong reshape still leaves an axis that parts them.
    if swap := next((parent for parent in parents if parent.swaps_axes), None):
        return Origin(swap, Mixing.RESHAPE, zeros)
    scores = [step for step in later if step.shape == root.shape]
    if root.kind is Mixing.PRODUCT and any(step.kind is Mixing.SOFTMAX for step in scores):
        masking = next((step for step in scores if step.masks), root)
        return Origin(masking, Mixing.ATTENTION, zeros, _dropped_change(steps))
    cause = _dropped_change(steps) or _alignment(root, parents, later) or _weak_mask(root, steps)
    return Origin(root, root.kind, zeros, cause)


def _dropped_change(steps: list[Step]) -> Step | None:
    """A step that would have changed a tensor's values, had it been made in place."""
    for step in steps:
        if step.dropped and step.shape == step.given:
            before = steps[step.parents[0]].slices[0] if step.parents else None
            if before is None or not torch.equal(before, step.slices[0]):
                return step
    return None


def _weak_mask(root: Step, steps: list[Step]) -> Step | None:
    """The masking of scores whose softmax still gave weight to what was to be left out."""
    earlier = steps[: max(root.parents, default=-1) + 1]
    weighings = [root, *(step for step in reversed(earlier) if not step.zeros)]
    softmax = next((step for step in weighings if step.kind is Mixing.SOFTMAX), None)
    scores = [steps[place] for place in softmax.parents] if softmax else []
    return next((step for step in scores if step.masks), None)


def _alignment(root: Step, parents: list[Step], later: list[Step]) -> Step | None:
    """The padding before a sliding window, or the cut after it, which decides what it looks at."""
    if root.kind is not Mixing.WINDOW:
        return None
    cuts = (
        step
        for step in later
        if step.given[-1:] == root.shape[-1:] > step.shape[-1:] == root.given[-1:]
    )
    return next((step for step in parents if step.name == "pad"), None) or next(cuts, None)


@dataclass(frozen=True)
class Leak:
    gap: float  # how far the outputs that should have stayed moved, as a share of the largest
    origin: Origin | None
    changed: int  # how many positions or rows
    of: int
    inverted: bool = False  # and the real positions had no effect
