"""Calls of `zero_grad`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from buglab.probe.context import Context
from buglab.probe.gradients import norm_of
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Clear


class ClearObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.recorder.patch(torch.optim.Optimizer, "zero_grad", self._of_optimizer)
        context.recorder.patch(torch.nn.Module, "zero_grad", self._of_module)

    def _of_optimizer(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Observation:
        return self._clear(p for group in optimizer.param_groups for p in group["params"])

    def _of_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Observation:
        return self._clear(module.parameters())

    def _clear(self, parameters: Iterable[Tensor]) -> Observation:
        context = self._context
        context.updates.notice_hand_updates()
        chosen = list(dict.fromkeys(map(context.parameters.track, parameters)))
        norm = norm_of(chosen)
        yield MUTED
        context.gradients.measure(chosen)
        context.gradients.forget(chosen)
        context.recorder.emit(Clear, params=sum(tracked.bit for tracked in chosen), norm=norm)
