"""Calls of `zero_grad`."""

from typing import Any

import torch

from buglab.probe.context import Context
from buglab.probe.gradients import norm_of
from buglab.probe.parameters import Group
from buglab.probe.recorder import MUTED, Observation
from buglab.trace.events import Clear


class ClearObserver:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.recorder.patch(torch.optim.Optimizer, "zero_grad", self._of_optimizer)
        context.recorder.patch(torch.nn.Module, "zero_grad", self._of_module)

    def _of_optimizer(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Observation:
        return self._clear(self._context.parameters.of_optimizer(optimizer))

    def _of_module(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Observation:
        return self._clear(self._context.parameters.group(list(module.parameters())))

    def _clear(self, group: Group) -> Observation:
        context, recorder = self._context, self._context.recorder
        context.updates.notice_hand_updates()
        norm = norm_of(group)
        yield MUTED
        context.gradients.measure(group.members)
        context.gradients.forget(group.mask)
        recorder.events.append(Clear(recorder.step, recorder.stacks.current(), group.mask, norm))
