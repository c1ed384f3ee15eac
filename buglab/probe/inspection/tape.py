"""A record of torch's operators: what each read and wrote, and which line ran it.

It lies below Python's spellings, so `a - b`, `torch.sub(a, b)` and `a.sub(b)` are one operator. It
keeps no tensor alive, and cannot follow a value through NumPy or a Python number.
"""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.frames import reachable
from buglab.probe.parameters import TrackedParameter
from buglab.probe.recorder import WeakMap
from buglab.trace.sites import Stack

_MOST_OPERATIONS = 100_000  # before the model first runs, and then in each recording
_PROBE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# Operators whose result holds the values of their first input, or some of them.
MOVES = frozenset({
    *("alias", "as_strided", "clone", "detach", "expand", "lift_fresh", "permute", "select"),
    *("slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze"),
    *("view", "_reshape_alias", "_to_copy", "_unsafe_view"),
})  # fmt: skip
# Operators that mix features, as a layer does.
LAYERS = frozenset({
    *("addmm", "addmv", "baddbmm", "bmm", "convolution", "embedding", "linear", "mm", "mv"),
    *("mkldnn_rnn_layer", "_cudnn_rnn", "_embedding_bag"),
})  # fmt: skip
ROUNDING = 1e-5  # relative, of a sum or a mean in float32

Result = TypeVar("Result")


@dataclass(slots=True, eq=False)
class Value:
    """A tensor's contents, from when they were written until they are written again."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    made_by: "Operation | None"  # None if it is older than the recording
    parameter: TrackedParameter | None = None
    requires_grad: bool = False  # known once an operator has read it
    read_by: list["Operation"] = field(default_factory=list)

    @property
    def source(self) -> "Value":
        """The value as it was computed, before any reshaping, slicing or conversion."""
        value = self
        while (made_by := value.made_by) and made_by.name in MOVES and not made_by.after:
            value = made_by.inputs[0]
        return value


@dataclass(slots=True, eq=False)
class Operation:
    name: str  # "sub", for `aten.sub.Tensor` and for `aten.sub_.Tensor`
    step: int
    stack: Stack
    inputs: list[Value]  # its tensor arguments, in order
    constants: list[Any]  # the other arguments
    # In-place operations that changed an input through another view, since that input was made.
    after: list["Operation"]
    in_place: bool
    in_backward: bool
    in_evaluation: bool
    is_random: bool = False
    is_internal: bool = False  # part of an optimizer's step, a load, a clip or a loader's fetch
    outputs: list[Value] = field(default_factory=list)
    measured: dict[object, Any] | None = None  # by `Measure`

    @property
    def parents(self) -> list["Operation"]:
        return [value.made_by for value in self.inputs if value.made_by] + self.after


@dataclass(slots=True)
class _Storage:
    # By layout: each view's value, and how many writes the storage had had by then.
    views: dict[object, tuple[Value, int]] = field(default_factory=dict)
    writes: list[Operation] = field(default_factory=list)


# Is given each operation with its real arguments and result, and may return another result.
Listener = Callable[[Operation, tuple[Any, ...], Any], Any]


class Measure(Generic[Result]):
    """Decorates a function that reads an operation's tensors, which the tape does not keep.

    It is called after each operation outside a backward pass. None means that it has no interest.
    """

    all: ClassVar[list["Measure[Any]"]] = []

    def __init__(self, take: Callable[[Context, Operation, Any, Any], Result | None]) -> None:
        self._take = take
        self.all.append(self)

    def take(self, context: Context, operation: Operation, args: Any, result: Any) -> None:
        if (found := self._take(context, operation, args, result)) is not None:
            operation.measured = {**(operation.measured or {}), self: found}

    def among(self, operations: Iterable[Operation]) -> dict[Operation, Result]:
        return {each: each.measured[self] for each in operations if self in (each.measured or ())}  # type: ignore[index]


class Dataflow:
    """Operations in order, each linked to those that wrote its inputs."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.operations: list[Operation] = []
        self.in_evaluation = False
        self._storages = WeakMap[_Storage]()

    def value_of(self, tensor: Tensor) -> Value:
        return self._look_up(tensor)[0]

    def writes_to(self, tensor: Tensor) -> list[Operation]:
        """The in-place operations on the tensor's memory, through any view of it."""
        return self._storage_of(tensor)[0].writes

    def _record(self, name: str, arguments: list[Any], in_place: bool) -> Operation:
        context, recorder = self._context, self._context.recorder
        operation = Operation(
            name,
            recorder.step,
            recorder.stacks.current(),
            inputs=[],
            constants=[each for each in arguments if not isinstance(each, Tensor)],
            after=[],
            in_place=in_place,
            in_backward=context.in_backward,
            in_evaluation=self.in_evaluation,
        )
        for tensor in tensors.operands(arguments):
            value, writes = self._look_up(tensor)
            value.requires_grad |= tensor.requires_grad
            value.parameter = value.parameter or context.parameters.find(tensor)
            value.read_by.append(operation)
            operation.inputs.append(value)
            operation.after += writes
        self.operations.append(operation)
        return operation

    def _note_outputs(
        self, operation: Operation, returned: list[Tensor], written: list[Tensor]
    ) -> None:
        for tensor in written:
            self._storage_of(tensor)[0].writes.append(operation)
        for tensor in {id(each): each for each in (*returned, *written)}.values():
            storage, layout = self._storage_of(tensor)
            value = Value(_shape_of(tensor), tensor.dtype, operation)
            storage.views[layout] = value, len(storage.writes)
            operation.outputs.append(value)

    def _look_up(self, tensor: Tensor) -> tuple[Value, list[Operation]]:
        storage, layout = self._storage_of(tensor)
        if layout not in storage.views:
            storage.views[layout] = Value(_shape_of(tensor), tensor.dtype, None), 0
        value, seen = storage.views[layout]
        return value, storage.writes[seen:]

    def _storage_of(self, tensor: Tensor) -> tuple[_Storage, object]:
        """A tensor is known by its memory, since autograd wraps one result in several objects."""
        if not tensors.is_strided(tensor):
            return self._storages.setdefault(tensor, _Storage()), None
        layout = tensors.layout_of(tensor)
        return self._storages.setdefault(tensor.untyped_storage(), _Storage()), layout


