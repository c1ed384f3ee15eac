"""Backward passes, and the clipping of their gradients."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.gradients import any_gradient, leaves_of, norm_of
from buglab.probe.observers.losses import mark_terms
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.recorder import Muted, Observation
from buglab.trace.events import Backward, Clip

MAX_PASSES_WITHOUT_UPDATE = 2000
_CLIP_FUNCTIONS = {
    "clip_grad_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
    "clip_grads_with_norm_": "max_norm",
}


class BackwardObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._passes: dict[int, int] = {}  # by call site
        self._walked_version = -1
        context.recorder.patch(torch.autograd, "backward", self._backward)
        context.recorder.patch(torch.autograd, "grad", self._grad)

    def _backward(self, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        if context.in_backward:
            return
        roots = _readable_in(args[0] if args else kwargs["tensors"])
        event = self._begin()
        context.updates.stop_at_limit()
        self._find_leaves(event, roots)
        with contextlib.ExitStack() as listeners:
            for listener in context.around_backward:
                listeners.enter_context(listener(roots))
            yield from self._accumulate(event, roots)

    def _accumulate(self, event: Backward, roots: list[Tensor]) -> Observation:
        """Let the pass run, and note what it adds to the gradients."""
        context, gradients = self._context, self._context.gradients
        live = context.parameters.among()
        readings = context.readings
        if readings.batching or gradients.holding:
            gradients.read_all(live)  # a missed zeroing would read as accumulation
        else:
            gradients.notice_hand_changes(live, event.stack)
        held: dict[TrackedParameter, float] = {}

        def note_held() -> None:
            if gradients.holding:
                held.update((t, t.squared_norm) for t in live.members if t.squared_norm)

        readings.then(note_held)
        if context.updates.in_step and any_gradient(live):
            readings.flush()
            if held:
                event.after_move = context.updates.sampler.have_moved(ParameterSet(list(held)))

        yield from self._run_pass(event, roots)

        def note_gradients() -> None:
            reached = context.parameters.among(gradients.written)
            self._note_reached(event, reached.mask)
            event.norm = norm_of(reached)
            if held:
                event.held = sum(tracked.bit for tracked in held) & reached.mask
                event.held_norm = tensors.add([held.get(t, 0.0) for t in reached.members]) ** 0.5

        self._finish(event, roots, gradients.measure(live.members))
        readings.then(note_gradients)
        if not readings.batching:
            context.updates.watch_for_hand_sites(event.reached)

    def _grad(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        if context.in_backward:
            return
        event = self._begin()
        event.accumulates = False
        leaves = [leaf for leaf in _readable_in(inputs) if leaf.is_leaf]
        reached = context.parameters.mask(filter(self._is_weight, leaves))
        if reached:
            context.updates.stop_at_limit()
        roots = _readable_in(outputs)
        yield from self._run_pass(event, roots)
        self._finish(event, roots, reached)
        context.readings.then(lambda: self._note_reached(event, reached))

    def _begin(self) -> Backward:
        self._context.pass_begins()
        self._context.training_begins()
        for action in self._context.before_backward:
            action()
        recorder, updates = self._context.recorder, self._context.updates
        updates.notice_hand_updates()
        if updates.passes_since_update >= MAX_PASSES_WITHOUT_UPDATE:
            recorder.stop(
                f"stopped after {MAX_PASSES_WITHOUT_UPDATE:,} backward passes with no update"
            )
        return Backward(recorder.step, recorder.stacks.current())

    def _run_pass(self, event: Backward, roots: list[Tensor]) -> Observation:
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

    def _finish(self, event: Backward, roots: list[Tensor], written: int) -> None:
        context, readings = self._context, self._context.readings
        scale, event.in_closure = context.backward_scale, context.updates.in_step
        losses = []
        if roots and all(root.numel() == 1 and root.is_floating_point() for root in roots):
            losses = [readings.number(root) for root in roots]
            if roots[0] not in context.losses:
                context.losses[roots[0]] = True

        def note_loss() -> None:
            event.scale = None if scale is None else scale.value
            if losses:
                event.loss = sum(loss.value for loss in losses) / (event.scale or 1.0)

        readings.then(note_loss)
        event.step, event.memory = context.recorder.step, context.memory.read()
        context.gradients.maybe_unused |= written
        if written & ~context.gradients.ever_reached:
            readings.flush()  # they must be sampled before their first update
        context.updates.passes_since_update += 1
        context.recorder.events.append(event)

    def _note_reached(self, event: Backward, reached: int) -> None:
        context, gradients = self._context, self._context.gradients
        event.reached = reached
        if reached & ~gradients.ever_reached:
            context.updates.prepare(reached)
            if event.step == 0:
                event.weights = tensors.summarize(context.parameters.among(reached).weights)
        gradients.ever_reached |= reached
        gradients.unused |= reached
        if not context.readings.batching:
            gradients.maybe_unused |= reached

    def _find_leaves(self, event: Backward, roots: list[Tensor]) -> None:
        """Walk the graph now and then (it is slow) for parameters that nothing else lists."""
        context = self._context
        passes = self._passes[id(event.stack)] = self._passes.get(id(event.stack), 0) + 1
        if passes.bit_count() == 1 or self._walked_version != context.structure_version:
            self._walked_version = context.structure_version
            context.parameters.mask(filter(self._is_weight, leaves_of(roots)))

    def _is_weight(self, leaf: Tensor) -> bool:
        """Tell a weight from an input. Once there is an optimizer, a weight must be known."""
        if isinstance(leaf, torch.nn.Parameter) or self._context.parameters.find(leaf):
            return tensors.has_local_values(leaf)
        return tensors.is_readable(leaf) and not self._context.updates.in_optimizers


def _readable_in(argument: object) -> list[Tensor]:
    return list(filter(tensors.has_local_values, tensors.operands(argument)))


class ClipObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        for name, limit_name in _CLIP_FUNCTIONS.items():
            for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
                if hasattr(owner, name):
                    context.recorder.patch(owner, name, functools.partial(self._clip, limit_name))

    def _clip(self, limit_name: str, /, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        given = args[0] if args else kwargs["parameters"]
        limit = float(args[1] if len(args) > 1 else kwargs[limit_name])
        try:
            listed = [given] if isinstance(given, Tensor) else list(given)
        except Exception as error:  # the script's own, which the call must still raise
            yield _calling_with(_raising(error), args, kwargs)
            return
        # torch warns about a spent generator, so it must be given a generator again.
        again = (p for p in listed) if isinstance(given, types.GeneratorType) else listed
        request = _calling_with(again, args, kwargs)
        # The script's iterator is spent now, so the call must go ahead whatever happens here.
        try:
            stack, group = context.recorder.stacks.current(), context.parameters.group(listed)
            context.gradients.notice_hand_changes(group, stack)
        except Exception as error:
            context.recorder.fault("a clip", error)
            yield request
            return
        event = Clip(context.recorder.step, stack, group.mask, limit, limit_name == "clip_value")
        readings = context.readings
        readings.then(lambda: setattr(event, "before", norm_of(group)))

        result = yield request

        if (
            not readings.batching
            and tensors.is_readable(result)
            and tensors.item(result) < limit - 1e-5
        ):
            context.gradients.accept_versions(group)  # each was multiplied by one
        else:
            context.gradients.measure(group.members)
        readings.then(lambda: setattr(event, "after", norm_of(group)))
        context.recorder.events.append(event)


def _calling_with(parameters: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Muted:
    if args:
        return Muted(((parameters, *args[1:]), kwargs))
    return Muted(((), kwargs | {"parameters": parameters}))


def _raising(error: Exception) -> Iterator[Tensor]:
    yield from ()
    raise error
