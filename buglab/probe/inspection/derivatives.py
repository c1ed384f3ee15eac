"""A hand-written `backward` is the derivative of its `forward`, by finite differences."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from buglab.probe import tensors
from buglab.probe.inspection.attempts import Blocked, described
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.trace.experiments import Evidence, Experiment, Obstacle
from buglab.trace.sites import Stack

_DIRECTIONS = 6
_STEPS = (1e-6, 1e-8)  # in float64, as shares of the input's size. Their slopes must agree.
_APPROXIMATION = 0.05  # a backward may use a cheaper formula, or activations kept in 8 bits


@experiment(Experiment.CUSTOM_BACKWARD, When.START)
def check_custom_backwards(scene: Scene) -> Iterator[Evidence]:
    recorder, kinds = scene.context.recorder, list(_hand_written(Function))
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


def _hand_written(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        if "forward" in vars(kind) and kind.__module__.partition(".")[0] not in ("torch", "buglab"):
            yield kind
        yield from _hand_written(kind)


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
    places = [at for at, each in enumerate(args) if _is_differentiated(each)]
    sizes = {at: float(args[at].detach().abs().mean()) or 1.0 for at in places}
    for at in places:  # off the kinks, such as the zeros that a ReLU leaves
        args[at].data += 1e-3 * sizes[at] * torch.rand_like(args[at])

    def output(at: int, change: Tensor | float = 0.0) -> Tensor:
        given = [each.clone() if _is_differentiated(each) else each for each in args]
        given[at] = given[at] + change
        results = tensors.tensors_in(kind.apply(*given))
        return torch.cat([each.flatten() for each in results if each.requires_grad])

    upstream = torch.randn_like(result := output(places[0]))
    inputs = [args[at] for at in places]
    gradients = torch.autograd.grad(result, inputs, upstream, allow_unused=True)
    gaps = [0.0]
    for at, gradient in zip(places, gradients, strict=True):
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
