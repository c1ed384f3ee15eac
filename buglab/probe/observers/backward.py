"""Backward passes."""

from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.gradients import norm_of
from buglab.probe.graphs import leaves_of
from buglab.probe.observers.arithmetic import WATCHED_STEPS, mark_terms
from buglab.probe.parameters import Tracked
from buglab.probe.recorder import Observation
from buglab.trace.events import Backward

MAX_PASSES_WITHOUT_UPDATE = 2000


class BackwardObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._passes: dict[int, int] = {}  # by call site
        self._walked_version = -1
        context.recorder.patch(torch.autograd, "backward", self._backward)
        context.recorder.patch(torch.autograd, "grad", self._grad)

    def _backward(self, *args: Any, **kwargs: Any) -> Observation:
        context, gradients = self._context, self._context.gradients
        if context.in_backward:
            return
        roots = list(tensors.tensors_in(args[0] if args else kwargs["tensors"]))
        self._begin()
        context.updates.stop_at_limit()
        event = Backward(context.recorder.step, context.recorder.stacks.current())
        self._find_leaves(event, roots)
        live = list(context.parameters.live.values())
        gradients.notice_hand_changes(live)
        held = {tracked: tracked.squared_norm for tracked in live if tracked.squared_norm}
        marks = [_mark(tracked) for tracked in live]

        yield from self._run(event, roots)

        changed = gradients.measure(live)
        reached = [
            tracked
            for tracked, mark in zip(live, marks, strict=True)
            if tracked.bit & changed or _mark(tracked) not in (mark, None)
        ]
        self._finish(event, reached)
        event.norm = norm_of(reached)
        if held:
            event.held = sum(tracked.bit for tracked in reached if tracked in held)
            event.held_norm = tensors.add([held.get(tracked, 0.0) for tracked in reached]) ** 0.5
        context.updates.watch_for_hand_sites(event.reached)

    def _grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        if context.in_backward:
            return
        self._begin()
        event = Backward(context.recorder.step, context.recorder.stacks.current())
        event.accumulates = False
        leaves = [leaf for leaf in tensors.tensors_in(inputs) if leaf.is_leaf]
        reached = [context.parameters.track(leaf) for leaf in leaves if self._is_weight(leaf)]
        if reached:
            context.updates.stop_at_limit()
        yield from self._run(event, list(tensors.tensors_in(outputs)))
        self._finish(event, reached)

    def _begin(self) -> None:
        updates = self._context.updates
        updates.notice_hand_updates()
        if updates.passes_since_update >= MAX_PASSES_WITHOUT_UPDATE:
            self._context.recorder.stop(
                f"stopped after {MAX_PASSES_WITHOUT_UPDATE:,} backward passes with no update"
            )

    def _run(self, event: Backward, roots: list[Tensor]) -> Observation:
        context = self._context
        context.graphs.passes += 1
        event.number = context.graphs.passes
        if context.recorder.step < WATCHED_STEPS:
            mark_terms(roots)
        context.in_backward, context.backward_scale = True, None
        try:
            yield None
        finally:
            context.in_backward = False
        event.scale, event.in_closure = context.backward_scale, context.updates.in_step
        if roots and all(root.numel() == 1 and root.is_floating_point() for root in roots):
            event.loss = sum(root.item() for root in roots) / (event.scale or 1.0)
            context.remember_loss(roots[0])

    def _finish(self, event: Backward, reached: list[Tracked]) -> None:
        context = self._context
        event.step, event.memory = context.recorder.step, context.memory()
        event.reached = sum(tracked.bit for tracked in set(reached))
        if event.reached & ~context.gradients.ever_reached:
            context.updates.prepare(reached)
            if event.step == 0:
                weights = (tracked.alias for tracked in reached if tracked.alias is not None)
                event.weights = tensors.summarize(weights)
        context.gradients.ever_reached |= event.reached
        context.gradients.unused |= event.reached
        context.updates.passes_since_update += 1
        context.recorder.events.append(event)

    def _find_leaves(self, event: Backward, roots: list[Tensor]) -> None:
        """Walking the graph finds parameters that no model or optimizer lists, but is slow."""
        context = self._context
        passes = self._passes[id(event.stack)] = self._passes.get(id(event.stack), 0) + 1
        if passes.bit_count() == 1 or self._walked_version != context.structure_version:
            self._walked_version = context.structure_version
            context.parameters.mask(filter(self._is_weight, leaves_of(roots)))

    def _is_weight(self, leaf: Tensor) -> bool:
        """Beside an optimizer, a bare tensor that none holds is an input, not a weight."""
        if isinstance(leaf, torch.nn.Parameter) or self._context.parameters.find(leaf):
            return tensors.is_readable(leaf)
        return tensors.is_readable(leaf) and not self._context.updates.in_optimizers


def _mark(tracked: Tracked) -> tuple[int, int] | None:
    """Changes when a backward pass adds to the gradient, even if it adds zero."""
    parameter = tracked.ref()
    gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
    return None if gradient is None else (id(gradient), gradient._version)
