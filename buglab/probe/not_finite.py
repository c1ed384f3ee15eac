"""Find the operation that makes a NaN or an infinity, in a run that is repeated for that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.updates import UpdateListener
from buglab.probe.weak import WeakMap
from buglab.trace.model import Trace
from buglab.trace.sites import Stack

# float32 cannot count beyond this. Such values have diverged, and overflow on an arbitrary line.
_DIVERGED = 2.0**24
_HOOKED = "buglab.not_finite"


def _floats(value: object) -> list[Tensor]:
    dense = (each for each in tensors.tensors_in(value) if each.layout is torch.strided)
    return [each for each in dense if each.is_floating_point() and each.numel()]


def _largest(tensor: Tensor) -> float:
    return float(tensors.plain(tensor).abs().max())


def _is_finite(tensor: Tensor) -> bool:
    return _largest(tensor) < float("inf")


class NotFiniteFinder(TorchFunctionMode, UpdateListener):
    """It looks at every operation before the first pass, where data is made, and in one step."""

    def __init__(self, context: Context, update: int) -> None:
        self._context, self._update = context, update
        self._origins = WeakMap[Stack]()  # of the tensors that are not finite
        self._found: Stack | None = None
        torch._C._push_on_torch_function_stack(self)  # for the rest of the process

    def finish(self, trace: Trace) -> None:
        trace.not_finite_at = self._found or ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        context, kwargs = self._context, kwargs or {}
        is_watched = not context.model_has_run or context.recorder.step == self._update - 1
        if not is_watched or self._found is not None:
            return func(*args, **kwargs)
        origin = None
        with context.recorder.own_work("an operation"):
            origin = self._origin_of(_floats((args, kwargs)))
            is_backward = getattr(func, "__name__", "") == "backward"
            if is_backward and not all(map(_is_finite, _floats(args[:1]))):
                self._found = origin
        result = func(*args, **kwargs)
        with context.recorder.own_work("an operation"):
            for tensor in _floats(args[:1] if result is None else result):
                self._watch_gradients(tensor.grad_fn)
                if origin is None or _is_finite(tensor):
                    self._origins.discard(tensor)
                else:
                    self._origins[tensor] = origin
        return result

    def _origin_of(self, given: list[Tensor]) -> Stack:
        """Where to blame a result that is not finite. A NaN counts before a mask's infinity."""
        broken = [each for each in given if not _is_finite(each)]
        broken.sort(key=lambda each: _largest(each) == float("inf"))
        if broken and (inherited := self._origins.get(broken[0])) is not None:
            return inherited
        has_diverged = any(_DIVERGED < _largest(each) < float("inf") for each in given)
        return () if has_diverged else self._context.recorder.stacks.current()

    def _watch_gradients(self, root: Any) -> None:
        stack = self._context.recorder.stacks.current()

        def check(made: Any, given: Any) -> None:
            with torch._C.DisableTorchFunction():
                if self._found is None and not all(map(_is_finite, _floats(made))):
                    is_sound = all(_largest(each) <= _DIVERGED for each in _floats(given))
                    self._found = stack if is_sound else ()

        pending = [root]
        while pending:
            node = pending.pop()
            if node is not None and node.next_functions and _HOOKED not in node.metadata:
                node.metadata[_HOOKED] = True
                node.register_hook(check)
                pending += (following for following, _ in node.next_functions)
