"""The gradient is the loss's, by finite differences: for layers, and each custom `backward`."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction

from buglab.probe import tensors
from buglab.probe.frames import subclasses
from buglab.probe.gradients import nodes_below
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.precision import HALF
from buglab.probe.inspection.tape import Operation
from buglab.probe.inspection.trials import Blocked, described
from buglab.probe.parameters import TrackedParameter
from buglab.probe.recorder import Observation
from buglab.trace.experiments import Evidence, Experiment, Obstacle
from buglab.trace.sites import Stack

_DIRECTIONS = 6
_STEPS = (1e-6, 1e-8)  # in float64, as shares of the input's size. Their slopes must agree.
_APPROXIMATION = 0.05  # a backward may use a cheaper formula, or activations kept in 8 bits
_MOVED_VALUES = 4096  # of a layer: those with the largest gradients
_RISE = 5e-4  # the share of the loss that a step should add: thousands of float32's roundings
_PASSED_THROUGH = ("clamp", "clamp_min", "clamp_max", "hardtanh", "round", "sign", "copy")


@dataclass
class _Layer:
    name: str
    indices: Tensor
    gradient: Tensor  # at those indices


@dataclass
class _Pass:
    """The first forward and backward pass after the first update."""

    loss: float = math.nan
    stack: Stack = ()
    layers: dict[int, _Layer] = field(default_factory=dict)  # by the parameter's number
    constants: list[object] = field(default_factory=list)  # all that enters the graph without one
    is_by_hand: bool = False  # a hook or a custom backward had a say in the gradient
    causes: dict[str, Stack] = field(default_factory=dict)  # of a wrong gradient, if there is one
    obstacle: Obstacle | None = None


@experiment(Experiment.GRADIENT, When.START, reads_tape=False)
def measure_slopes(scene: Scene) -> Iterator[Evidence]:
    """Move the first, the middle and the last layer along its gradient, and see the loss rise."""

    def run(layers: dict[int, _Layer], rise: float) -> _Pass:
        def change(measured: dict[str, Any]) -> None:
            measured["pass"] = _PassWatcher(scene, layers, rise).seen

        seen: _Pass = scene.trials.run(change).unless_failed().measured["pass"]
        if seen.obstacle or not math.isfinite(seen.loss):
            raise Blocked(seen.obstacle or Obstacle.NO_SLOPE)
        return seen

    control = run({}, 0)
    if not (rise := _RISE * abs(control.loss)) or not control.layers:
        raise Blocked(Obstacle.NO_SLOPE)
    # One trial clears them all if the loss misses the sum by less than any one layer may.
    share = rise / len(control.layers)
    if abs(run(control.layers, share).loss - control.loss - rise) <= _APPROXIMATION * share:
        return
    for number, layer in control.layers.items():
        ahead = run({number: layer}, rise)
        if math.isclose(ahead.loss - control.loss, rise, rel_tol=_APPROXIMATION):
            continue
        # Central differences cancel the curvature, and two sizes of step show kinks and noise.
        ends = (ahead, *(run({number: layer}, rise * each) for each in (-1, 0.25, -0.25)))
        slope, again = (
            (ends[0].loss - ends[1].loss) / rise / 2,
            (ends[2].loss - ends[3].loss) / rise * 2,
        )
        if not math.isclose(slope, again, rel_tol=_APPROXIMATION / 5) or not slope:
            raise Blocked(Obstacle.NO_SLOPE)
        if not math.isclose(slope, 1, rel_tol=_APPROXIMATION):
            # A stop-gradient shows as a constant that moves with the weights.
            is_meant = control.is_by_hand or any(e.constants != control.constants for e in ends)
            causes = {} if is_meant else control.causes
            cause, stack = next(iter(causes.items()), ("", control.stack))
            names = {"layer": layer.name, "cause": cause}
            yield Evidence(
                "gradient-not-the-slope", stack, {"slope": slope}, names, (control.stack,)
            )
            return


class _PassWatcher:
    """Fills in a `_Pass`. It moves each of the `layers` so that its gradient promises `rise`."""

    def __init__(self, scene: Scene, layers: dict[int, _Layer], rise: float) -> None:
        self._scene, self._context, self._layers, self._rise = scene, scene.context, layers, rise
        self.seen = _Pass()
        self._moved: list[Tensor] = []
        self._digest = 0  # of the moved weights
        self._in_graph: set[Operation] = set()
        scene.context.after_each_update.append(self._updated)
        scene.context.recorder.patch(Tensor, "register_hook", self._hooked)

    def _hooked(self, *args: Any, **kwargs: Any) -> None:
        self.seen.is_by_hand = True

    def _updated(self, step: int) -> None:
        """Called after each optimizer's step, of which one update may have several."""
        tape = self._scene.tape
        if self._operated not in tape.listeners:
            tape.listeners.append(self._operated)
            self._context.recorder.patch(torch.autograd, "backward", self._differentiated)
            for number, layer in self._layers.items():
                self._move(number, layer)
        self._digest = tensors.digest_of_all(self._moved)
        tape.start()

    def _move(self, number: int, layer: _Layer) -> None:
        if (weights := self._context.parameters.all[number].follow()) is not None:
            move = layer.gradient * (self._rise / layer.gradient.square().sum())
            weights.data.view(-1)[layer.indices] += move.to(weights)
            self._moved.append(weights)

    def _operated(self, operation: Operation, args: Any, result: Any) -> None:
        given, seen = tensors.tensors_in(args), self.seen
        has_graph = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        if operation.in_backward:
            if operation.is_random:
                seen.causes.setdefault("redrawn", operation.stack)
        elif has_graph:
            self._in_graph.add(operation)
            if any(each.dtype in HALF for each in given):
                seen.obstacle = Obstacle.NO_SLOPE
            if "batch_norm" not in operation.name:  # its running statistics are outputs too
                seen.constants += [
                    repr(e) for e in operation.constants if isinstance(e, int | float)
                ]
                pairs = zip(given, operation.inputs, strict=False)
                free = (t for t, value in pairs if not (t.requires_grad or value.source.parameter))
                seen.constants += map(tensors.digest, filter(tensors.is_readable, free))
        elif operation.in_place and operation.inputs[0].source.made_by in self._in_graph:
            seen.is_by_hand |= operation.name in _PASSED_THROUGH
            seen.causes.setdefault("edited", operation.stack)

    def _differentiated(self, roots: Any, *args: Any, **kwargs: Any) -> Observation:
        context, seen = self._context, self.seen
        if context.in_backward:
            return
        live = context.parameters.among(context.updates.in_optimizers).members
        trained = {each: weights for each in live if (weights := each.ref()) is not None}
        for weights in trained.values():
            weights.grad = None
        losses, seen.stack = tensors.tensors_in(roots), context.recorder.stacks.current()
        if all(each.numel() == 1 for each in losses):
            seen.loss = sum(map(tensors.as_float, losses))
        if tensors.digest_of_all(self._moved) != self._digest:
            seen.obstacle = Obstacle.WEIGHTS_EDITED
        if not self._layers:
            hooked = (*trained.values(), *self._scene.structure.modules())
            seen.is_by_hand |= any(getattr(each, "_backward_hooks", None) for each in hooked)
            seen.is_by_hand |= any(
                isinstance(each, BackwardCFunction) for each in nodes_below(losses)
            )
            yield None
            seen.layers = _chosen_layers(trained)
        context.recorder.stop("")


