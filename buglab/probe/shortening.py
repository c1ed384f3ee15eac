"""`--short`: cutting the passes over loaders, and scaling down long intervals. It alters a run."""

import builtins
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from buglab.probe.context import Context
from buglab.source.intervals import REMAINDER
from buglab.trace.experiments import UPDATES_IN_A_SHORT_INTERVAL, Inspection
from buglab.trace.watch import UPDATES_IN_A_PASS, Cuts, Interval

# In updates. An interval longer than the first number is scaled down to the second.
_SOON_ENOUGH, _SCALED = 200, 50


class LoaderCutter:
    """Cuts what a loader draws from its sampler, so that its workers fetch no further either."""

    def __init__(self, cuts: Cuts) -> None:
        self.batches, self._whole = cuts.batches, cuts.whole
        self.has_cut = False
        loader: Any = DataLoader
        length_of, sampler_of = loader.__len__, loader._index_sampler.fget
        self._length: Callable[[DataLoader[Any]], int] = lambda this: (
            length_of(this) if isinstance(this.dataset, IterableDataset) else len(sampler_of(this))
        )

        def length(this: DataLoader[Any]) -> int:
            full = self._length(this)
            return cuts.batches if self._is_too_long(full) else full

        def sampler(this: DataLoader[Any]) -> Any:
            if not self.cuts(this):
                return sampler_of(this)
            self.has_cut = True
            return _FirstBatches(sampler_of(this), cuts.batches)

        loader.__len__, loader._index_sampler = length, property(sampler)

    def cuts(self, loader: DataLoader[Any]) -> bool:
        return self._is_too_long(self.full_length(loader))

    def full_length(self, loader: DataLoader[Any]) -> int | None:
        try:
            return self._length(loader)
        except (TypeError, NotImplementedError):
            return None

    def _is_too_long(self, length: int | None) -> bool:
        return length not in self._whole and (length is None or length > self.batches)


@dataclass
class _FirstBatches:
    sampler: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        """Keep the last batch as short as in a whole pass, since scripts often get it wrong."""
        batches, rows = self.sampler, None
        if type(batches) is BatchSampler and not batches.drop_last:
            with contextlib.suppress(TypeError):  # a sampler with no length
                rows = len(self.sampler.sampler) % batches.batch_size
        first = enumerate(itertools.islice(batches, self.count), 1)
        return (batch[:rows] if rows and number == self.count else batch for number, batch in first)

    def __len__(self) -> int:
        return min(len(self.sampler), self.count)


@dataclass
class _IntervalTest:
    """One `value % interval` in the source, with one interval."""

    # Until it is decided: its last values, each with the backward passes and updates made by then.
    seen: list[tuple[int, int, int]] = field(default_factory=list)
    period: int | None = None  # once it is decided, the interval that applies
    scaled: Interval | None = None


@dataclass(frozen=True)
class _Due:
    """The interval test that was due most recently."""

    value: int
    update: int
    period: int
    was_scaled: bool


class IntervalScaler:
    """Computes the remainders that `source.intervals` routes here.

    A value counts the training's progress if it rises twice by one stride, with a backward pass
    each time. Any other remainder, such as that of a size or of a sample's index, stays as it is.
    """

    def __init__(self, context: Context, cutter: LoaderCutter, plan: Inspection | None) -> None:
        self._context, self._cutter = context, cutter
        self._hurried = plan if plan and plan.hurries else None
        self._longest_kept = UPDATES_IN_A_SHORT_INTERVAL if self._hurried else UPDATES_IN_A_PASS
        self._tests: dict[tuple[CodeType, int, int, int], _IntervalTest] = {}
        self._due: _Due | None = None
        setattr(builtins, REMAINDER, self._remainder)

    def _remainder(self, value: Any, interval: Any, line: int, column: int) -> Any:
        if not (_is_whole(value) and _is_whole(interval) and interval > self._longest_kept):
            return value % interval
        frame, recorder = sys._getframe(1), self._context.recorder
        test = self._tests.setdefault((frame.f_code, line, column, interval), _IntervalTest())
        if test.period is None and not recorder.muted:  # as inside a dataset or a replay
            test.period = self._decide(test.seen, int(value), int(interval))
            if test.period is not None and test.period < interval:
                test.scaled = Interval(self._location(frame), int(interval), test.period)
                self._context.trace.intervals.append(test.scaled)
        if test.period is None:
            return value % interval
        position = value % test.period
        if position in (0, test.period - 1):
            self._due = _Due(value, recorder.step, test.period, test.scaled is not None)
            if test.scaled is not None and test.scaled.first_due is None:
                test.scaled.first_due = recorder.step
        # The end of the short period maps to the end of the long one, for `i % 2000 == 1999`.
        return position if 2 * position < test.period else interval - test.period + position

    def _location(self, frame: FrameType) -> str:
        """The user's line, or a library's module, whose path would differ between machines."""
        stacks = self._context.recorder.stacks
        is_users = stacks.owns(frame.f_code.co_filename)
        return stacks.of(frame)[-1].place if is_users else str(frame.f_globals["__name__"])

    def _decide(self, seen: list[tuple[int, int, int]], value: int, interval: int) -> int | None:
        """The period for this test, or None while too little of it has been seen."""
        passes, updates = self._context.graphs.passes, self._context.recorder.step
        if seen and value == seen[-1][0]:
            return None
        # A test that first runs just as another of the same value is due is nested inside that one.
        if (due := self._due) and len(seen) < 2 and (due.value, due.update) == (value, updates):
            is_too_long = due.was_scaled or interval > _SOON_ENOUGH
            return min(due.period, interval) if is_too_long else interval
        if seen and passes == seen[-1][1]:
            seen.clear()
        seen.append((value, passes, updates))
        if len(seen) < 3:
            return None
        first, second, _ = seen
        stride = value - second[0]
        if stride <= 0 or stride != second[0] - first[0]:
            return interval
        updates_in_a_stride = (updates - first[2]) / 2
        if updates_in_a_stride < 1:  # it counts micro-batches
            plan, batches = self._hurried, self._cutter.batches
            updates_in_a_stride = 1 / plan.passes if plan else UPDATES_IN_A_PASS / batches
        limit, target = _SOON_ENOUGH, _SCALED
        if self._hurried:
            limit = target = UPDATES_IN_A_SHORT_INTERVAL
        # The count may start again with each pass, or the run may end after its first.
        elif self._cutter.has_cut and updates_in_a_stride < UPDATES_IN_A_PASS:
            limit, target = UPDATES_IN_A_PASS, UPDATES_IN_A_PASS // 2
        if round(interval / stride * updates_in_a_stride, 6) <= limit:
            return interval
        # With fewer than three strides, `== 0`, `== 1` and `== interval - 1` could not all hold.
        return min(interval, stride * max(3, round(target / updates_in_a_stride)))


def _is_whole(number: object) -> bool:
    return isinstance(number, int | np.integer) or (type(number) is float and number.is_integer())
