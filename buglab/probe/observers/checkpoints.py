"""Values that leave the model or its graph: saves and loads, `detach`, `item` and the like."""

import contextlib
import functools
import os
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.recorder import MUTED, Observation, WeakMap
from buglab.probe.snapshots import own_tensors
from buglab.trace.events import Checkpoint, Read
from buglab.trace.sites import Stack

_MOST_SCALARS = 16
_MOST_KEYS = 256


@dataclass
class _View:
    """A detached tensor that shares its memory with a parameter."""

    tracked: TrackedParameter
    step: int
    stack: Stack
    sample: bytes


class CheckpointObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.views = WeakMap[_View]()
        self._shallow_copies = WeakMap[list[_View]]()
        self._initial_states = WeakMap[Stack]()  # their parameters may not be tracked yet
        context.recorder.patch(nn.Module, "__setstate__", self._copied)
        context.recorder.patch(nn.Module, "state_dict", self._state_taken)
        context.recorder.patch(torch, "save", self._saved)
        context.recorder.patch(nn.Module, "load_state_dict", self._loaded)
        context.recorder.patch_on_import("safetensors.torch", "save_file", self._saved_safely)

    def is_weight_view(self, tensor: Tensor) -> bool:
        if tensor.grad_fn is not None:
            return False
        return self._context.parameters.find(tensor) is not None or tensor in self.views

    def view_taken(self, tensor: Tensor) -> Observation:
        context = self._context
        tracked = context.parameters.find(tensor)
        if tracked is None:
            view = self.views.get(tensor)
        else:
            stack = context.recorder.stacks.current()
            view = _View(tracked, context.recorder.step, stack, b"")
            context.readings.then(lambda: setattr(view, "sample", tracked.sample))
        if view is not None:
            self.views[(yield MUTED)] = view

    def _copied(self, module: nn.Module, /, state: Any) -> Observation:
        """Notice a shallow copy of a module, which shares the parameters being trained."""
        context = self._context
        yield None
        # A deep copy's children may not be filled in yet.
        with contextlib.suppress(AttributeError):
            first = next(module.parameters(), None)
            if first is not None and context.parameters.find(first) and context.recorder.step:
                stack, step = context.recorder.stacks.current(), context.recorder.step
                context.readings.flush()
                shared = filter(None, map(context.parameters.find, module.parameters()))
                self._shallow_copies[module] = [_View(t, step, stack, t.sample) for t in shared]

    def _state_taken(self, module: nn.Module, /, *args: Any, **kw: Any) -> Observation | None:
        if not self._context.recorder.step:
            return self._note_initial_state()
        views = self._shallow_copies.get(module)
        return None if views is None else self._backdate(views)

    def _note_initial_state(self) -> Observation:
        if isinstance(state := (yield None), OrderedDict):
            self._initial_states[state] = self._context.recorder.stacks.current()

    def _backdate(self, views: list[_View]) -> Observation:
        """Date the `state_dict` of a shallow copy from when that copy was made."""
        state = yield MUTED
        by_address = {p.data_ptr(): view for view in views if (p := view.tracked.ref()) is not None}
        for tensor in saved_tensors(state):
            if view := by_address.get(tensor.data_ptr()):
                self.views[tensor] = view

    def _saved_safely(self, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Observation:
        return self._saved(tensors, filename)

    def _saved(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Observation:
        self._context.updates.notice_hand_updates()
        for listener in self._context.before_save:
            listener(obj, f)
        yield MUTED
        name = os.fsdecode(f) if isinstance(f, str | os.PathLike) else getattr(f, "name", "")
        event = self._record("save", obj)
        event.name = os.path.basename(name) if isinstance(name, str) else ""
        if isinstance(obj, dict):
            numbers = [(k, v) for k, v in obj.items() if type(v) in (int, float)]
            event.scalars = {str(k): float(v) for k, v in numbers[:_MOST_SCALARS]}

    def _loaded(self, module: nn.Module, /, state_dict: Any, *args: Any, **kw: Any) -> Observation:
        with contextlib.ExitStack() as listeners:
            for listener in self._context.around_load:
                listeners.enter_context(listener(module, state_dict))
            yield from self._load(module, state_dict)

    def _load(self, module: nn.Module, state_dict: Any) -> Observation:
        context = self._context
        context.updates.notice_hand_updates()
        context.updates.digest_latest()
        event = self._record("load", state_dict)
        if event.step and state_dict in self._initial_states:  # `get` raises on a plain dict
            trained = context.parameters.mask(module.parameters()) & context.gradients.ever_reached
            live = {tensors.address_of(t.ref()) for t in context.parameters.among(trained).members}
            # A script that has replaced some entries means the others to be the live weights.
            if any(live) and live - {0} <= set(map(tensors.address_of, state_dict.values())):
                event.aliased_at, event.aliased_step = self._initial_states[state_dict], 0
        unmatched = yield MUTED
        event.entries, event.missing = _count_entries(module), len(unmatched.missing_keys)
        event.misnamed = _misnamed(module, state_dict, unmatched)
        event.params = context.parameters.mask(module.parameters())
        loaded = [t for t in context.parameters.among(event.params).members if t.sample]
        context.updates.sampler.resample(ParameterSet(loaded))  # so that the jump is no update

    def _record(self, action: str, contents: object) -> Checkpoint:
        found = saved_tensors(contents)
        summary = tensors.summarize(found)
        event = self._context.recorder.emit(Checkpoint, action=action, contents=summary)
        for tensor in found:
            view = self.views.get(tensor)
            if view is None or not (view.step < event.step or action == "load"):
                continue
            self._context.readings.flush()  # for the samples
            if _has_moved_under(view, tensor):
                event.aliased_at, event.aliased_step = view.stack, view.step
                break
        return event


def _count_entries(module: nn.Module) -> int:
    """Count `state_dict`'s keys without running its hooks, but for BatchNorm's optional count."""
    return sum(
        name not in (*part._non_persistent_buffers_set, "num_batches_tracked")
        for _, part in module.named_modules(remove_duplicate=False)
        for name in own_tensors(part)
    )


def _misnamed(module: nn.Module, state: Any, unmatched: Any) -> tuple[str, ...]:
    """Find a skipped key that is a missing one, but for a wrapper such as `module.` in its path."""
    shapes = {name: p.shape for name, p in module.named_parameters() if tensors.is_readable(p)}
    for missing in unmatched.missing_keys[:_MOST_KEYS]:
        for given in unmatched.unexpected_keys[:_MOST_KEYS]:
            short, long = sorted((missing.split("."), given.split(".")), key=len)
            rest = iter(long)
            is_wrapped = len(short) > 1 and all(part in rest for part in short)
            if is_wrapped and shapes.get(missing, 0) == getattr(state.get(given), "shape", 1):
                return missing, given
    return ()


def _has_moved_under(view: _View, tensor: Tensor) -> bool:
    parameter, sample = view.tracked.ref(), view.tracked.sample
    if parameter is None or not sample or parameter.data_ptr() != tensor.data_ptr():
        return False
    return view.sample != sample


def saved_tensors(contents: object) -> list[Tensor]:
    return tensors.tensors_in(contents, depth=6, distributed=True, modules=True)


def _scalar(tensor: Tensor) -> float | None:
    is_scalar = tensor.numel() == 1 and tensor.is_floating_point() and tensors.is_readable(tensor)
    return float(tensors.item(tensor)) if is_scalar else None


class ReadObserver:
    def __init__(self, context: Context, checkpoints: CheckpointObserver) -> None:
        self._context, self._checkpoints = context, checkpoints
        self._recent: dict[tuple[int, str], Read] = {}
        self._events_seen = 0
        for method in ("item", "tolist", "numpy"):
            context.recorder.patch(Tensor, method, functools.partial(self._read, method))
        context.recorder.patch(Tensor, "detach", self._detached)

    def _read(self, method: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
        recorder = self._context.recorder
        if len(recorder.events) != self._events_seen:
            self._recent.clear()
        stack = recorder.stacks.current()
        key = id(stack), method
        if key in self._recent:
            self._recent[key].count += 1
        else:
            self._recent[key] = Read(
                recorder.step,
                stack,
                method=method,
                direct=recorder.called_by_user(),
                graph=tensor.requires_grad,
                of_loss=tensor in self._context.losses,
            )
            if recorder.step < WATCHED_STEPS and tensor.grad_fn is not None:
                self._recent[key].value = _scalar(tensor)
            recorder.events.append(self._recent[key])
        self._events_seen = len(recorder.events)

    def _detached(self, tensor: Tensor, /) -> Observation | None:
        if self._checkpoints.is_weight_view(tensor):
            return self._checkpoints.view_taken(tensor)
        matters = tensor.grad_fn is not None or tensor in self._context.losses
        if matters and self._context.recorder.called_by_user():
            self._read("detach", tensor)
        return None
