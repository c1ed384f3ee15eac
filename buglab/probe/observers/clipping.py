"""Gradient clipping."""

import functools
import types
from typing import Any

import torch
from torch import Tensor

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
        listed = [given] if isinstance(given, Tensor) else list(given)
        # torch warns about a spent generator, so it must be given a generator again.
        again = (p for p in listed) if isinstance(given, types.GeneratorType) else listed
        if args:
            args = (again, *args[1:])
        else:
            kwargs["parameters"] = again
        chosen = []
        with context.recorder.own_work("a clip"):
            chosen = list(dict.fromkeys(map(context.parameters.track, listed)))
            context.gradients.notice_hand_changes(chosen)
        before = norm_of(chosen)

        result = yield Muted((args, kwargs))

        by_value = limit_name == "clip_value"
        if not isinstance(result, Tensor) or not result.item() < limit - 1e-5:
            context.gradients.measure(chosen)
        context.recorder.emit(
            Clip,
            params=sum(tracked.bit for tracked in chosen),
            limit=limit,
            by_value=by_value,
            before=before,
            after=norm_of(chosen),
        )
