"""Snapshots of a module's weights as it is evaluated, copied or loaded, and of EMA copies."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.fingerprints import packed
from buglab.probe.frames import deciding_numbers
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.observers.weight_edits import CopyWriterFinder
from buglab.probe.recorder import Observation, WeakMap
from buglab.probe.snapshots import is_dense, own_tensors, saved_buffers, snapshot
from buglab.probe.updates import is_milestone
from buglab.trace.events import Forward
from buglab.trace.model import Edit, ModelCopy, Moment, StateEdit, Weights

_Layout = tuple[tuple[int, ...], ...]


@np.errstate(all="ignore")
def _are_unrelated(before: tensors.Array, after: tensors.Array) -> bool:
    """Whether the new weights match the old ones better when shifted to other positions.

    Weights that were pruned, shrunk or perturbed match best where they are.
    """
    old, new = (
        np.fft.rfft((x / np.linalg.norm(x, axis=1)[:, None]).ravel()) for x in (before, after)
    )
    matches = np.fft.irfft(old * new.conj()).round(4)
    return bool(matches[0] < matches.max())


class ModelStateObserver:
    def __init__(self, context: Context, structure: StructureObserver) -> None:
        self._context, self._structure = context, structure
        self._copy_writers = CopyWriterFinder(context)
        self._snapshots = context.trace.weights
        self._call_sites: dict[tuple[Moment, int, int], tuple[int, int]] = {}
        self._in_training = WeakMap[bool]()
        # A sample of each module's own tensors, by name, from when they were first seen.
        self._first = WeakMap[dict[str, bytes]]()
        self._unused_loads = WeakMap[tuple[Weights, list[weakref.ref[Tensor]], tensors.Array]]()
        self._current_copies = WeakMap[ModelCopy]()  # all of whose tensors have moved
        self._in_state_dict = False
        context.after_each_update.append(self._updated)
        context.before_forward.append(self._called)
        context.recorder.patch(nn.Module, "state_dict", self._state_taken)
        context.recorder.patch(nn.Module, "__setstate__", self._module_copied)
        context.around_load.append(self._loaded)

    def _updated(self, step: int) -> None:
        if step == 1:
            self._have_moved(self._structure.modules())
        if step in (1, WATCHED_STEPS):
            self._watch_copies()

    def _watch_copies(self) -> None:
        """Compare the copies now, since the script may call one only when training is over."""
        find, trained = self._context.parameters.find, self._context.gradients.ever_reached
        for module in self._structure.modules():
            with contextlib.suppress(AttributeError):  # its `__init__` has not run
                known = filter(None, map(find, module.parameters()))
                if not any(tracked.bit & trained for tracked in known):
                    self._compare_copy(module)

    def _weights(self, module: nn.Module) -> list[Tensor]:
        return list(filter(is_dense, map(self._context.parameters.values_of, module.parameters())))

    def _layout(self, module: nn.Module) -> _Layout:
        return tuple(tuple(weight.shape) for weight in self._weights(module))

    def _add_snapshot(self, moment: Moment, key: int = 0) -> tuple[Weights | None, bool]:
        """Add one snapshot for each step and call site. Also return whether it needs a sketch."""
        recorder = self._context.recorder
        step, stack = recorder.step, recorder.stacks.current()
        count, last = self._call_sites.get((moment, id(stack), key), (0, -2))
        if last == step:
            return None, False
        self._call_sites[moment, id(stack), key] = count + 1, step
        self._snapshots.append(record := Weights(moment, step, stack, len(recorder.events)))
        return record, last < step - 1 or is_milestone(count + 1)

    def _state_taken(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Observation:
        if not self._in_state_dict:
            self._state_copied(module)
            self._in_state_dict = True
            try:
                yield None
            finally:
                self._in_state_dict = False

    def _module_copied(self, module: nn.Module, /, state: Any) -> Observation:
        yield None
        # Children are copied first, so the whole model's snapshot replaces theirs.
        recorder = self._context.recorder
        last = self._snapshots[-1] if self._snapshots else None
        if last is None or (last.step, last.stack) != (recorder.step, recorder.stacks.current()):
            self._state_copied(module, key=0)
        elif last.sketch and module._modules:
            with contextlib.suppress(AttributeError):  # a child that holds its parent
                last.sketch = packed(snapshot(self._weights(module)).now())

    def _state_copied(self, module: nn.Module, key: int | None = None) -> None:
        record, needs_sketch = self._add_snapshot(Moment.COPIED, id(module) if key is None else key)
        if record is not None and needs_sketch:
            frames = self._context.recorder.stacks.user_frames()
            compared = [pair for each in frames for pair in deciding_numbers(each)]
            record.deciding = tuple(number for number, _ in compared)
            record.bar_is_open = any(is_own and abs(n) in (0, math.inf) for n, is_own in compared)
            with contextlib.suppress(AttributeError):
                record.is_empty = not [*module.parameters(), *module.buffers()]
                self._sketch_later(record, module)
            if key is not None:
                self._context.readings.flush()  # the next part of a deep copy asks for the sketch

    @contextlib.contextmanager
    def _loaded(self, module: nn.Module, state_dict: Any) -> Iterator[None]:
        yield
        self._unused_loads.clear()  # a later load may rightly replace an earlier one
        record, needs_sketch = self._add_snapshot(Moment.LOADED, id(module))
        if record is not None and needs_sketch:
            weights = self._weights(module)
            record.sketch = packed(samples := snapshot(weights).now())
            matrices = [row for row, weight in enumerate(weights) if weight.ndim > 1]
            refs = [weakref.ref(weights[row]) for row in matrices]
            self._unused_loads[module] = record, refs, samples[matrices]

    def _called(self, module: nn.Module, event: Forward) -> None:
        if (load := self._unused_loads.pop(module, None)) and load[0].step == event.step:
            self._check_load(*load)
        if module.training and torch.is_grad_enabled() and module in self._in_training:
            return
        context = self._context
        if torch.is_grad_enabled() and event.params & context.updates.in_optimizers:
            self._in_training[module] = True
            if module.training:
                return
        if not event.step:
            return
        record, needs_sketch = self._add_snapshot(Moment.CALLED, id(module))
        if record is None:
            return
        record.position = context.recorder.position_of(event)
        if not needs_sketch:
            return
        self._sketch_later(record, module)
        if not event.params & (context.updates.in_optimizers | context.gradients.ever_reached):
            record.twin = self._compare_copy(module)

    def _sketch_later(self, record: Weights, module: nn.Module) -> None:
        self._context.readings.fill(record, "sketch", snapshot(self._weights(module)).map(packed))

    def _check_load(
        self, record: Weights, refs: list[weakref.ref[Tensor]], before: tensors.Array
    ) -> None:
        """Notice weights that were initialised again between a load and their first use."""
        weights = [weight for ref in refs if (weight := ref()) is not None and is_dense(weight)]
        if weights and len(weights) == len(refs):
            after = snapshot(weights).now()
            if all((before != after).any(axis=1)) and _are_unrelated(before, after):
                writes = tape.writes_to(weights[0]) if (tape := self._context.tape) else []
                stack = writes[-1].stack if writes else ()
                self._context.trace.state_edits.append(
                    StateEdit(Edit.LOAD_OVERWRITTEN, record.step, stack, cause=record.stack)
                )

    def _compare_copy(self, module: nn.Module) -> ModelCopy | None:
        """Compare an untrained module with a trained one of the same shapes, if there is one."""
        if module in self._current_copies:
            return self._current_copies.get(module)
        layout = self._layout(module)
        trained = (each for each in list(self._in_training) if isinstance(each, nn.Module))
        model = next((each for each in trained if layout and self._layout(each) == layout), None)
        if model is None:
            return None
        moved = self._have_moved([*module.modules(), *model.modules()])
        stale = tuple(
            name
            for (name, _, mine), (_, _, theirs) in zip(
                saved_buffers(module), saved_buffers(model), strict=False
            )
            if id(theirs) in moved and id(mine) not in moved and mine.shape == theirs.shape
        )
        weights = self._weights(module)
        has_moved = any(id(weight) in moved for weight in weights)
        writer = self._copy_writers.writer_of(weights[0], has_moved)
        found = ModelCopy(has_moved, stale, self._structure.built_at(module), writer)
        if has_moved and all(id(buffer) in moved for *_, buffer in saved_buffers(module)):
            self._current_copies[module] = found
        return found

    def _have_moved(self, modules: list[nn.Module]) -> set[int]:
        """The ids of the modules' own tensors that differ from when they were first seen."""
        own = [
            (module, name, tensor)
            for module in modules
            for name, held in own_tensors(module).items()
            if is_dense(tensor := self._context.parameters.values_of(held))
        ]
        samples = map(np.ndarray.tobytes, snapshot([tensor for *_, tensor in own]).now())
        return {
            id(tensor)
            for (module, name, tensor), sample in zip(own, samples, strict=True)
            if self._first.setdefault(module, {}).setdefault(name, sample) != sample
        }
