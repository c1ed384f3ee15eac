"""The model can fit: its weights start well, and they move each term of the loss."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import (
    MOVES,
    ROUNDING,
    Measure,
    Operation,
    Value,
    after_the_layers,
    ancestors,
    weights_of,
)
from buglab.trace.events import Loss
from buglab.trace.experiments import Evidence, Experiment, Lines, lines_of
from buglab.trace.sites import Stack

_SCALAR_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "relu")
# The usual initialisations multiply the size of a layer's input by 0.5 to 2.
_LARGE_GAIN = 3
_FAR_FROM_BLIND, _NEAR_BLIND = 5, 2  # as multiples of a blind guess's loss
_ZERO = 1e-4  # a smaller term may be what rounding leaves of a difference


@Measure
def _first_use(
    context: Context, operation: Operation, args: Any, result: Any
) -> tuple[Value, float, Tensor | None] | None:
    """A matrix of weights, how much it magnifies its input, and its row if all are the same."""
    if operation.step or operation.name not in ("t", "permute", "_to_copy", "convolution", "mm"):
        return None
    position = int(operation.name in ("convolution", "mm"))
    weights, value = args[position], operation.inputs[position]
    if not (value.parameter and weights.requires_grad and weights.is_floating_point()):
        return None
    if weights.ndim < 2 or not context.model_has_run:
        return None
    units = (weights.t() if operation.name == "mm" else weights).flatten(1)
    gain = tensors.as_float(torch.linalg.vector_norm(units, dim=1).float().mean())
    are_alike = len(units) > 1 and torch.equal(units[1:], units[:-1])
    return value, gain, units[0].clone() if are_alike and operation.name != "mm" else None


@Measure
def _input_size(context: Context, operation: Operation, args: Any, result: Any) -> float | None:
    """The root mean square of the data that a first layer is given in the first update."""
    if operation.step or operation.name not in ("addmm", "mm", "convolution"):
        return None
    data = args[operation.name == "addmm"]
    if data.requires_grad or not data.is_floating_point() or not context.model_has_run:
        return None
    return tensors.as_float(data.float().square().mean().sqrt())


@Measure
def _saturated(context: Context, operation: Operation, args: Any, result: Any) -> float | None:
    """In the first update, the share of a tanh's or a sigmoid's values that pass no gradient."""
    if operation.step or operation.name not in ("tanh", "sigmoid") or not context.model_has_run:
        return None
    slopes = 1 - result.square() if operation.name == "tanh" else 4 * result * (1 - result)
    return tensors.as_float((slopes.abs() < torch.finfo(torch.float32).eps).float().mean())


@experiment(Experiment.INITIAL_WEIGHTS, When.UPDATE)
def initial_weights(scene: Scene) -> Iterator[Evidence]:
    large = {}
    for value, gain, row in _first_use.among(scene.tape.operations).values():
        tracked, made_by = value.parameter, _initialised_by(value)
        if tracked is None or made_by is None or (weights := tracked.follow()) is None:
            continue
        if made_by.is_random and gain > _LARGE_GAIN:
            large[tracked] = gain, made_by.stack, "weights"
        if row is not None and tracked.bit & scene.context.gradients.ever_reached:
            units = weights.flatten(1)
            moved = tensors.as_float((units[0] - row.to(units)).abs().max())
            if tensors.as_float((units - units[0]).abs().max()) <= 1e-3 * moved:  # by rounding
                numbers = {"units": len(units), "moved": moved}
                yield Evidence("units-all-alike", made_by.stack, numbers, {"weights": tracked.name})
    shares = _saturated.among(ancestors(scene.tape.losses))
    saturated = {each: share for each, share in shares.items() if share > 0.5}
    for layer, size in _input_size.among(scene.tape.operations).items():
        *_, data, matrix = layer.inputs[: 3 if layer.name == "addmm" else 2]
        tracked, made_by = matrix.source.parameter, _initialised_by(matrix)
        if size > _LARGE_GAIN and tracked and made_by and made_by.is_random:
            large.setdefault(tracked, (size, _computed_at(data) or layer.stack, "inputs"))
            flat = next((e for e in saturated if e.inputs[0].source.made_by is layer), None)
            if flat and tracked.bit & scene.context.gradients.ever_reached:
                numbers, names = {"size": size, "share": saturated[flat]}, {"operator": flat.name}
                yield Evidence("units-saturated", large[tracked][1], numbers, names, (flat.stack,))
    if large and (first := _first_class_loss(scene)):
        loss, blind = first

        def shrink(measured: dict[str, Any]) -> None:
            for tracked, (gain, *_) in large.items():
                if (weights := tracked.follow()) is not None:
                    weights.data.div_(gain)

        again = scene.trials.run(shrink).unless_failed().of(Loss)
        shrunk = next((each.value for each in again if each.stack == loss.stack), None)
        if shrunk is not None and shrunk < _NEAR_BLIND * blind:
            tracked, (gain, stack, cause) = max(large.items(), key=lambda pair: pair[1][0])
            numbers = {"first": loss.value or 0, "blind": blind, "shrunk": shrunk, "gain": gain}
            names = {"weights": tracked.name or "the weights", "cause": cause}
            yield Evidence("initial-loss-too-high", stack, numbers, names, (loss.stack,))


def _computed_at(data: Value) -> Stack:
    """The line that gave a batch its values, before its rows were picked and stacked."""
    makers = ancestors(filter(None, [data.made_by]))
    picks = MOVES | {"index", "index_select", "stack", "cat"}
    return next((each.stack for each in makers if each.name not in picks), ())


def _initialised_by(value: Value) -> Operation | None:
    """The operation that gave weights their first values. Those that were loaded have none."""
    while (made_by := value.source.made_by) and made_by.name in ("mul", "div", "add", "copy"):
        value = made_by.inputs[-1 if made_by.name == "copy" else 0]
    return made_by


def _first_class_loss(scene: Scene) -> tuple[Loss, float] | None:
    """The first loss over classes, with a blind guess's, if it is far above that."""
    scene.context.readings.flush()
    losses = (each for each in scene.context.recorder.events if isinstance(each, Loss))
    loss = next((each for each in losses if each.consumed), None)
    for each in scene.tape.operations if loss else ():
        is_binary = each.name.startswith("binary_cross_entropy")
        if loss and each.stack == loss.stack and (is_binary or each.name.startswith("nll_loss")):
            blind = math.log(2 if is_binary else each.inputs[0].shape[:2][-1])
            return (loss, blind) if (loss.value or 0) > _FAR_FROM_BLIND * blind else None
    return None


