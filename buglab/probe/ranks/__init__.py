"""The observers that only a job of several ranks needs. None of them makes a collective call."""

import inspect
import os
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.observers.files import FileObserver
from buglab.probe.ranks.collectives import CollectiveObserver, WrapperObserver, observe_operator
from buglab.probe.ranks.histories import HandEditObserver, Histories
from buglab.probe.recorder import outward
from buglab.trace.ranks import Draw, SamplerPass

_STEPS_WITH_DRAWS = (1, 2)  # not the first, before which weights and whole datasets are drawn
_MOST_DRAWS = 1_000
_COMPARED_VALUES = 64


class SamplerObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._built_at = context.recorder.note_stacks(DistributedSampler, "__init__")
        self._recorder.patch(DataLoader, "__iter__", self._pass_begins)

    def _pass_begins(self, loader: Any, /) -> None:
        # Accelerate wraps the batch sampler once more.
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
        sampler: Any = getattr(batches, "sampler", loader.sampler)
        # A subclass that draws in its own way may count the epochs itself.
        if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
            self._recorder.emit(
                SamplerPass,
                built_at=self._built_at.get(sampler) or (),
                rank=int(sampler.rank),
                replicas=int(sampler.num_replicas),
                seed=int(sampler.seed) if sampler.shuffle else None,
                epoch=int(sampler.epoch),
                rows=len(sampler.dataset),
                batch_size=getattr(batches, "batch_size", 1),
            )


class DrawObserver:
    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._library: Any = None
        self._draws = 0
        with context.recorder.own_work("random numbers"):  # it names a private class of torch's
            self._fetch = inspect.unwrap(
                torch.utils.data._utils.fetch._MapDatasetFetcher.fetch
            ).__code__
            if not context.recorder.may_compile:
                context.after_each_update.append(self._updated)

    def _updated(self, step: int) -> None:
        if step in _STEPS_WITH_DRAWS and self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            # `randn`, `rand`, their `_like` forms and the distributions all end in these.
            for operator in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default):
                with self._recorder.own_work("random numbers"):
                    observe_operator(self._library, operator, self._drawn)
        elif step not in _STEPS_WITH_DRAWS and self._library is not None:
            self._library._destroy()
            self._library = None

    def _drawn(self, drawn: Tensor, /, *args: Any, generator: Any = None) -> None:
        recorder = self._recorder
        if recorder.thread != get_ident() or self._draws >= _MOST_DRAWS:
            return
        is_fetching = any(each.f_code is self._fetch for each in outward(sys._getframe()))
        if (recorder.muted and not is_fetching) or torch._C._are_functorch_transforms_active():
            return
        with recorder.own_work("random numbers"):
            if tensors.is_readable(drawn) and (drawn.ndim or is_fetching):
                self._draws += 1
                event = recorder.emit(
                    Draw, rows=len(drawn) if drawn.ndim else 0, for_a_sample=is_fetching
                )
                event.digest = tensors.digest(tensors.plain(drawn).flatten()[:_COMPARED_VALUES])
                if generator is not None and generator is not torch.default_generator:
                    event.seed = generator.initial_seed()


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
        wrappers = WrapperObserver(context, HandEditObserver(context).watch_weights)
        context.updates.listeners.append(Histories(context, wrappers))
        others = CollectiveObserver, FileObserver, SamplerObserver, DrawObserver
        self._installed = [observer(context) for observer in others]
        self._also()
