"""The terms of a loss, and the softmax or sigmoid in front of it."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.graphs import leaves_of, mark_when_consumed
from buglab.probe.observers.layer_modes import LayerModes
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Sum
from buglab.trace.sites import Stack

_MOST_EVENTS = 400
_MADE_AT, _SUM = "buglab.made_at", "buglab.sum"
_ADDITIONS = ("Add", "Sub", "Neg", "Sum", "Mean", "Stack", "ToCopy", "Squeeze", "View")


def node_name(node: object) -> str:
    return type(node).__name__.partition("Backward")[0]


def mark_terms(roots: list[Tensor]) -> None:
    """Mark the sums that lead to the loss through additions and constant factors alone."""
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    for node in itertools.islice(pending, _MOST_EVENTS):
        inputs = [following for following, _ in node.next_functions if following is not None]
        name = node_name(node)
        if name in _ADDITIONS or (name in ("Mul", "Div") and len(inputs) == 1):
            if name in ("Add", "Sub") and (event := node.metadata.get(_SUM)) is not None:
                event.in_loss = True
            pending += inputs


def made_at(node: Any) -> Stack:
    """Return where the softmax or sigmoid behind this autograd node was written."""
    stack: Stack = () if node is None else node.metadata.get(_MADE_AT, ())
    return stack


class ArithmeticObserver:
    def __init__(self, context: Context, structure: StructureObserver, layers: LayerModes) -> None:
        self._context, self._structure, self._layers = context, structure, layers
        self._events = 0
        context.watch_early(["__add__", "__radd__", "__iadd__", "__sub__", "__isub__"], self._added)
        context.watch_early(["softmax", "log_softmax", "sigmoid"], self._activated)

    def _added(self, left: Tensor, right: Any, /) -> Observation | None:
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
        """A scalar that was wrapped anew with `requires_grad=True` has none to any weight."""
        if not getattr(side, "requires_grad", False):
            return False
        leaves = [side] if side.is_leaf else leaves_of([side])
        return any(
            leaf.numel() > 1
            or isinstance(leaf, nn.Parameter)
            or self._context.parameters.find(leaf)
            for leaf in leaves
        )

    def _activated(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Observation:
        result = yield MUTED
        if result.grad_fn is not None:
            module, stack = self._layers.running, self._context.recorder.stacks.current()
            if isinstance(module, nn.Softmax | nn.LogSoftmax):
                stack = self._structure.built_at(module) or stack
            result.grad_fn.metadata[_MADE_AT] = stack