@Measure
def _scalar(context: Context, operation: Operation, args: Any, result: Any) -> float | None:
    """The value of a single number that is computed from a graph."""
    if not isinstance(result, Tensor) or result.numel() != 1 or not result.is_floating_point():
        return None
    has_graph = any(each.requires_grad for each in operation.inputs) and torch.is_grad_enabled()
    return tensors.as_float(result) if has_graph and tensors.is_readable(result) else None


@experiment(Experiment.CONSTANT_TERMS, When.UPDATE)
def constant_terms(scene: Scene) -> Iterator[Evidence]:
    """A term that is the same on every update, and also with other weights, teaches nothing."""
    zeros, others = _constant_terms(scene)
    if not (zeros or others):
        return
    shaken = _shake(scene)
    for term, value in others:
        if any(math.isclose(each, value, rel_tol=ROUNDING) for each in shaken.values_of(term)):
            yield Evidence("loss-term-constant", term.stack, {"value": value})
    if zeros := [term for term in zeros if shaken.compares_a_copy(term)]:
        # A distance rises whichever way the reference moves. An on-policy surrogate rises one way
        # and falls the other, and a term that is switched off stays at zero.
        ways = [_shake(scene, reference_noise=each) for each in (0.1, -0.1)]
        for term in zeros:
            least, most = sorted(max(way.values_of(term), default=0) for way in ways)
            if least > max(_ZERO, most / 2):
                yield Evidence("loss-term-constant", term.stack, {"value": 0})


