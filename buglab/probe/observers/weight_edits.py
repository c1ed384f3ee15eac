"""The script's own arithmetic on weights, as in the update of an EMA or a target network."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.observers.checkpoints import CheckpointObserver
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Update
from buglab.trace.model import Edit, StateEdit, Trace
from buglab.trace.sites import Stack

_MOST_WRITERS = 10_000
_MOST_STEPS = 256  # for which a frozen teacher makes every product a little slower
_ENOUGH_STEPS = 2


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
        context.around_load.append(self._loading)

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

    @contextlib.contextmanager
    def _loading(self, module: nn.Module, state_dict: Any) -> Iterator[None]:
        """Notice `target.load_state_dict(model.state_dict())`, where both are one model."""
        stack = self._context.recorder.stacks.current()
        self._context.readings.flush()  # for the samples
        given = (state_dict.get(name) for name, _ in module.named_parameters())
        views = [None if each is None else self._checkpoints.views.get(each) for each in given]
        if views and all(
            view is not None
            and view.tracked.ref() is parameter
            and view.sample == view.tracked.sample
            and [site.place for site in view.stack] == [site.place for site in stack]
            for view, parameter in zip(views, module.parameters(), strict=True)
        ):
            for parameter in module.parameters():
                self._note_if_trained(parameter)
        yield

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


@dataclass
class Averaging:
    stack: Stack = ()
    steps: set[int] = field(default_factory=set)


class AveragingObserver:
    """A slow copy is updated from more than half of itself. A pull towards a copy takes less."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._by_address: dict[int, Averaging] = {}
        self._undo: list[Callable[[], None]] = []
        self._steps_left = 0
        context.after_each_update.append(self._updated)

    def watch(self, weights: list[Tensor]) -> Averaging:
        """Watch a copy's weights from the next update on, and return what has been seen."""
        addresses = list(filter(None, map(address_of, weights)))
        if not addresses or addresses[0] not in self._by_address:
            self._by_address |= dict.fromkeys(addresses, seen := Averaging())
            self._steps_left = _MOST_STEPS
            return seen
        return self._by_address[addresses[0]]

    def _updated(self, step: int) -> None:
        if not self._steps_left or step <= WATCHED_STEPS:  # until then others patch these methods
            return
        is_settled = all(len(each.steps) >= _ENOUGH_STEPS for each in self._by_address.values())
        self._steps_left = 0 if is_settled else self._steps_left - 1
        patch = self._recorder.patch
        if self._steps_left and not self._undo:
            for name in ("__mul__", "__rmul__", "mul", "mul_"):
                self._undo.append(patch(Tensor, name, self._scaled))
            self._undo += (patch(Tensor, name, self._interpolated) for name in ("lerp", "lerp_"))
        while self._undo and not self._steps_left:
            self._undo.pop()()

    def _scaled(self, tensor: Tensor, /, other: Any = None, **kwargs: Any) -> None:
        if isinstance(other, float) and 0.5 < other < 1:
            seen = self._by_address.get(address_of(tensor))
            if seen is not None:
                seen.stack = seen.stack or self._recorder.stacks.current()
                seen.steps.add(self._recorder.step)

    def _interpolated(self, start: Tensor, /, end: Any, weight: Any, **kwargs: Any) -> None:
        if isinstance(weight, float):
            self._scaled(start, 1 - weight)
            self._scaled(end, weight)
