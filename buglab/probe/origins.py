"""Second runs that follow a value back to the line that made it: a batch's data, or a NaN.

A call of torch's shows its arguments. NumPy's, pandas's and the rest do not, so an array that is
new after a statement is taken to come from those that the statement read.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.frames import drops_result, parts_of, touched
from buglab.probe.inspection.inspector import without_workers
from buglab.probe.inspection.tape import Operation, Tape
from buglab.probe.recorder import Stacks, WeakMap, outward
from buglab.probe.tensors import Array, is_data, is_square
from buglab.probe.updates import UpdateListener
from buglab.trace.events import Forward, Loss
from buglab.trace.model import Trace
from buglab.trace.sites import Site, Stack
from buglab.trace.watch import Call, Lineage, Reached, Sought, Value

_MOST_MEASURED = 2**20  # values of one array; a larger one is sampled
_HUGE = 1e30  # stands for infinity, as in an additive mask
_MOST_PARENTS = 64  # for one expression; a loop that writes in place has a new one each time
_MOST_MEASUREMENTS = 32  # of the arrays of one value, whose moments are averaged
_INDEXING = ("__getitem__", "__setitem__", "index_select", "gather")
_CONVERTING = ("tensor", "as_tensor")
_MOST_RUNS = 4096  # of a line between two updates; a row for each of a large batch's
_MOST_READ = 256  # arrays that one statement is held to have read
_SAMPLED_VALUES = 256  # values of a NumPy array, to see whether a statement wrote to it
# float32 cannot count beyond this. Such values have diverged, and overflow on an arbitrary line.
_DIVERGED = 2.0**24


def numbers_in(array: Any, most: int = _MOST_MEASURED) -> Array:
    """Evenly spaced rows, flattened. Empty if they are not numbers."""
    rows = array[:: math.prod(array.shape) // most + 1] if array.shape else array
    flat = tensors.values_of(rows) if isinstance(rows, Tensor) else np.asarray(rows).reshape(-1)
    return flat.astype(np.float64) if flat.dtype.kind in "biuf" else np.empty(0)


class Values:
    """The tree of values. Arrays that one expression makes from one parent share a node."""

    def __init__(self, stacks: Stacks) -> None:
        self.all: list[Value] = []
        self.of = WeakMap[int]()  # by array
        self.built_at = WeakMap[Stack]()  # by any other object
        self._stacks = stacks
        self._known: dict[object, dict[object, int]] = defaultdict(dict)
        self._measured = Counter[int]()

    def add(
        self,
        array: Any,
        operation: str,
        parent: int | None,
        index: int | None = None,
        route: Stack | None = None,
    ) -> int:
        """Note an array that was made at `route`, or else by what is running now."""
        shape = tuple(array.shape)
        known = self._known[route or id(self._stacks.current()), operation, shape]
        number = known.get((parent, index))
        if number is None and len(known) >= _MOST_PARENTS:
            number = next(reversed(known.values()))
        elif number is None:
            number = known[parent, index] = len(self.all)
            self.all.append(Value(route or self.route(), operation, shape, parent, index))
        self.of[array] = number
        if self._measured[number] < _MOST_MEASUREMENTS:
            self._measured[number] += 1
            _measure(self.all[number], numbers_in(array), self._measured[number])
        return number

    def route(self, start: FrameType | None = None) -> Stack:
        route: Stack = ()
        for frame in outward(start or sys._getframe()):
            if self._stacks.owns(frame.f_code.co_filename):
                route = (*self._stacks.of(frame)[-1:], *route)
            owner = first_argument(frame)
            if owner in self.built_at and not isinstance(owner, nn.Module):
                route = (*self.built_at[owner], *route)
        return route

    def sources(self, array: Any, candidates: Sequence[Any]) -> tuple[int | None, int | None]:
        """Of the arrays that a statement read, the likeliest parent of this one, and its index."""
        known = [each for each in candidates if each in self.of and each is not array]

        def is_index(other: Any) -> bool:
            is_integer = "int" in _dtype(other)
            is_order = is_integer and len(other.shape) == 1 and other.shape == array.shape[:1]
            return is_order and len(np.unique(numbers_in(other))) > len(array) / 2

        def likeness(other: Any) -> tuple[bool, bool, bool, bool, int]:
            return (
                isinstance(other, np.ndarray) and np.may_share_memory(other, _address(array)),
                not is_index(other),
                other.shape[1:] == array.shape[1:],
                other.shape == array.shape,
                math.prod(other.shape),
            )

        parent = max(known, key=likeness, default=None)
        index = next((each for each in known if each is not parent and is_index(each)), None)
        numbers = [None if each is None else self.of[each] for each in (parent, index)]
        return numbers[0], numbers[1]


def first_argument(frame: FrameType) -> object:
    """A method's object."""
    code = frame.f_code
    is_method = code.co_argcount and code.co_qualname.removesuffix(code.co_name)[-2:] not in ">."
    return frame.f_locals.get(code.co_varnames[0]) if is_method else None


