"""The model can fit: its output reaches the targets, its weights start well, and move the loss."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import (
    MOVES,
    Measure,
    Operation,
    Value,
    after_the_layers,
    ancestors,
)
from buglab.probe.inspection.trials import Blocked
from buglab.trace.events import Loss
from buglab.trace.experiments import Evidence, Experiment, Obstacle, lines_of
from buglab.trace.sites import Stack

_RANGES = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "_softmax"), (0.0, 1.0)),
    **dict.fromkeys(("relu", "softplus", "exp", "abs"), (0.0, math.inf)),
    "tanh": (-1.0, 1.0),
    "_log_softmax": (-math.inf, 0.0),
}
_DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")
_TAKE_LOGITS = ("_log_softmax", "binary_cross_entropy_with_logits")
_MAGNITUDES = ("pow", "abs", "linalg_vector_norm")
_SCALAR_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "neg")
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum", "relu")
# Noise puts a few targets just outside a range that was meant. That costs far less than this share
# of a constant guess's squared error.
_HARMFUL_SHARE = 0.1
# The usual initialisations multiply the size of a layer's input by 0.5 to 2.
_LARGE_GAIN = 3
_FAR_FROM_BLIND, _NEAR_BLIND = 5, 2  # as multiples of a blind guess's loss
_ROUNDING = 1e-5  # relative, of a mean in float32


def _reach(value: Value) -> tuple[float, float, Operation] | None:
    """The least and greatest that a value can be, and the operation that bounds it."""
    made_by = value.source.made_by
    if made_by is None or len(made_by.inputs) != 1:
        return None
    if made_by.name in _RANGES:
        return *_RANGES[made_by.name], made_by
    if made_by.name in ("mul", "add") and len(made_by.constants) == 1:
        inner, number = _reach(made_by.inputs[0]), made_by.constants[0]
        if inner and number:
            ends = [end * number if made_by.name == "mul" else end + number for end in inner[:2]]
            return min(ends), max(ends), inner[2]
    return None


@Measure
def _compared(
    context: Context, operation: Operation, args: Any, result: Any
) -> tuple[tuple[float, float, Operation], list[float]] | None:
    """A bounded prediction's range, and its targets' count, sum, squares, excess and extremes."""
    if operation.name not in _DISTANCES or len(operation.inputs) != 2 or operation.in_place:
        return None
    if args[0].requires_grad == args[1].requires_grad or operation.after:
        return None
    predicted = int(args[1].requires_grad)
    if (reach := _reach(operation.inputs[predicted])) is None:
        return None
    targets = args[1 - predicted].float()
    excess = targets - targets.clamp(*reach[:2])
    sums = [targets.sum(), targets.square().sum(), excess.square().sum(), *targets.aminmax()]
    return reach, [targets.numel(), *map(tensors.as_float, sums)]


@Measure
def _frame_sums(context: Context, operation: Operation, args: Any, result: Any) -> float | None:
    """For a CTC loss, the mean over frames of the logarithm of the probabilities' sum."""
    is_ctc = operation.name in ("_ctc_loss", "_cudnn_ctc_loss")
    return tensors.as_float(args[0].float().logsumexp(-1).mean()) if is_ctc else None


@experiment(Experiment.OUTPUT_RANGE, When.END)
def output_range(scene: Scene) -> Iterator[Evidence]:
    formula = after_the_layers(scene.tape.losses)
    by_line = defaultdict(list)
    for operation, (reach, sums) in _compared.among(formula).items():
        readers = operation.outputs[0].read_by
        if operation.name != "sub" or any(_takes_magnitude(each) for each in readers):
            by_line[operation.stack, reach[2].stack, reach[2].name, *reach[:2]].append(sums)
    for (loss, stack, name, low, high), batches in by_line.items():
        *columns, least, most = zip(*batches, strict=True)
        count, total, squares, excess = map(sum, columns)
        if excess > _HARMFUL_SHARE * max(squares - total**2 / count, _ROUNDING * squares):
            numbers = {"low": low, "high": high, "least": min(least), "most": max(most)}
            numbers["floor"] = excess / count
            yield Evidence("targets-out-of-reach", stack, numbers, {"operator": name}, (loss,))

    on_logits = [each for each in formula if each.name in _TAKE_LOGITS]
    if not (by_line or on_logits or _frame_sums.among(formula) or scene.tape.has_gaps):
        raise Blocked(Obstacle.DOES_NOT_APPLY)
    for operation in on_logits:
        last = operation.inputs[0].source.made_by
        if last and last.name == "relu" and operation.inputs[0].requires_grad:
            yield Evidence("wrong-loss-input", last.stack, related=(operation.stack,))
    for operation, log_sum in _frame_sums.among(formula).items():
        # A penalty on the blank, or a prior, is applied to log-probabilities on purpose.
        has_logarithm = any("log" in each.name for each in after_the_layers([operation]))
        if abs(log_sum) > 0.01 and not has_logarithm:
            yield Evidence("wrong-loss-input", operation.stack, {"log_sum": log_sum})


