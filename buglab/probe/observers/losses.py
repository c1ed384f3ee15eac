"""The loss: torch's loss functions, what they are given, and the terms that are added to it."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.frames import reachable, running_layer
from buglab.probe.gradients import inputs_of, leaves_of, mark_when_consumed
from buglab.probe.inspection.tape import MOVES, Measure, Operation, ancestors
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Loss, Sum
from buglab.trace.sites import Stack

_FUNCTIONS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss"),
    *("cross_entropy", "ctc_loss", "gaussian_nll_loss", "hinge_embedding_loss", "huber_loss"),
    *("kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss", "poisson_nll_loss"),
    *("smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss"),
)
_ELEMENTWISE = ("huber_loss", "l1_loss", "mse_loss", "smooth_l1_loss", "poisson_nll_loss")
_IGNORING = ("cross_entropy", "nll_loss")
_RESHAPES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute"),
    *("Select", "Slice", "Index", "Clone", "ToCopy", "Alias", "T"),
)
_INSPECTED_CALLS = 3  # from each call site
_MOST_EVENTS = 400
_SUM = "buglab.sum"  # a key in an autograd node's metadata
_ADDING_METHODS = (
    *("__add__", "__radd__", "__iadd__", "__sub__", "__isub__"),
    *("add", "add_", "sub", "sub_"),
)
_ACTIVATIONS = ("_softmax", "_log_softmax", "sigmoid")
_ADDITIONS = ("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "ToCopy", "Squeeze", "View")


@Measure
def _activation_layer(context: Context, operation: Operation, args: Any, result: Any) -> Any:
    layer = running_layer() if operation.name in _ACTIVATIONS else None
    return layer if isinstance(layer, nn.Softmax | nn.LogSoftmax | nn.Sigmoid) else None


class LossObserver:
    def __init__(self, context: Context, structure: StructureObserver) -> None:
        self._context, self._structure = context, structure
        self._calls: dict[tuple[int, str], int] = {}
        for name in _FUNCTIONS:
            context.recorder.patch(nn.functional, name, functools.partial(self._loss, name))

    def _loss(self, name: str, /, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        given = args[0] if args else kwargs.get("input")
        target = args[1] if len(args) > 1 else kwargs.get("target")
        if tensors.is_distributed(given):
            context.recorder.note(f"{name} was given a DTensor, so that loss was not examined")
        if context.in_backward or not isinstance(given, Tensor) or not tensors.is_readable(given):
            return
        loss = yield MUTED
        recorder = context.recorder
        event = Loss(recorder.step, recorder.stacks.current(), name)
        recorder.events.append(event)
        event.rows = given.shape[0] if given.ndim else 1
        self._read_mean(event, loss, target, kwargs)
        event.graph = mark_when_consumed([loss], event)
        context.losses[loss] = True
        if isinstance(target, Tensor) and not target.is_floating_point():
            context.readings.fill(event, "targets", context.summaries.digest(target))
        if isinstance(target, Tensor) and tensors.is_readable(target):
            options = {"weight": args[2], **kwargs} if len(args) > 2 else kwargs
            for listener in context.on_targets:
                listener(event, given, target, options)
        source = id(event.stack), _producer_name(given)  # so that a late change is inspected too
        calls = self._calls[source] = self._calls.get(source, 0) + 1
        if calls <= _INSPECTED_CALLS:
            event.inspected = True
            event.input_kind = _unfit_target(name, given, target) or _unfit_kind(name, given)
            event.input_made_at = self._activation_line(given) if event.input_kind else ()
            if name in _ELEMENTWISE and isinstance(target, Tensor) and _is_broadcast(given, target):
                event.input_kind = "broadcast"
                event.shapes = f"{tuple(given.shape)} and {tuple(target.shape)}"

    def _activation_line(self, given: Tensor) -> Stack:
        """Read from the tape which line applies a softmax or a sigmoid, or builds its layer."""
        made_by = (tape := self._context.tape) and tape.value_of(given).made_by
        for each in ancestors([made_by] if made_by else [], lambda e: e.name in (*MOVES, "index")):
            if each.name in _ACTIVATIONS:
                layer = _activation_layer.among([each]).get(each)
                return (layer and self._structure.built_at(layer)) or each.stack
        return ()

    def _read_mean(self, event: Loss, loss: Tensor, target: Any, options: dict[str, Any]) -> None:
        readings = self._context.readings
        total = readings.number(tensors.plain(loss).float().mean() if loss.ndim else loss)
        is_sum = options.get("reduction") == "sum" and isinstance(target, Tensor)
        terms, kept = max(target.numel(), 1) if is_sum else 1, None
        if is_sum and event.function in _IGNORING and not target.is_floating_point():
            is_kept = tensors.plain(target) != options.get("ignore_index", -100)
            kept = readings.number(is_kept.sum())

        def fill() -> None:
            counted = (kept.value if kept else 0) or terms
            event.value, event.counted = total.value / counted, counted / terms

        readings.then(fill)


def _unfit_kind(function: str, given: Tensor) -> str:
    values = tensors.plain(given).float()
    if function in ("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"):
        return "sigmoid" if _producer_name(given) == "Sigmoid" else ""
    if function not in ("cross_entropy", "nll_loss", "kl_div") or values.ndim < 2:
        return ""
    class_axes = range(values.ndim) if function == "kl_div" else [1]
    if any(values.shape[axis] > 1 and _is_distribution(values, axis) for axis in class_axes):
        return "probabilities"
    if function == "cross_entropy":
        return "sigmoid" if _producer_name(given) == "Sigmoid" else ""
    if any(_is_distribution(values.exp(), axis) for axis in class_axes if axis):
        return ""
    # Rows may have been picked out since, and then no axis sums to 1.
    if _producer_name(given) == "LogSoftmax" and (
        _producer(given)._saved_dim == 0 or _is_distribution(values.exp(), 0)
    ):
        return "wrong-axis"
    # Focal losses and reward weights scale log-probabilities, and leave them at or below zero.
    return "unnormalised" if values.max() > 1e-3 and _producer_name(given) != "Mul" else ""


def _is_distribution(values: Tensor, axis: int) -> bool:
    return bool(values.min() >= 0 and (values.sum(axis) - 1).abs().max() < 0.02)


def _unfit_target(function: str, given: Tensor, target: object) -> str:
    if "cross_entropy" not in function or not isinstance(target, Tensor) or not target.numel():
        return ""
    if not (target.is_floating_point() and tensors.is_readable(target)):
        return ""
    values = tensors.plain(target)
    if not (values.min() < -1e-3 or values.max() > 1 + 1e-3):
        return ""
    if target.requires_grad and not given.requires_grad:
        return "swapped"
    # Soft targets of a softmax may be counts, but are never negative.
    return "targets" if function != "cross_entropy" or values.min() < -1e-3 else ""


def _is_broadcast(given: Tensor, target: Tensor) -> bool:
    """Whether each prediction is broadcast over several targets, quantile losses aside."""
    if given.ndim == target.ndim > 2:
        return False
    try:
        return bool(torch.broadcast_shapes(given.shape, target.shape).numel() > given.numel())
    except RuntimeError:
        return False


def _producer(tensor: Tensor) -> Any:
    """Find the autograd node that computed the values, skipping reshapes."""
    node: Any = tensor.grad_fn
    while node is not None and node_name(node) in _RESHAPES:
        node = node.next_functions[0][0]
    return node


def _producer_name(tensor: Tensor) -> str:
    return node_name(_producer(tensor))


def node_name(node: object) -> str:
    return type(node).__name__.partition("Backward")[0]


def mark_terms(roots: list[Tensor]) -> None:
    """Mark the sums that lead to the loss through additions and constant factors alone."""

    def terms(node: Any) -> list[Any]:
        name, inputs = node_name(node), inputs_of(node)
        return inputs if name in _ADDITIONS or (name in ("Mul", "Div") and len(inputs) == 1) else []

    nodes: Iterator[Any] = reachable(filter(None, (root.grad_fn for root in roots)), terms)
    for node in itertools.islice(nodes, _MOST_EVENTS):
        if node_name(node) in ("Add", "Sub") and (event := node.metadata.get(_SUM)) is not None:
            event.in_loss = True


class SumObserver:
    """Watches additions of scalars in the first updates, by patching `Tensor`'s methods.

    It cannot use the tape, because the lab and `diff` read these events from a run that has none.
    `torch.add` itself is left alone, since TorchScript and modes know it by identity.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._events = context, 0
        self._undo = [context.recorder.patch(Tensor, name, self._added) for name in _ADDING_METHODS]
        context.after_each_update.append(self._updated)

    def _updated(self, step: int) -> None:
        while self._undo and step >= WATCHED_STEPS:
            self._undo.pop()()

    def _added(self, left: Tensor, right: Any = None, /, *_: Any, **__: Any) -> Observation | None:
        if type(left) is not Tensor or left.ndim > 1 or left.numel() != 1:
            return None
        return self._sum(left, right) if self._events < _MOST_EVENTS else None

    def _sum(self, left: Tensor, right: Any) -> Observation:
        is_tensor = type(right) is Tensor and right.numel() == 1
        if not (is_tensor or isinstance(right, int | float)) or left.is_meta:
            return
        constants = [side for side in (left, right) if not self._has_graph(side)]
        if len(constants) == 2 or not torch.is_grad_enabled():
            return
        constant = tensors.as_float(constants[0]) if constants else None
        if constant and tensors.as_float(left) == tensors.as_float(right):
            constant = None  # `loss - loss.detach()` keeps a gradient and drops its value
        total = yield MUTED
        self._events += 1
        event = total.grad_fn.metadata[_SUM] = self._context.recorder.emit(Sum, constant=constant)
        mark_when_consumed([total], event)

    def _has_graph(self, side: Any) -> bool:
        """Whether its graph reaches a weight, unlike a new scalar's with `requires_grad=True`."""
        if not getattr(side, "requires_grad", False):
            return False
        leaves = [side] if side.is_leaf else leaves_of([side])
        return any(
            leaf.numel() > 1
            or isinstance(leaf, nn.Parameter)
            or self._context.parameters.find(leaf)
            for leaf in leaves
        )
