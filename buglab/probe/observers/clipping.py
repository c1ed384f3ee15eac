"""Gradient clipping."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.gradients import norm_of
from buglab.probe.recorder import Muted, Observation
from buglab.trace.events import Clip

_FUNCTIONS = {
    "clip_grad_norm_": "max_norm",
    "clip_grad_value_": "clip_value",
    "clip_grads_with_norm_": "max_norm",
}


class ClipObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        for name, limit_name in _FUNCTIONS.items():
            for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
                if hasattr(owner, name):
                    context.recorder.patch(owner, name, functools.partial(self._clip, limit_name))

    def _clip(self, limit_name: str, /, *args: Any, **kwargs: Any) -> Observation:
        context = self._context
        given = args[0] if args else kwargs["parameters"]
        limit = float(args[1] if len(args) > 1 else kwargs[limit_name])
        try:
            listed = [given] if isinstance(given, Tensor) else list(given)
        except Exception as error:  # the script's own, which the call must still raise
            yield _calling_with(_raising(error), args, kwargs)
            return
        # torch warns about a spent generator, so it must be given a generator again.
        again = (p for p in listed) if isinstance(given, types.GeneratorType) else listed
        request = _calling_with(again, args, kwargs)
        # The script's iterator is spent now, so the call must go ahead whatever happens here.
        try:
            stack, group = context.recorder.stacks.current(), context.parameters.group(listed)
            context.gradients.notice_hand_changes(group, stack)
        except Exception as error:
            context.recorder.fault("a clip", error)
            yield request
            return
        event = Clip(context.recorder.step, stack, group.mask, limit, limit_name == "clip_value")
        readings = context.readings
        readings.then(lambda: setattr(event, "before", norm_of(group)))

        result = yield request

        if (
            not readings.batching
            and tensors.is_readable(result)
            and tensors.item(result) < limit - 1e-5
        ):
            context.gradients.accept_versions(group)  # each was multiplied by one
        else:
            context.gradients.measure(group.members)
        readings.then(lambda: setattr(event, "after", norm_of(group)))
        context.recorder.events.append(event)


def _calling_with(parameters: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Muted:
    if args:
        return Muted(((parameters, *args[1:]), kwargs))
    return Muted(((), kwargs | {"parameters": parameters}))


def _raising(error: Exception) -> Iterator[Tensor]:
    yield from ()
    raise error