class Tape(Dataflow, TorchDispatchMode):
    """The dataflow of every operator that the script runs while a recording is on."""

    supports_higher_order_operators = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.listeners: list[Listener] = []
        self.losses: list[Operation] = []  # those that made what `backward` was called on
        self.has_gaps = False  # a recording ran out of room
        self._room = 0
        self.__enter__()  # type: ignore[no-untyped-call]  # for the rest of the process
        context.around_backward.append(self._note_losses)
        context.tape = self

    def start(self) -> None:
        """Record from here on. Values that an earlier recording made are still known."""
        self._room = _MOST_OPERATIONS

    def stop(self) -> None:
        self._room = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        room, self._room = self._room, 0
        try:
            yield
        finally:
            self._room = self._room or room

    @contextlib.contextmanager
    def _note_losses(self, roots: list[Tensor]) -> Iterator[None]:
        if self._room:
            self.losses += filter(None, (self.value_of(root).made_by for root in roots))
        yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._room or not hasattr(func, "_schema") or _is_probes_own(sys._getframe(1)):
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        self._room -= 1
        self.has_gaps |= not self._room and self._context.model_has_run
        is_internal = self._context.recorder.muted
        with self._context.recorder.own_work("an operator"):
            written = _written_by(func, args, kwargs)
            name = func.overloadpacket.__name__.removesuffix("_")
            operation = self._record(name, tree_leaves((args, kwargs)), bool(written))
            operation.is_random = torch.Tag.nondeterministic_seeded in func.tags
            operation.is_internal = is_internal
            for listener in self.listeners:
                if (other := listener(operation, args, result)) is not None:
                    result = other
            self._note_outputs(operation, tensors.operands(result), written)
            if not operation.in_backward and all(map(_is_plain, tensors.operands(args))):
                for measure in Measure.all:
                    measure.take(self._context, operation, args, result)
        return result


def ancestors(
    operations: Iterable[Operation], through: Callable[[Operation], bool] = lambda _: True
) -> Iterator[Operation]:
    """Walk back from these operations, nearest first, going on only `through` the chosen ones."""
    return reachable(operations, lambda each: each.parents if through(each) else ())


def after_the_layers(operations: Iterable[Operation]) -> list[Operation]:
    """Walk back as far as the last layers. From a loss, that is its formula and its targets."""
    return list(ancestors(operations, lambda each: not (each.name in LAYERS or each.in_backward)))


def weights_of(layer: Operation | None) -> frozenset[int]:
    """The numbers of the parameters that a layer multiplies by. Other operations have none."""
    inputs = layer.inputs if layer and layer.name in LAYERS else ()
    return frozenset(p.number for each in inputs if (p := each.source.parameter) and each.shape[1:])


def same_line(one: Operation, other: Operation) -> bool:
    return [site.place for site in one.stack] == [site.place for site in other.stack]


def _is_plain(tensor: Tensor) -> bool:
    return tensors.is_strided(tensor) and tensor.numel() > 0


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def _written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return tensors.operands([given.get(name) for name in names])


def _is_probes_own(frame: FrameType | None) -> bool:
    """The probe's norms and digests are operators too."""
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH_FOLDER):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_PROBE_FOLDER)