def _chosen_layers(trained: dict[TrackedParameter, Tensor]) -> dict[int, _Layer]:
    gradients = {
        each: tensors.dense(weights.grad)
        for each, weights in trained.items()
        if weights.grad is not None and tensors.is_readable(weights.grad)
        if weights.is_contiguous() and weights.is_floating_point()
    }
    reached = [each for each, gradient in gradients.items() if gradient.any()]
    reached = [each for each in reached if gradients[each].ndim > 1] or reached
    layers = {}
    for each in reached[:1] + reached[len(reached) // 2 :][:1] + reached[-1:]:
        gradient = gradients[each].flatten()
        indices = gradient.abs().topk(min(len(gradient), _MOVED_VALUES)).indices
        layers[each.number] = _Layer(each.name, indices.cpu(), gradient[indices].cpu().double())
    return layers


@experiment(Experiment.CUSTOM_BACKWARD, When.START)
def check_custom_backwards(scene: Scene) -> Iterator[Evidence]:
    recorder, kinds = scene.context.recorder, list(filter(_is_hand_written, subclasses(Function)))
    if not kinds:
        raise Blocked(Obstacle.DOES_NOT_APPLY)

    def change(measured: dict[str, Any]) -> None:
        calls: dict[Any, tuple[Any, ...]] = {}

        def watched(kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(forward)
            def watch(*args: Any) -> Any:
                given = args[kind.setup_context is Function.setup_context :]  # without `ctx`
                if kind not in calls and any(map(_is_differentiated, given)):
                    calls[kind] = recorder.stacks.current(), [_in_float64(each) for each in given]
                return forward(*args)

            return watch

        def compare() -> None:
            for kind, (stack, args) in list(calls.items()):
                try:
                    measured[kind.__name__] = _return_line(scene, kind), stack, _gap(kind, args)
                except Exception as error:
                    measured[kind.__name__] = described(error)
            if calls or recorder.step:
                recorder.stop("")

        for kind in kinds:
            kind.forward = staticmethod(watched(kind, kind.forward))
        scene.context.before_backward.append(compare)

    results = scene.trials.run(change).unless_failed().measured
    for name, result in results.items():
        if not isinstance(result, str) and result[2] > _APPROXIMATION:
            line, stack, gap = result
            yield Evidence(
                "custom-backward-wrong", line or stack, {"gap": gap}, {"name": name}, (stack,)
            )
    if failures := [f"{name}: {each}" for name, each in results.items() if isinstance(each, str)]:
        raise Blocked(Obstacle.NOT_IN_FLOAT64, failures[0])
    if not results:
        raise Blocked(Obstacle.DOES_NOT_APPLY)


def _is_hand_written(kind: Any) -> bool:
    return "forward" in vars(kind) and kind.__module__.partition(".")[0] not in ("torch", "buglab")


def _return_line(scene: Scene, kind: Any) -> Stack:
    code, stacks = inspect.unwrap(kind.backward).__code__, scene.context.recorder.stacks
    if not stacks.owns(code.co_filename):
        return ()
    return stacks.at_line(code.co_filename, max(line or 0 for *_, line in code.co_lines()), 0)


def _is_differentiated(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_floating_point()


def _in_float64(value: Any) -> Any:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return value.detach().to(torch.float64, copy=True).requires_grad_(value.requires_grad)


def _gap(kind: Any, args: list[Any]) -> float:
    """The largest relative gap between slope and gradient, or 0 where a gap is plainly meant."""
    indices = [at for at, each in enumerate(args) if _is_differentiated(each)]
    sizes = {at: float(args[at].detach().abs().mean()) or 1.0 for at in indices}
    for at in indices:  # off the kinks, such as the zeros that a ReLU leaves
        args[at].data += 1e-3 * sizes[at] * torch.rand_like(args[at])

    def output(at: int, change: Tensor | float = 0.0) -> Tensor:
        given = [each.clone() if _is_differentiated(each) else each for each in args]
        given[at] = given[at] + change
        results = tensors.tensors_in(kind.apply(*given))
        return torch.cat([each.flatten() for each in results if each.requires_grad])

    upstream = torch.randn_like(result := output(indices[0]))
    inputs = [args[at] for at in indices]
    gradients = torch.autograd.grad(result, inputs, upstream, allow_unused=True)
    gaps = [0.0]
    for at, gradient in zip(indices, gradients, strict=True):
        if gradient is None:  # a stop-gradient
            continue
        slopes, claimed = torch.zeros(len(_STEPS), _DIRECTIONS, dtype=torch.float64), []
        for column in range(_DIRECTIONS):
            direction = sizes[at] * torch.randn_like(gradient)
            claimed.append(float((gradient * direction).sum()))
            for row, step in enumerate(_STEPS):
                rise = (output(at, step * direction) - output(at, -step * direction)).detach()
                slopes[row, column] = float(rise @ upstream) / (2 * step)
        coarse, fine = slopes
        # A step function has no slope, so its gradient is a surrogate, for the other inputs too.
        if not (coarse - fine).norm() < _APPROXIMATION / 10 * fine.norm():
            return 0.0
        passes_through = _are_parallel(gradient, upstream) or _are_parallel(result, args[at])
        if not passes_through and gradient.any():
            gaps.append(float((fine.new_tensor(claimed) - fine).norm() / fine.norm()))
    return max(gaps)


def _are_parallel(one: Tensor, other: Tensor) -> bool:
    """A straight-through backward hands on what it got, as does a gradient reversal's forward."""
    if one.numel() != other.numel() or one.numel() < 2:
        return False
    return bool(torch.cosine_similarity(one.flatten(), other.flatten(), 0, 0).abs() > 1 - 1e-12)
