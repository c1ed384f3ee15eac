"""The observers that only a job of several ranks needs. None of them makes a collective."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed

from buglab.probe.context import Context
from buglab.probe.observers.files import FileObserver
from buglab.probe.ranks.collectives import CollectiveObserver, WrapperObserver
from buglab.probe.ranks.hand_edits import HandEditObserver
from buglab.probe.ranks.histories import Histories
from buglab.probe.ranks.samples import DrawObserver, SamplerObserver


class RankObservers:
    """Installs them once the process turns out to be a rank, and calls `also` then."""

    def __init__(self, context: Context, also: Callable[[], object]) -> None:
        self._context, self._also = context, also
        self._installed: list[object] = []
        if not torch.distributed.is_available():
            return
        if os.environ.get("WORLD_SIZE", "1") != "1":
            with context.recorder.own_work("the ranks"):
                self._install()
        else:
            owner = torch.distributed.distributed_c10d
            context.recorder.patch(owner, "_update_default_pg", self._joined)

    def _joined(self, group: Any, /) -> None:
        if not self._installed and group is not None and group.size() > 1:
            self._install()

    def _install(self) -> None:
        context = self._context
        wrappers = WrapperObserver(context, HandEditObserver(context))
        context.updates.listeners.append(Histories(context, wrappers))
        others = CollectiveObserver, FileObserver, SamplerObserver, DrawObserver
        self._installed = [observer(context) for observer in others]
        self._also()
