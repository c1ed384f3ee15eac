"""The tree of values: which array was made from which, and where."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from buglab.probe import tensors
from buglab.probe.stacks import Stacks
from buglab.probe.tensors import Array
from buglab.probe.weak import WeakMap
from buglab.trace.sites import Stack
from buglab.trace.watch import Value

_MOST_MEASURED = 2**20  # values of one array; a larger one is sampled
_HUGE = 1e30  # stands for infinity, as in an additive mask
_MOST_PARENTS = 64  # for one expression; a loop that writes in place has a new one each time
_MOST_LOOKS = 32  # at the arrays of one value, whose moments are averaged


def is_data(item: Any) -> bool:
    """Whether it is a tensor without a graph, a NumPy array or a table that converts to one."""
    if isinstance(item, Tensor):
        is_plain = tensors.is_readable(item) and item.layout is torch.strided
        return is_plain and not (item.requires_grad or type(item) is nn.Parameter)
    kind = type(item)
    return hasattr(kind, "__array__") and hasattr(kind, "shape") and len(item.shape) > 0


def is_square(item: Any) -> bool:
    """Whether it could be a mask for attention."""
    return (
        isinstance(item, Tensor) and is_data(item) and item.shape[-2:-1] == item.shape[-1:] > (1,)
    )


def numbers_in(array: Any, most: int = _MOST_MEASURED) -> Array:
    """Evenly spaced rows, flattened. Empty if they are not numbers."""
    rows = array[:: math.prod(array.shape) // most + 1] if array.shape else array
    flat = tensors.values_of(rows) if isinstance(rows, Tensor) else np.asarray(rows).reshape(-1)
    return flat.astype(np.float64) if flat.dtype.kind in "biuf" else np.empty(0)


class Values:
    """Arrays that one expression makes from one parent share a value, so loops add nothing."""

    def __init__(self, stacks: Stacks) -> None:
        self.all: list[Value] = []
        self.of = WeakMap[int]()  # by array
        self.built_at = WeakMap[Stack]()  # by any other object
        self._stacks = stacks
        self._known: dict[object, dict[object, int]] = defaultdict(dict)
        self._looks = Counter[int]()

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
        if self._looks[number] < _MOST_LOOKS:
            self._looks[number] += 1
            _measure(self.all[number], numbers_in(array), self._looks[number])
        return number

    def route(self, start: FrameType | None = None) -> Stack:
        route: Stack = ()
        for frame in _outward(start or sys._getframe()):
            if self._stacks.owns(frame.f_code.co_filename):
                route = (*self._stacks.of(frame)[-1:], *route)
            if (owner := first_argument(frame)) is not None and not isinstance(owner, nn.Module):
                route = (*(self.built_at.get(owner) or ()), *route)
        return route

    def sources(self, array: Any, candidates: Sequence[Any]) -> tuple[int | None, int | None]:
        """Of the arrays that a statement read, the likeliest parent of this one, and its index."""
        known = [each for each in candidates if each in self.of and each is not array]

        def is_index(other: Any) -> bool:
            is_integer = "int" in str(getattr(other, "dtype", ""))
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
        return self.of.get(parent), self.of.get(index)


def first_argument(frame: FrameType) -> object:
    """A method's object."""
    code = frame.f_code
    is_method = code.co_argcount and code.co_qualname.removesuffix(code.co_name)[-2:] not in ">."
    return frame.f_locals.get(code.co_varnames[0]) if is_method else None


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _address(array: Any) -> Any:
    view = tensors.view_of(array) if isinstance(array, Tensor) else array
    return view if isinstance(view, np.ndarray) else np.empty(0)


@np.errstate(all="ignore")
def _measure(value: Value, numbers: Array, looks: int) -> None:
    if looks == 1:
        value.digest = xxh3_64_intdigest(numbers.data)
    if len(numbers := numbers[~np.isnan(numbers)].clip(-_HUGE, _HUGE)):
        value.least = min(float(numbers.min()), value.least if looks > 1 else math.inf)
        square = value.deviation**2 + value.mean**2
        square += (float(np.mean(numbers**2)) - square) / looks
        value.mean += (float(numbers.mean()) - value.mean) / looks
        value.deviation = math.sqrt(max(square - value.mean**2, 0))
