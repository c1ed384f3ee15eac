"""Finding the operation at which a change first reaches values that it should not.

Here an operation is a function that the model calls, and not an operator below it: a reshape that
the script wrote can be the mistake, and one inside `matmul` cannot.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.frames import drops_result
from buglab.probe.inspection.experiment import Scene
from buglab.probe.inspection.tape import Dataflow, Value
from buglab.probe.replay.call import Change
from buglab.probe.tensors import is_data, is_square
from buglab.trace.experiments import Dependence, Experiment, Mixing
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


@dataclass(eq=False)
class Step:
    """One tensor that an operation made, with what was measured of it."""

    name: str
    stack: Stack
    layer: nn.Module | None
    parents: list["Step"]
    shape: tuple[int, ...]
    given: tuple[int, ...]  # the shape of its first argument
    zeros: float  # the share of its values that are zero
    slices: list[Tensor]  # for each axis, a checksum of each slice along it
    from_weights: bool
    from_inputs: bool
    dropped: bool  # its statement threw it away
    masks: bool  # it applies a table of two values to activations
    open_mask: bool  # that table is square, and treats a later position like the present one

    @property
    def kind(self) -> Mixing:
        return _KINDS.get(self.name, Mixing.OTHER)

    @property
    def swaps_axes(self) -> bool:
        """Whether it reshapes to what a transpose would give."""
        before, after = self.given[:2], self.shape[:2]
        return self.kind is Mixing.RESHAPE and before != after and before == after[::-1]


class TapedReplay(Dataflow):
    """The dataflow of one replay. It keeps checksums, and no activation."""

    def __init__(self, scene: Scene, change: Change) -> None:
        super().__init__(scene.context)
        self._call = call = scene.call
        self._inputs = {id(each) for each in (*call.inputs, *change.inputs.values())}
        self.steps: dict[Value, Step] = {}
        self.output = call.replay(change, self._note)

    def step_of(self, tensor: Tensor) -> Step | None:
        return self.steps.get(self.value_of(tensor))

    def _note(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        given = tensors.tensors_in(args)
        if not (made := given[:1] if name == "__setitem__" else tensors.tensors_in(result)):
            return
        operation = self._record(name, list(given), in_place=False)
        parents = [self.steps[each] for each in operation.inputs if each.made_by]
        from_weights = any(isinstance(each, nn.Parameter) and each.requires_grad for each in given)
        from_weights |= any(each.from_weights for each in parents)
        from_inputs = any(id(each) in self._inputs for each in given)
        from_inputs |= any(each.from_inputs for each in parents)
        frames = self._context.recorder.stacks.user_frames(sys._getframe())
        is_dropped = bool(frames) and drops_result(frames[0], name)
        masks = list(filter(self._is_mask, given)) if from_weights else []
        self._note_outputs(operation, made, [])
        for tensor in made:
            values = tensors.dense(tensor).real.float() + 0.0  # which turns -0.0 into 0.0
            bits = values.contiguous().view(torch.int32)
            others = [[b for b in range(bits.ndim) if b != a] for a in range(bits.ndim)]
            self.steps[self.value_of(tensor)] = Step(
                name,
                operation.stack,
                self._call.running_layer(),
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

    def _is_mask(self, tensor: Tensor) -> bool:
        if not is_data(tensor) or tensor.numel() < 2 or tensor.is_complex():
            return False
        if (step := self.step_of(tensor)) and step.from_weights:
            return False
        return bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


def _is_open(mask: Tensor) -> bool:
    if not is_square(mask):
        return False
    square = mask[(0,) * (mask.ndim - 2)]
    return bool((square == square[0, 0]).triu(1).any())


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


def find_origin(scene: Scene, leaking: Change, rest: Change, apart: Apart) -> Origin | None:
    """Follow a leak back from the output, for as long as no axis keeps the two changes apart.

    `rest` changes the part of the input that `leaking` leaves. Going backwards passes over what
    mixes harmlessly, such as attention scores before their mask.
    """
    tapes = [TapedReplay(scene, change) for change in (Change(), leaking, rest)]
    steps, first, second = (list(tape.steps.values()) for tape in tapes)
    end = tapes[0].step_of(tapes[0].output.values)
    plans = [[(step.name, step.shape) for step in each] for each in (steps, first, second)]
    if end is None or not plans[0] == plans[1] == plans[2]:
        return None
    changed = dict(zip(steps, zip(first, second, strict=True), strict=True))

    def leaks(step: Step) -> bool:
        axes = zip(step.slices, *(each.slices for each in changed[step]), strict=True)
        reached = [(one != was, other != was) for was, one, other in axes]
        return bool(reached[0][0].any()) and not any(apart(*pair) for pair in reached)

    chain, pending = set[Step](), [end]
    while pending:
        if (step := pending.pop()) not in chain and leaks(step):
            chain.add(step)
            pending += step.parents
    if not chain:
        return None
    root, *later = (step for step in steps if step in chain)
    parents = root.parents
    zeros = max((parent.zeros for parent in parents), default=0.0)
    # Where one size divides the other, a wrong reshape still leaves an axis that separates them.
    if swap := next((parent for parent in parents if parent.swaps_axes), None):
        return Origin(swap, Mixing.RESHAPE, zeros)
    scores = [step for step in later if step.shape == root.shape]
    if root.kind is Mixing.PRODUCT and any(step.kind is Mixing.SOFTMAX for step in scores):
        masking = next((step for step in scores if step.masks), root)
        return Origin(masking, Mixing.ATTENTION, zeros, _dropped_change(steps))
    cause = _dropped_change(steps) or _alignment(root, later) or _weak_mask(root, steps)
    return Origin(root, root.kind, zeros, cause)


def _dropped_change(steps: list[Step]) -> Step | None:
    """A step that would have changed a tensor's values, had it been made in place."""
    for step in steps:
        if step.dropped and step.shape == step.given:
            before = step.parents[0].slices[0] if step.parents else None
            if before is None or not torch.equal(before, step.slices[0]):
                return step
    return None