def _address(array: Any) -> Any:
    view = tensors.view_of(array) if isinstance(array, Tensor) else array
    return view if isinstance(view, np.ndarray) else np.empty(0)


@np.errstate(all="ignore")
def _measure(value: Value, numbers: Array, count: int) -> None:
    if count == 1:
        value.digest = xxh3_64_intdigest(numbers.data)
    if len(numbers := numbers[~np.isnan(numbers)].clip(-_HUGE, _HUGE)):
        value.least = min(float(numbers.min()), value.least if count > 1 else math.inf)
        square = value.deviation**2 + value.mean**2
        square += (float(np.mean(numbers**2)) - square) / count
        value.mean += (float(numbers.mean()) - value.mean) / count
        value.deviation = math.sqrt(max(square - value.mean**2, 0))


@dataclass
class _Statement:
    frame: FrameType
    site: Site
    read: list[Any]  # arrays, and those that the functions which it called have returned
    samples: list[tuple[Any, bytes]]


class OriginFollower(TorchFunctionMode):
    """Watches torch's functions and the user's statements until the sought calls have been made.

    It cannot use the tape, since most data is prepared by NumPy and the like.
    """

    def __init__(self, context: Context, sought: Iterable[Sought]) -> None:
        self._recorder, self._stacks = context.recorder, context.recorder.stacks
        self._pending = set(sought)
        self._values = Values(self._stacks)
        self._lineage = context.trace.lineage = Lineage(self._values.all)
        self._running: dict[FrameType, _Statement] = {}
        self._runs = Counter[tuple[int, int]]()
        self._inputs: list[int] = []
        self._is_watching = self._is_updating = False
        context.on_batch.append(self._given)
        context.on_targets.append(self._scored)
        context.after_each_update.append(self._updated)
        context.before_backward.append(self._backward_begins)
        # Workers would make their batches out of sight.
        setattr(DataLoader, "_get_iterator", lambda loader: self._iterator(loader))  # noqa: B010
        self._watch(True)
        self.__enter__()  # type: ignore[no-untyped-call]

    def _iterator(self, loader: DataLoader[Any]) -> object:
        iterator = without_workers(loader)
        self._values.built_at[iterator] = self._values.built_at.get(loader) or ()
        return iterator

    def _backward_begins(self) -> None:
        self._is_updating = True  # and gradients and an optimizer's state are no data

    def _updated(self, step: int) -> None:
        self._is_updating = False
        self._runs.clear()
        self._watch(any(each.step <= step for each in self._pending))

    def _watch(self, is_on: bool) -> None:
        self._is_watching = is_on
        sys.settrace(self._on_call if is_on else None)
        for frame in self._stacks.user_frames():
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
                self._lineage.reached.append(Reached(sought, value, tuple(self._inputs)))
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
        frames = self._stacks.user_frames()
        for tensor in made:
            is_new = not any(tensor is each for each in given)
            value = self._values.all[self._values.add(tensor, name, parent, index)]
            value.dropped = is_new and bool(frames) and drops_result(frames[0], name)
            value.skips_first = name == "__getitem__" and _skips_first(args[1])

    def _number(self, array: Any) -> int:
        """The array's node. An array that has none yet was made by the running statement."""
        if (number := self._values.of.get(array)) is not None:
            return number
        return self._values.add(array, "", *self._values.sources(array, self._read()))

    def _read(self) -> list[Any]:
        statement = self._statement_in(sys._getframe())
        return statement.read if statement else []

    def _statement_in(self, start: FrameType | None) -> _Statement | None:
        """The statement that is running in the nearest of the user's frames, from this one out."""
        frames = self._stacks.user_frames(start) if start else []
        return self._running.get(frames[0]) if frames else None

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._stacks.owns(frame.f_code.co_filename) or self._recorder.thread is None:
            return None
        if (caller := self._statement_in(frame.f_back)) is not None:
            with self._recorder.own_work("where an argument was made"):
                owner, arguments = first_argument(frame), frame.f_locals.values()
                self._adopt([owner], caller)
                if frame.f_locals is not frame.f_globals:
                    given = (each for each in arguments if each is not owner)
                    self._adopt(parts_of(list(given)), caller)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        with self._recorder.own_work("where an array was made"):
            if event != "exception" and (ended := self._running.pop(frame, None)) is not None:
                self._ended(frame, ended, arg)
            line = id(frame.f_code), frame.f_lineno
            if event == "line" and self._runs[line] < _MOST_RUNS:
                self._runs[line] += 1
                read = list(filter(is_data, touched(frame, frame.f_lineno)))
                samples = [(each, _sample(each)) for each in read if type(each) is np.ndarray]
                self._running[frame] = _Statement(frame, self._stacks.of(frame)[-1], read, samples)
        return self._on_line

    def _ended(self, frame: FrameType, statement: _Statement, result: object) -> None:
        for array, before in statement.samples:
            if _sample(array) != before:
                self._values.add(
                    array, "", self._values.of.get(array), route=self._route(statement)
                )
        returned = list(parts_of(result))
        self._adopt([*touched(frame, statement.site.line), *returned], statement)
        if (caller := self._statement_in(frame.f_back)) is not None:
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


