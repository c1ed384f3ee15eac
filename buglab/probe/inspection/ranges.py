"""Each value's range suits its use: an output reaches its targets, and a decision can vary."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.frames import reachable
from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import (
    MOVES,
    ROUNDING,
    Measure,
    Operation,
    Value,
    after_the_layers,
    weights_of,
)
from buglab.probe.inspection.trials import Blocked
from buglab.trace.experiments import Evidence, Experiment, Obstacle

_RANGES = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "_softmax"), (0.0, 1.0)),
    **dict.fromkeys(("relu", "softplus", "exp", "abs"), (0.0, math.inf)),
    "tanh": (-1.0, 1.0),
    "_log_softmax": (-math.inf, 0.0),
}
_DISTANCES = ("mse_loss", "smooth_l1_loss", "huber_loss", "sub")
_TAKE_LOGITS = ("_log_softmax", "binary_cross_entropy_with_logits")
_MAGNITUDES = ("pow", "abs", "linalg_vector_norm")
_ALONG_AN_AXIS = ("_softmax", "_log_softmax", "softmax", "log_softmax", "argmax", "argmin", "max")
_THRESHOLDS = ("gt", "ge", "lt", "le")
# Noise puts a few targets just outside a range that was meant. That costs far less than this share
# of a constant guess's squared error.
_HARMFUL_SHARE = 0.1


def _reach(value: Value) -> tuple[float, float, Operation] | None:
    """The least and greatest that a value can be, and the operation that bounds it."""
    made_by = value.source.made_by
    if made_by is None or len(made_by.inputs) != 1:
        return None
    if made_by.name == "sigmoid" and (inner := _reach(made_by.inputs[0])):
        low, high = (0.5 + math.tanh(end / 2) / 2 for end in inner[:2])
        return low, high, made_by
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
    yield from _results_all_alike(scene.tape.operations)
    yield from _logits_cut_at_a_half(scene.tape.operations, formula)
    by_line = defaultdict(list)
    for operation, (reach, sums) in _compared.among(formula).items():
        readers = operation.outputs[0].read_by
        if operation.name != "sub" or any(_takes_magnitude(each) for each in readers):
            by_line[operation.stack, reach[2].stack, reach[2].name, *reach[:2]].append(sums)
    for (loss, stack, name, low, high), batches in by_line.items():
        *columns, least, most = zip(*batches, strict=True)
        count, total, squares, excess = map(sum, columns)
        if excess > _HARMFUL_SHARE * max(squares - total**2 / count, ROUNDING * squares):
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


def _results_all_alike(operations: list[Operation]) -> Iterator[Evidence]:
    """Find an operation that wipes out the differences in its input, each time its line runs."""
    causes = defaultdict(set)
    for each in operations:
        if each.in_backward or each.is_internal or not each.inputs:
            continue
        if each.name in ("_to_copy", "to"):
            cause = "probabilities" * _truncates_probabilities(each)
        elif each.name in _ALONG_AN_AXIS and each.constants:
            cause = "axis" * _runs_over_one_unit(each)
        elif each.name in _THRESHOLDS and len(each.inputs) == 1:
            cause = "threshold" * _is_decided_beforehand(each)
        else:
            continue
        causes[each.stack, each.name].add(cause if _readers(each) else "")
    for (stack, name), (cause, *others) in causes.items():
        if cause and not others:
            yield Evidence("results-all-alike", stack, names={"cause": cause, "operator": name})


def _truncates_probabilities(conversion: Operation) -> bool:
    made_by, dtype = conversion.inputs[0].source.made_by, conversion.outputs[0].dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    return is_whole and made_by is not None and made_by.name in ("sigmoid", "_softmax", "softmax")


def _runs_over_one_unit(operation: Operation) -> bool:
    """Whether its axis holds a layer's single output. A batch or a sequence is short by chance."""
    shape, value = operation.inputs[0].shape, operation.inputs[0]
    while (made_by := value.source.made_by) and made_by.name in _RANGES:
        value = made_by.inputs[0]
    if (layer := _layer_of(value)) is None or math.prod(shape) < 2:
        return False
    axis = 1 if layer.name == "convolution" else -1
    is_on_units = operation.constants[0] in (axis, axis % len(shape), axis - len(shape))
    return is_on_units and layer.outputs[0].shape[axis] == 1 and shape[axis:][:1] == (1,)


def _is_decided_beforehand(comparison: Operation) -> bool:
    """Whether it predicts a class from a sigmoid that lies wholly on one side of the threshold."""
    reach = _reach(comparison.inputs[0])
    if not reach or reach[2].name != "sigmoid" or reach[0] < comparison.constants[0] < reach[1]:
        return False
    before = reach[2].inputs[0].source.made_by
    if before and before.name in ("relu", "abs"):  # they reach their bound, so a test of it varies
        return False
    # An assertion or a guard against underflow makes such a test on purpose.
    later = reachable(
        [comparison], lambda e: _readers(e) if e is comparison or e.name in MOVES else ()
    )
    return any(each.name in ("eq", "ne") and len(each.inputs) == 2 for each in later)


def _readers(operation: Operation) -> list[Operation]:
    """What reads its last result. The `detach` with which autograd saves it does not count."""
    has_graph = operation.inputs[0].requires_grad and not operation.in_evaluation
    readers = []
    for each in (each for each in operation.outputs[-1].read_by if not each.in_backward):
        readers += _readers(each) if has_graph and each.name == "detach" else [each]
    return readers


def _logits_cut_at_a_half(
    operations: list[Operation], formula: list[Operation]
) -> Iterator[Evidence]:
    losses = (each for each in formula if each.name == "binary_cross_entropy_with_logits")
    heads = {weights_of(_layer_of(loss.inputs[0])): loss.stack for loss in losses}
    cuts = (each for each in operations if each.name in _THRESHOLDS and each.constants == [0.5])
    for cut in (each for each in cuts if not each.after):
        if (head := weights_of(_layer_of(cut.inputs[0]))) and head in heads:
            yield Evidence("threshold-on-logits", cut.stack, related=(heads[head],))
            return


def _layer_of(value: Value) -> Operation | None:
    """The layer whose whole output this is. torch may add the bias in an operation of its own."""
    made_by = value.source.made_by
    if made_by and made_by.name == "add" and made_by.inputs[-1].parameter:
        made_by = made_by.inputs[0].source.made_by
    if made_by is None or not weights_of(made_by):
        return None
    return made_by if math.prod(value.shape) == math.prod(made_by.outputs[0].shape) else None