@dataclass
class _Shaken:
    """What an update computed with noise on every trained weight."""

    terms: dict[tuple[Lines, str], list[float]] = field(default_factory=dict)
    # Digests of the layers' outputs: by their weights, and by whether gradients were on.
    outputs: dict[tuple[frozenset[int], bool], set[int]] = field(default_factory=dict)

    def values_of(self, term: Operation) -> list[float]:
        return self.terms.get((lines_of(term.stack), term.name), [])

    def compares_a_copy(self, term: Operation) -> bool:
        """Whether it is zero, and its last layers gave one output with and without a graph."""
        layers = filter(None, map(weights_of, after_the_layers([term])))
        return max(map(abs, self.values_of(term)), default=1) < _ZERO and all(
            self.outputs.get((each, True), set()) & self.outputs.get((each, False), set())
            for each in layers
        )


def _shake(scene: Scene, reference_noise: float = 0) -> _Shaken:
    """`reference_noise` is added to the outputs of the layers that run without gradients."""

    def change(measured: dict[str, Any]) -> None:
        context, seen = scene.context, measured.setdefault("seen", _Shaken())
        for tracked in context.parameters.among(context.gradients.ever_reached).members:
            if (weights := tracked.follow()) is not None:
                weights.data.add_(torch.randn_like(weights), alpha=0.05)

        def operated(operation: Operation, args: Any, result: Any) -> Tensor | None:
            layer, has_graph = weights_of(operation), torch.is_grad_enabled()
            if operation.in_backward or not layer or not tensors.is_strided(result):
                return None
            seen.outputs.setdefault((layer, has_graph), set()).add(tensors.digest(result))
            if has_graph or not reference_noise:
                return None
            noise = np.random.default_rng(0).standard_normal(result.shape, np.float32)
            return result + reference_noise * torch.from_numpy(noise).to(result)

        def note_terms() -> None:
            for term, value in _scalar.among(scene.tape.operations[start:]).items():
                seen.terms.setdefault((lines_of(term.stack), term.name), []).append(value)

        start = len(scene.tape.operations)
        context.before_backward.append(note_terms)
        scene.tape.listeners.append(operated)

    shaken: _Shaken = scene.trials.run(change).unless_failed().measured["seen"]
    return shaken


def _constant_terms(scene: Scene) -> tuple[list[Operation], list[tuple[Operation, float]]]:
    """The terms that stay at zero beside a reference, and those that stay at another value."""
    series: dict[tuple[Stack, str, int], dict[Operation, float]] = defaultdict(dict)
    for loss in scene.tape.losses:
        for index, (term, value) in enumerate(_scalar.among(_terms_of(loss)).items()):
            series[term.stack, term.name, index][term] = value
    zeros, others = [], []
    for terms in series.values():
        (term, value), values = next(iter(terms.items())), terms.values()
        if len({each.step for each in terms}) < 3 or any(
            map(_holds_still, after_the_layers([term]))
        ):
            continue
        if max(map(abs, values)) < _ZERO:
            zeros += [term] * all(map(_has_fresh_reference, terms))
        elif math.isclose(min(values), max(values), rel_tol=ROUNDING):
            others.append((term, value))
    return zeros, others


def _has_fresh_reference(term: Operation) -> bool:
    """Whether the same weights, in this very update, made outputs with and without a graph."""
    layers = [each for each in after_the_layers([term]) if weights_of(each)]
    sides = [
        {weights_of(e) for e in layers if e.outputs[0].requires_grad is way}
        for way in (True, False)
    ]
    return bool(layers) and sides[0] == sides[1] and all(e.step == term.step for e in layers)


def _terms_of(loss: Operation) -> list[Operation]:
    """The operations that make the numbers which a loss adds up and weighs."""
    return [each for each in ancestors([loss], _combines_scalars) if not _combines_scalars(each)]


def _combines_scalars(operation: Operation) -> bool:
    are_scalars = all(math.prod(each.shape) == 1 for each in operation.inputs)
    return are_scalars and (operation.name in MOVES or operation.name in _SCALAR_ARITHMETIC)


def _holds_still(operation: Operation) -> bool:
    """Whether it keeps a value constant on purpose: a floor, `0 * x` or `x - x.detach()`."""
    sources = [each.source for each in operation.inputs]
    is_surrogate = operation.name in ("sub", "div") and len(set(sources)) < len(sources)
    is_switched_off = operation.name == "mul" and operation.constants == [0]
    return is_surrogate or is_switched_off or operation.name in _CLAMPS
