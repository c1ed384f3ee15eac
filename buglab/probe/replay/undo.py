"""Undoing whatever an extra forward pass does, with no copy of the model."""

import contextlib
import functools
import io
import itertools
import logging
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from buglab.probe.tensors import tensors_in

_MOST_FOLLOWED = 1_000  # of a container's items; a longer one holds data, not layers or caches
_NO_WARNING: Any = ("ignore", None, Warning, None, 0)


class CannotReplay(Exception):
    """The forward pass does something that could not be undone."""


@contextlib.contextmanager
def undone(
    model: nn.Module, arguments: Iterable[object], owns: Callable[[str], bool]
) -> Iterator[None]:
    """Put back the tensors, Python objects and generators that the block changes, and hush it."""
    with ExitStack() as undo:
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        undo.enter_context(contextlib.redirect_stderr(io.StringIO()))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # `catch_warnings` would make Python forget which warnings it has already shown.
        filters: Any = warnings.filters
        filters.insert(0, _NO_WARNING)
        undo.callback(filters.remove, _NO_WARNING)
        generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *generators):
            undo.callback(generator.set_state, generator.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        hooks = nn.modules.module
        roots = [model, hooks._global_forward_hooks, hooks._global_forward_pre_hooks, *arguments]
        _Objects(undo, owns).keep(roots, {type(each).__module__ for each in arguments})
        with _WriteGuard(undo):
            yield


class _Objects:
    """Keeps shallow copies of what a forward pass can reach through modules and the user's code.

    Other libraries' objects are left alone, since their threads may be changing them.
    """

    def __init__(self, undo: ExitStack, owns: Callable[[str], bool]) -> None:
        self._undo, self._owns = undo, owns
        self._is_users: Callable[[type], bool] = functools.cache(self._defines)

    def keep(self, pending: list[object], libraries: set[str]) -> None:
        """`libraries` names the modules whose objects are kept too, such as an argument's cache."""
        seen: dict[int, object] = {}
        while pending:
            if id(item := pending.pop()) not in seen:
                seen[id(item)] = item
                pending += itertools.islice(self._keep(item, libraries), _MOST_FOLLOWED)

    def _keep(self, item: Any, libraries: set[str]) -> Iterable[object]:
        """Arrange for one object to be put back, and return those that it refers to."""
        undo, kind = self._undo, type(item)
        if issubclass(kind, Tensor):
            undo.callback(_rebind, item, item.data)
        elif issubclass(kind, dict):
            undo.callback(_refill_dict, item, dict(item))
            return item.values()  # type: ignore[no-any-return]
        elif kind in (list, deque, set):
            undo.callback(_refill, item, list(item))
            return item  # type: ignore[no-any-return]
        elif kind is tuple:
            return item  # type: ignore[no-any-return]
        elif kind is CellType:
            with contextlib.suppress(ValueError):  # an empty one
                undo.callback(setattr, item, "cell_contents", item.cell_contents)
                return [item.cell_contents]
        elif kind is FunctionType:
            return self._keep_function(item)
        elif kind is MethodType:
            return item.__self__, item.__func__
        elif kind is functools.partial:
            return item.func, item.args, item.keywords
        elif kind is random.Random:
            undo.callback(item.setstate, item.getstate())
        elif kind is np.random.RandomState:
            undo.callback(item.set_state, item.get_state())
        elif kind is np.random.Generator:
            undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif issubclass(kind, type):
            if self._is_users(item):
                undo.callback(_reset_class, item, dict(vars(item)))
                return [*vars(item).values(), *item.__bases__]
        elif kind.__dictoffset__ and (
            issubclass(kind, nn.Module | SimpleNamespace)
            or self._is_users(kind)
            or kind.__module__ in libraries - {"builtins"}
        ):
            return vars(item), kind
        return ()

    def _keep_function(self, function: FunctionType) -> list[object]:
        cells = function.__closure__ or ()
        if not self._owns(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        scope = function.__globals__
        named = {name: scope[name] for name in function.__code__.co_names if name in scope}
        self._undo.callback(scope.update, named)
        return [*cells, *named.values(), function.__defaults__]

    def _defines(self, kind: type) -> bool:
        methods = (each for each in vars(kind).values() if type(each) is FunctionType)
        return kind.__module__ == "__main__" or any(
            self._owns(method.__code__.co_filename) for method in methods
        )


def _same(now: Iterable[object], before: Iterable[object]) -> bool:
    return list(map(id, now)) == list(map(id, before))


def _refill(container: Any, before: list[object]) -> None:
    if not _same(container, before):
        container.clear()
        (container.update if type(container) is set else container.extend)(before)


def _refill_dict(container: dict[object, object], before: dict[object, object]) -> None:
    if not (_same(container, before) and _same(container.values(), before.values())):
        container.clear()
        container.update(before)


def _reset_class(kind: type, before: dict[str, object]) -> None:
    for name, value in list(vars(kind).items()):
        if name not in before:
            delattr(kind, name)
        elif value is not before[name]:
            setattr(kind, name, before[name])


def _rebind(tensor: Tensor, data: Tensor) -> None:
    """Undo `tensor.data = other`, which is no operator."""
    if _memory(tensor) != _memory(data) or tensor.shape != data.shape:
        tensor.data = data


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else 0


class _WriteGuard(TorchDispatchMode):
    """Copies a tensor that is older than the replay just before an operator writes to it."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo
        self._fresh: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CannotReplay("it talks to other processes")
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        given |= kwargs
        for parameter in func._schema.arguments:
            value = given.get(parameter.name)
            if isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
            # Batch normalisation writes to its statistics without declaring that.
            elif (parameter.alias_info and parameter.alias_info.is_write) or parameter.name in (
                "running_mean",
                "running_var",
            ):
                for tensor in tensors_in(value):
                    if _memory(tensor) not in self._fresh:
                        self._undo.callback(_write_back, tensor, tensor.clone(), tensor._version)
        result = func(*args, **kwargs)
        self._fresh |= {*map(_memory, tensors_in(result))} - {*map(_memory, tensors_in(given))}
        return result


def _write_back(tensor: Tensor, values: Tensor, version: int) -> None:
    tensor.data.copy_(values)
    # Or a graph that has saved the tensor would refuse its backward pass.
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
