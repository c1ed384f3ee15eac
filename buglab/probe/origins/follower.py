"""Watching torch's operations and the user's statements until the sought calls have been made.

An operation of torch's shows its arguments. NumPy's, pandas's and the rest do not, so an array that
is new after a statement is taken to come from those that the statement read.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.inspector import without_workers
from buglab.probe.origins import statements
from buglab.probe.origins.values import Values, first_argument, is_data, is_square, numbers_in
from buglab.trace.events import Forward, Loss
from buglab.trace.sites import Site, Stack
from buglab.trace.watch import Call, Lineage, Reached, Sought

_INDEXING = ("__getitem__", "__setitem__", "index_select", "gather")
_CONVERTING = ("tensor", "as_tensor")
_MOST_RUNS = 4096  # of a line between two updates; a row for each of a large batch's
_MOST_READ = 256  # arrays that one statement is held to have read
_GLIMPSE = 256  # values of a NumPy array, to see whether a statement wrote to it


@dataclass
class _Statement:
    frame: FrameType
    site: Site
    read: list[Any]  # arrays, and those that the functions which it called have returned
    glimpses: list[tuple[Any, bytes]]


class OriginFollower(TorchFunctionMode):
    def __init__(self, context: Context, sought: Iterable[Sought]) -> None:
        self._recorder, self._stacks = context.recorder, context.recorder.stacks
        self._pending = set(sought)
        self._values = Values(self._stacks)
        self.lineage = Lineage(self._values.all)
        self._running: dict[FrameType, _Statement] = {}
        self._runs = Counter[tuple[int, int]]()
        self._inputs: list[int] = []
        self._is_watching = self._is_updating = False
        context.on_batch.append(self._given)
        context.on_targets.append(self._scored)
        context.after_each_update.append(self._updated)
        self._recorder.patch(Tensor, "backward", self._backward_begins)
        # Workers would make their batches out of sight.
        setattr(DataLoader, "_get_iterator", lambda loader: self._iterator(loader))  # noqa: B010
        self._watch(True)
        self.__enter__()  # type: ignore[no-untyped-call]

    def _iterator(self, loader: DataLoader[Any]) -> object:
        iterator = without_workers(loader)
        self._values.built_at[iterator] = self._values.built_at.get(loader) or ()
        return iterator

    def _backward_begins(self, *args: Any, **kwargs: Any) -> None:
        self._is_updating = True  # and gradients and an optimizer's state are no data

    def _updated(self, step: int) -> None:
        self._is_updating = False
        self._runs.clear()
        self._watch(any(each.step <= step for each in self._pending))

    def _watch(self, is_on: bool) -> None:
        self._is_watching = is_on
        sys.settrace(self._on_call if is_on else None)
        for frame in self._stacks.user_frames(sys._getframe()):
            frame.f_trace = self._on_line if is_on else None

    def _given(self, forward: Forward, inputs: Sequence[Tensor]) -> None:
        self._is_updating = False
        if self._is_watching and inputs and is_data(inputs[0]):
            self._inputs = [self._at_call(inputs[0])]
            self._reach(Call.MODEL, forward.stack, self._inputs[0])

    def _scored(self, loss: Loss, given: Tensor, target: Tensor, options: dict[str, Any]) -> None:
        if self._is_watching and is_data(target):
            self._reach(Call.LOSS, loss.stack, self._at_call(target))

    def _at_call(self, tensor: Tensor) -> int:
        return self._values.add(tensor[...], "", self._number(tensor))

    def _reach(self, call: Call, stack: Stack, value: int) -> None:
        for sought in list(self._pending):
            if (sought.call, sought.stack) == (call, stack) and sought.step <= self._recorder.step:
                self._pending.remove(sought)
                self.lineage.reached.append(Reached(sought, value, tuple(self._inputs)))
        if not self._pending:
            self._watch(False)
            self._recorder.stop("the values that were sought have been followed")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._is_watching and not self._is_updating:
            with self._recorder.own_work("where a tensor was made"):
                given = (*args, *(kwargs or {}).values())
                self._operated(getattr(func, "__name__", ""), given, result)
        return result

    def _operated(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        if name == "embedding" and is_data(args[0]):
            self._inputs.append(self._number(args[0]))
        if any(each.requires_grad for each in tensors.tensors_in(args)):
            for mask in filter(is_square, args):
                self._reach(Call.MASK, self._stacks.current()[-1:], self._at_call(mask))
            return
        made = args[:1] if name == "__setitem__" else tensors.tensors_in(result)
        if not (made := list(filter(is_data, made))):
            return
        parts = (
            part for each in args for part in (each if type(each) in (list, tuple) else [each])
        )
        given = list(filter(is_data, parts))
        parent = index = None
        if given and name in _INDEXING:
            parent = self._number(given[0])
            index = self._number(given[1]) if given[1:] and name != "__setitem__" else None
        elif given:
            main = max(given, key=lambda each: ("bool" not in _dtype(each), np.prod(each.shape)))
            parent = self._number(main)
        elif name in _CONVERTING:  # of numbers, which the statement may have taken from an array
            parent, index = self._values.sources(made[0], self._read())
        frames = self._stacks.user_frames(sys._getframe())
        for tensor in made:
            is_new = not any(tensor is each for each in given)
            value = self._values.all[self._values.add(tensor, name, parent, index)]
            value.dropped = is_new and bool(frames) and statements.drops_result(frames[0], name)
            value.skips_first = name == "__getitem__" and _skips_first(args[1])

    def _number(self, array: Any) -> int:
        """The array's value. One that is not known yet was made by the running statement."""
        if (number := self._values.of.get(array)) is not None:
            return number
        return self._values.add(array, "", *self._values.sources(array, self._read()))

    def _read(self) -> list[Any]:
        frames = self._stacks.user_frames(sys._getframe())
        statement = self._running.get(frames[0]) if frames else None
        return statement.read if statement else []

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._stacks.owns(frame.f_code.co_filename) or self._recorder.thread is None:
            return None
        callers = self._stacks.user_frames(frame.f_back)
        if callers and (caller := self._running.get(callers[0])) is not None:
            with self._recorder.own_work("where an argument was made"):
                owner, arguments = first_argument(frame), frame.f_locals.values()
                self._adopt([owner], caller)
                if frame.f_locals is not frame.f_globals:
                    given = (each for each in arguments if each is not owner)
                    self._adopt(statements.parts_of(list(given)), caller)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        with self._recorder.own_work("where an array was made"):
            if event != "exception" and (ended := self._running.pop(frame, None)) is not None:
                self._ended(frame, ended, arg)
            place = id(frame.f_code), frame.f_lineno
            if event == "line" and self._runs[place] < _MOST_RUNS:
                self._runs[place] += 1
                read = list(filter(is_data, statements.touched(frame, frame.f_lineno)))
                glimpses = [(each, _glimpse(each)) for each in read if type(each) is np.ndarray]
                self._running[frame] = _Statement(frame, self._stacks.of(frame)[-1], read, glimpses)
        return self._on_line

    def _ended(self, frame: FrameType, statement: _Statement, result: object) -> None:
        for array, before in statement.glimpses:
            if _glimpse(array) != before:
                self._values.add(
                    array, "", self._values.of.get(array), route=self._route(statement)
                )
        returned = list(statements.parts_of(result))
        self._adopt([*statements.touched(frame, statement.site.line), *returned], statement)
        callers = self._stacks.user_frames(frame.f_back)
        if callers and (caller := self._running.get(callers[0])) is not None:
            caller.read = [*filter(is_data, returned), *caller.read][:_MOST_READ]

    def _adopt(self, items: Iterable[Any], statement: _Statement) -> None:
        """Note the arrays and the objects that are new as this statement's."""
        values = self._values
        for item in items:
            if is_data(item):
                if item not in values.of:
                    values.add(
                        item, "", *values.sources(item, statement.read), self._route(statement)
                    )
            elif type(item).__weakrefoffset__ and item not in values.built_at:
                values.built_at[item] = self._route(statement)

    def _route(self, statement: _Statement) -> Stack:
        return (*self._values.route(statement.frame)[:-1], statement.site)


def _skips_first(index: object) -> bool:
    cuts = (each for each in (index if type(index) is tuple else [index]) if type(each) is slice)
    return any(type(cut.start) is int and cut.start == 1 for cut in cuts)


def _dtype(array: Any) -> str:
    return str(getattr(array, "dtype", ""))


def _glimpse(array: Any) -> bytes:
    return numbers_in(array, _GLIMPSE).tobytes()