def _sample(array: Any) -> bytes:
    return numbers_in(array, _SAMPLED_VALUES).tobytes()


class NotFiniteFinder(UpdateListener):
    """Tapes what comes before the first pass, where data is made, and the update that breaks."""

    def __init__(self, context: Context, update: int) -> None:
        self._context, self._update, self._tape = context, update, Tape(context)
        # For each result that is not finite: whether it holds a NaN, and the line to blame.
        self._broken: dict[Operation, tuple[bool, Stack]] = {}
        self._lines: dict[int, Stack] = {}  # that made each autograd node, by its number
        self._tape.listeners.append(self._operated)
        self._tape.start()
        context.before_forward.append(self._start_or_stop)
        context.after_each_update.append(self._start_or_stop)

    def finish(self, trace: Trace) -> None:
        # The backward pass ends at the weights, so its last such result is one that they received.
        gradients = (each for each in reversed(self._broken) if each.in_backward)
        blamed = self._origin(self._tape.losses)
        trace.not_finite_at = (self._origin(gradients) or ()) if blamed is None else blamed

    def _start_or_stop(self, *_: object) -> None:
        self._tape.start() if self._context.recorder.step == self._update - 1 else self._tape.stop()

    def _operated(self, operation: Operation, args: Any, result: Any) -> None:
        self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, operation.stack)
        sizes = _largest_values(args[:1] if result is None else result)
        if not all(map(math.isfinite, sizes)):
            origin = self._origin(operation.parents)
            if origin is None:
                has_diverged = any(_DIVERGED < each < math.inf for each in _largest_values(args))
                origin = () if has_diverged else self._line_of(operation)
            self._broken[operation] = any(map(math.isnan, sizes)), origin

    def _origin(self, operations: Iterable[Operation]) -> Stack | None:
        """The line behind those that are not finite. A NaN counts before a mask's infinity."""
        broken = (self._broken[each] for each in operations if each in self._broken)
        return max(broken, key=lambda each: each[0], default=(False, None))[1]

    def _line_of(self, operation: Operation) -> Stack:
        """For a gradient, the line of the forward pass. One that another rank sent has none."""
        node = torch._C._current_autograd_node()
        if node is None or not node.next_functions:
            return () if operation.in_backward else operation.stack
        return self._lines.get(max(n for n in (-1, *self._lines) if n <= node._sequence_nr()), ())


def _largest_values(value: object) -> list[float]:
    dense = filter(tensors.is_strided, tensors.operands(value))
    floats = (each for each in dense if each.is_floating_point() and each.numel())
    return [float(tensors.plain(each).abs().max()) for each in floats]
