"""The script's own in-place edits of weights, during the first updates."""

import math
from typing import Any

from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.observers.checkpoints import CheckpointObserver
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Update
from buglab.trace.model import Edit, StateEdit, Trace
from buglab.trace.sites import Stack

_MOST_WRITERS = 10_000


def address_of(value: object) -> int:
    try:
        return value.data_ptr() if isinstance(value, Tensor) and tensors.is_readable(value) else 0
    except RuntimeError:  # sparse
        return 0


class WeightEditObserver(UpdateListener):
    def __init__(
        self, context: Context, structure: StructureObserver, checkpoints: CheckpointObserver
    ) -> None:
        self._context, self._structure, self._checkpoints = context, structure, checkpoints
        self.found: list[StateEdit] = []
        self._writers: dict[int, Stack] = {}
        self._by_address: tuple[int, dict[int, TrackedParameter]] = 0, {}
        self._scaled: tuple[int, Stack, float] = 0, (), 0.0
        self._from_itself: dict[int, int] = {}  # by place, the parameters that it edits so
        self._trained: set[int] = set()
        context.updates.listeners.append(self)
        context.watch_early(["lerp_", "add_", "copy_"], self._combined)
        context.watch_early(["uniform_", "normal_"], self._written)
        context.watch_early(["__mul__", "__rmul__"], self._multiplied)
        context.recorder.patch(nn.Module, "load_state_dict", self._loading)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._trained.add(trained.mask)

    def finish(self, trace: Trace) -> None:
        trace.state_edits = self.found

    def last_writer(self, weight: Tensor) -> Stack:
        return self._writers.get(address_of(weight), ())

    def _written(self, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        if len(self._writers) >= _MOST_WRITERS:
            self._writers.clear()
        self._writers[address_of(tensor)] = self._context.recorder.stacks.current()

    def _combined(self, tensor: Tensor, /, other: Any = None, *args: Any, **kwargs: Any) -> None:
        if self._context.recorder.step:
            self._written(tensor)
            if address_of(tensor) == address_of(other) and tensor.shape == other.shape:
                self._note_if_trained(tensor)

    def _multiplied(self, tensor: Tensor, /, factor: Any) -> None:
        """Notice `tau * p + (1 - tau) * q`, where both are one tensor."""
        if type(factor) is float and self._context.recorder.step and tensor.grad_fn is None:
            address, stack = address_of(tensor), self._context.recorder.stacks.current()
            (before, place, other), self._scaled = self._scaled, (address, stack, factor)
            is_same_line = place and stack and place[-1].place == stack[-1].place
            if address == before and is_same_line and math.isclose(factor + other, 1.0):
                self._note_if_trained(tensor)

    def _loading(self, module: nn.Module, /, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Notice `target.load_state_dict(model.state_dict())`, where both are one model."""
        stack = self._context.recorder.stacks.current()
        self._context.readings.flush()  # for the samples
        views = [
            self._checkpoints.views.get(state_dict.get(n)) for n, _ in module.named_parameters()
        ]
        if views and all(
            view is not None
            and view.tracked.ref() is parameter
            and view.sample == view.tracked.sample
            and [site.place for site in view.stack] == [site.place for site in stack]
            for view, parameter in zip(views, module.parameters(), strict=True)
        ):
            for parameter in module.parameters():
                self._note_if_trained(parameter)

    def _note_if_trained(self, tensor: Tensor) -> None:
        context, recorder = self._context, self._context.recorder
        if self._by_address[0] != recorder.step:
            trained = context.parameters.among(context.gradients.ever_reached).members
            self._by_address = recorder.step, {address_of(t.ref()): t for t in trained}
        tracked = self._by_address[1].get(address_of(tensor) or -1)
        stack = recorder.stacks.current()
        if tracked is None or any(found.stack is stack for found in self.found):
            return
        edited = self._from_itself[id(stack)] = self._from_itself.get(id(stack), 0) | tracked.bit
        # A copy may share some layers with its model by design, but not all that is trained.
        if any(trained and not trained & ~edited for trained in self._trained):
            view = self._checkpoints.views.get(tensor)
            taken_at = view.stack if view is not None and view.step < recorder.step else ()
            taken_at = self._shallow_copy_of(tracked) or taken_at
            self.found.append(
                StateEdit(Edit.FROM_ITSELF, recorder.step, stack, tracked.path, taken_at)
            )

    def _shallow_copy_of(self, tracked: TrackedParameter) -> Stack:
        """Where a module that holds it was made, if that shares its tables with an earlier one."""
        tables: set[int] = set()
        for module in self._structure.modules():
            if (table := vars(module).get("_parameters")) is not None:
                if id(table) in tables and any(p is tracked.ref() for p in module.parameters()):
                    return self._structure.built_at(module)
                tables.add(id(table))
        return ()
