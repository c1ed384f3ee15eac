"""DataLoaders."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    dataloader,
)

from buglab.probe.context import Context
from buglab.probe.observers.generators import WorkerDrawObserver
from buglab.probe.recorder import MUTED, Numbering, Observation, WeakMap
from buglab.probe.shortening import LoaderCutter
from buglab.trace.events import Batch, LoaderPass


class LoaderObserver:
    def __init__(
        self, context: Context, draws: WorkerDrawObserver | None, cutter: LoaderCutter | None
    ) -> None:
        self._context, self._draws, self._cutter = context, draws, cutter
        self._number = Numbering()
        self._built_at = context.recorder.note_stacks(DataLoader, "__init__")
        self._loader_of = WeakMap[int]()
        context.recorder.patch(DataLoader, "__iter__", self._epoch_started)
        context.recorder.patch(dataloader._BaseDataLoaderIter, "__next__", self._fetched)

    def _epoch_started(self, loader: Any, /) -> Observation:
        self._context.updates.notice_hand_updates()
        if self._draws is not None:
            self._draws.before_pass(loader, self._built_at.get(loader))
        iterator = yield MUTED
        number = self._loader_of[iterator] = self._number(loader)
        try:
            length = len(loader)
        except (TypeError, NotImplementedError):
            length = None
        start = self._context.recorder.emit(
            LoaderPass,
            loader=number,
            length=length,
            dataset_rows=len(loader.dataset)
            if length and isinstance(loader.dataset, Sized)
            else None,
            shuffled=_shuffles(getattr(loader.batch_sampler, "sampler", loader.sampler)),
            workers=loader.num_workers,
            built_at=self._built_at.get(loader) or (),
        )
        if self._cutter is not None and self._cutter.cuts(loader):
            start.cut, start.full_length = True, self._cutter.full_length(loader)
        if length is not None:
            start.dropped, start.rows = _dropped(loader.batch_sampler)
        if self._draws is not None:
            self._draws.pass_started(start)

    def _fetched(self, iterator: Any, /) -> Observation:
        context = self._context
        context.updates.notice_hand_updates()
        number = self._loader_of.get(iterator, -1)
        event = Batch(context.recorder.step, context.recorder.stacks.current(), number)
        yield MUTED
        context.recorder.events.append(event)


def _dropped(batches: Any) -> tuple[int, int]:
    """Count the rows that `drop_last` leaves out, and all rows. Zeros if it draws only a sample."""
    if type(batches) is not BatchSampler:
        return 0, 0
    sampler = batches.sampler
    if isinstance(sampler, WeightedRandomSampler) or not isinstance(sampler, Sized):
        return 0, 0
    if isinstance(sampler, RandomSampler) and len(sampler) != len(sampler.data_source):
        return 0, 0
    return len(sampler) % batches.batch_size if batches.drop_last else 0, len(sampler)


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