def _takes_magnitude(operation: Operation) -> bool:
    is_square = operation.name == "mul" and len(set(operation.inputs)) < len(operation.inputs)
    return is_square or operation.name in _MAGNITUDES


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


@experiment(Experiment.INITIAL_WEIGHTS, When.UPDATE)
def initial_weights(scene: Scene) -> Iterator[Evidence]:
    large = {}
    for value, gain, row in _first_use.among(scene.tape.operations).values():
        tracked, made_by = value.parameter, _initialised_by(value)
        if tracked is None or made_by is None or (weights := tracked.follow()) is None:
            continue
        if made_by.is_random and gain > _LARGE_GAIN:
            large[tracked] = gain, made_by.stack
        if row is not None and tracked.bit & scene.context.gradients.ever_reached:
            units = weights.flatten(1)
            moved = tensors.as_float((units[0] - row.to(units)).abs().max())
            if tensors.as_float((units - units[0]).abs().max()) <= 1e-3 * moved:  # by rounding
                numbers = {"units": len(units), "moved": moved}
                yield Evidence("units-all-alike", made_by.stack, numbers, {"weights": tracked.name})
    if large and (first := _first_class_loss(scene)):
        loss, blind = first

        def shrink(measured: dict[str, Any]) -> None:
            for tracked, (gain, _) in large.items():
                if (weights := tracked.follow()) is not None:
                    weights.data.div_(gain)

        again = scene.trials.run(shrink).unless_failed().of(Loss)
        shrunk = next((each.value for each in again if each.stack == loss.stack), None)
        if shrunk is not None and shrunk < _NEAR_BLIND * blind:
            tracked, (gain, stack) = max(large.items(), key=lambda pair: pair[1][0])
            numbers = {"first": loss.value or 0, "blind": blind, "shrunk": shrunk, "gain": gain}
            names = {"weights": tracked.name or "the weights"}
            yield Evidence("initial-loss-too-high", stack, numbers, names, (loss.stack,))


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
    suspects = _constant_terms(scene.tape.losses)
    if not suspects:
        return

    def shake(measured: dict[str, Any]) -> None:
        context = scene.context
        for tracked in context.parameters.among(context.gradients.ever_reached).members:
            if (weights := tracked.follow()) is not None:
                weights.data.add_(torch.randn_like(weights), alpha=0.05)

        def note_terms() -> None:
            for term, value in _scalar.among(scene.tape.operations[start:]).items():
                measured.setdefault(f"{lines_of(term.stack)} {term.name}", []).append(value)

        start = len(scene.tape.operations)
        context.before_backward.append(note_terms)

    trial = scene.trials.run(shake).unless_failed()
    for term, value in suspects:
        shaken = trial.measured.get(f"{lines_of(term.stack)} {term.name}", ())
        if any(math.isclose(each, value, rel_tol=_ROUNDING) for each in shaken):
            yield Evidence("loss-term-constant", term.stack, {"value": value})


def _constant_terms(losses: list[Operation]) -> list[tuple[Operation, float]]:
    """Skips a term of zero, which an on-policy surrogate or an inactive penalty rightly is."""
    series: dict[tuple[Stack, str, int], dict[Operation, float]] = defaultdict(dict)
    for loss in losses:
        for index, (term, value) in enumerate(_scalar.among(_terms_of(loss)).items()):
            series[term.stack, term.name, index][term] = value
    found = []
    for terms in series.values():
        (term, value), values = next(iter(terms.items())), terms.values()
        is_constant = math.isclose(min(values), max(values), rel_tol=_ROUNDING)
        is_constant &= abs(value) > 1e-4 and len({each.step for each in terms}) > 2
        if is_constant and not any(map(_holds_still, after_the_layers([term]))):
            found.append((term, value))
    return found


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
