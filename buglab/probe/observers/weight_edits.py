"""The script's own arithmetic on weights, as in the update of an EMA or a target network."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.inspection.tape import Operation, Tape
from buglab.probe.observers.checkpoints import CheckpointObserver
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.snapshots import snapshot
from buglab.probe.tensors import address_of
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Update
from buglab.trace.experiments import lines_of
from buglab.trace.model import Edit, StateEdit
from buglab.trace.sites import Stack

_WATCHED_LINES = 1000


class WeightEditObserver(UpdateListener):
    """Finds trained weights that are averaged with themselves, or copied over themselves.

    Arithmetic is read from the tape. A load is seen in any run, since it may come late.
    """

    def __init__(
        self, context: Context, structure: StructureObserver, checkpoints: CheckpointObserver
    ) -> None:
        self._context, self._structure, self._checkpoints = context, structure, checkpoints
        self._found = context.trace.state_edits
        self._by_address: tuple[int, dict[int, TrackedParameter]] = 0, {}
        self._scaled: tuple[int, Stack, float] = 0, (), 0.0
        self._from_itself: dict[int, int] = {}  # by call site, the parameters that it edits
        self._trained: set[int] = set()
        context.updates.listeners.append(self)
        if context.tape is not None:
            context.tape.listeners.append(functools.partial(self._operated, context.tape))
        context.around_load.append(self._loading)

    def update_recorded(self, event: Update, trained: ParameterSet) -> None:
        self._trained.add(trained.mask)

    def _operated(self, tape: Tape, operation: Operation, args: Any, result: Any) -> None:
        name = operation.name.removeprefix("_foreach_")
        if not operation.step or operation.is_internal or operation.in_backward:
            return
        if name == "mul" and not operation.in_place and type(args[1]) is float:
            self._multiplied(args[0], args[1], operation.stack)
        elif name == "lerp" or (name in ("add", "copy") and operation.in_place):
            if any(isinstance(each, float) and each < 0 for each in operation.constants):
                return  # adding a negative multiple of itself is weight decay
            for one, other in zip(*map(tensors.operands, args[:2]), strict=False):
                # `w[:] -= step` ends with a copy of the slice over itself.
                writes = [each.stack for each in tape.writes_to(one)[-1:] if name == "copy"]
                is_same = address_of(one) == address_of(other) and one.shape == other.shape
                if is_same and lines_of(operation.stack) not in map(lines_of, writes):
                    self._note_if_trained(one)

    def _multiplied(self, tensor: Tensor, factor: float, stack: Stack) -> None:
        """Notice `tau * p + (1 - tau) * q`, where both are one tensor."""
        address = address_of(tensor)
        (before, earlier, other), self._scaled = self._scaled, (address, stack, factor)
        is_same_line = lines_of(earlier) == lines_of(stack)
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
            and lines_of(view.stack) == lines_of(stack)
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
        if tracked is None or any(found.stack is stack for found in self._found):
            return
        edited = self._from_itself[id(stack)] = self._from_itself.get(id(stack), 0) | tracked.bit
        # A copy may share some layers with its model by design, but not all that is trained.
        if any(trained and not trained & ~edited for trained in self._trained):
            view = self._checkpoints.views.get(tensor)
            taken_at = view.stack if view is not None and view.step < recorder.step else ()
            taken_at = self._shallow_copy_of(tracked) or taken_at
            self._found.append(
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


class CopyWriterFinder:
    """Finds the line that first changes a copy of a model, in a run that may have no tape."""

    def __init__(self, context: Context) -> None:
        self._recorder, self._lines = context.recorder, context.lines
        self._writers: dict[int | None, Stack] = {}  # by the address of a copy's first weight

    def writer_of(self, weight: Tensor, has_moved: bool) -> Stack:
        """The line, if it has been seen. A copy that has not moved is watched from now on."""
        address, ref = address_of(weight), weakref.ref(weight)

        def sample() -> bytes:
            return b"" if (alive := ref()) is None else snapshot([alive]).now().tobytes()

        def check(line: Stack) -> bool:
            if sample() != first:
                self._writers[address] = line
            return bool(self._writers[address]) or self._recorder.step >= WATCHED_STEPS

        if address not in self._writers and not has_moved and self._recorder.step < WATCHED_STEPS:
            self._writers[address], first = (), sample()
            self._lines.start(check, _WATCHED_LINES)
        return self._writers.get(address, ())