def _weak_mask(root: Step, steps: list[Step]) -> Step | None:
    """The masking of scores whose softmax still gave weight to what was to be left out."""
    earlier = steps[: max(map(steps.index, root.parents), default=-1) + 1]
    weighings = [root, *(step for step in reversed(earlier) if not step.zeros)]
    softmax = next((step for step in weighings if step.kind is Mixing.SOFTMAX), None)
    return next((step for step in softmax.parents if step.masks), None) if softmax else None


def _alignment(root: Step, later: list[Step]) -> Step | None:
    """The padding before a sliding window, or the cut after it, which decides what it looks at."""
    if root.kind is not Mixing.WINDOW:
        return None
    cuts = (
        step
        for step in later
        if step.given[-1:] == root.shape[-1:] > step.shape[-1:] == root.given[-1:]
    )
    return next((step for step in root.parents if step.name == "pad"), None) or next(cuts, None)


def blame(scene: Scene, found: Dependence, origin: Origin | None) -> Dependence:
    """Complete a dependence with its call, the operation at which it begins and the line to fix."""
    found.called_at, found.model = scene.call.event.stack, scene.call.event.model
    found.stack = found.stack or found.called_at
    if origin is None:
        return found
    step = origin.step
    found.mixing, found.operation = origin.kind, step.name.strip("_")
    found.layer, found.open_mask = type(step.layer).__name__, step.open_mask
    built = _built_at(scene, step.layer) if step.layer is not None else ()
    depth = len(scene.context.recorder.stacks.current())
    if len(step.stack) > depth:
        found.stack = step.stack
    elif built and origin.kind is not Mixing.OTHER:  # the whole model is a library's
        found.stack = built
    if (cause := origin.cause) and len(cause.stack) > depth:
        found.stack, found.called_at = cause.stack, found.stack
        found.dropped = cause.name if cause.dropped else ""
        found.before_softmax = cause.masks
    elif built and _is_built_wrong(origin, found.experiment):
        found.stack, found.called_at = built, found.stack
    return found


def _built_at(scene: Scene, layer: nn.Module) -> Stack:
    """For attention that a stack of layers has copied, find where the original was built."""
    built = scene.structure.built_at(layer)
    if isinstance(layer, nn.MultiheadAttention):
        alike = scene.structure.attention_built_at[layer.batch_first]
        return built if built in alike or not alike else alike[-1]
    return built


def _is_built_wrong(origin: Origin, experiment: Experiment) -> bool:
    """Whether the leak is in how one of torch's layers was set up, and not in what it is given."""
    if origin.kind in (Mixing.ATTENTION, Mixing.RECURRENCE) and experiment is Experiment.OTHER_ROWS:
        return True
    layer = origin.step.layer
    is_of_axes = experiment in (Experiment.LATER_TOKENS, Experiment.OTHER_ROWS)
    return is_of_axes and layer is not None and not can_mix(layer)


def can_mix(module: nn.Module) -> bool:
    """Whether it is more than a single layer of torch's, such as an embedding or a head."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return not is_torchs or bool(module._modules)
