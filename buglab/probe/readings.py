"""Reading small results from an accelerator in batches, since each read makes the host wait.

Whatever depends on a value is queued behind it, and runs in order once the batch has arrived.
Until then the gradients' norms and masks, the weights' samples and the newest events are stale:
use them from `then`, or after `flush`. With `batching` off, as on the CPU, all runs at once.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from buglab.probe import accelerators, tensors
from buglab.probe.recorder import Recorder
from buglab.probe.tensors import Pending
from buglab.trace.events import Event
from buglab.trace.model import Agreement, Weights

Value = TypeVar("Value")
_LONGEST_QUEUE = 512  # some twenty updates


@dataclass(slots=True)
class Number:
    """A number that may not have been read from the accelerator yet."""

    value: float = 1.0


@dataclass(slots=True)
class _Reading:
    parts: Sequence[Tensor]
    use: Callable[[Sequence[Tensor]], object]
    arrived: bool = False


class Readings:
    def __init__(self, recorder: Recorder, may_batch: bool) -> None:
        self._recorder, self._may_batch = recorder, may_batch
        self.batching = False
        self._queue: deque[_Reading] = deque()
        self._streams: set[torch.Stream] = set()  # that the queued readings were computed on
        self._complete_events = 0
        self._late_events: list[tuple[int, Event]] = []

    def start_batching(self) -> None:
        self.batching = self._may_batch and bool(accelerators.seen)

    def later(self, pending: Pending[Value], use: Callable[[Value], object]) -> None:
        """Give `use` the value, when it has arrived and all that was queued before it has run."""
        if self._queue or (self.batching and pending.parts):
            self._add(_Reading(pending.parts, lambda parts: use(pending.finish(parts))))
        else:
            use(pending.now())

    def then(self, action: Callable[[], object]) -> None:
        """Run the action once all that was queued before it has run."""
        if self._queue:
            self._add(_Reading((), lambda _: action()))
        else:
            action()

    def number(self, scalar: Tensor) -> Number:
        """Read a tensor of one value, as it is now. Of a DTensor, this rank's is read."""
        scalar = tensors.local(scalar)
        if not self.batching or scalar.is_cpu:
            return Number(float(tensors.item(scalar)))
        number = Number()
        copy = tensors.plain(scalar).to(torch.promote_types(scalar.dtype, torch.float32), copy=True)
        pending = Pending([copy], lambda parts: float(tensors.item(parts[0])))
        self.later(pending, lambda value: setattr(number, "value", value))
        return number

    def fill(self, event: Any, field: str, pending: Pending[Any]) -> None:
        self.later(pending, lambda value: setattr(event, field, value))

    def insert(self, position: int, event: Event) -> None:
        """Add an event that a reading revealed, at the position that the trace had reached then."""
        if position == len(self._recorder.events):
            self._recorder.events.append(event)
        else:  # at the end, because others hold positions in the list
            self._late_events.append((position, event))

    def flush(self) -> None:
        queue = self._queue
        if not queue:
            return
        readings = list(queue)
        for stream in self._streams - accelerators.current_streams():
            stream.synchronize()  # the copy waits only for its own
        self._streams.clear()
        parts = iter(accelerators.to_host([part for each in readings for part in each.parts]))
        for reading in readings:
            reading.parts, reading.arrived = [next(parts) for _ in reading.parts], True
        while queue and queue[0].arrived:
            reading = queue.popleft()
            with self._recorder.own_work("a value from the accelerator"):
                reading.use(reading.parts)

    def finish(self) -> None:
        """Complete the events. If the device has failed, keep those that were complete."""
        self.batching = self._may_batch = False
        trace, events = self._recorder.trace, self._recorder.events
        with self._recorder.own_work("the last updates"):
            self.flush()
        if self._queue:
            self._queue.clear()
            del events[self._complete_events :]
        held: list[Weights | Agreement] = [*trace.weights, *trace.agreements]
        for position, event in reversed(self._late_events):
            events.insert(position, event)
            for each in held:
                each.position += each.position >= position

    def _add(self, reading: _Reading) -> None:
        if not self._queue:  # the newest event may be waiting for this very reading
            self._complete_events = max(len(self._recorder.events) - 1, 0)
        if reading.parts:
            self._streams |= accelerators.current_streams()
        self._queue.append(reading)
        if len(self._queue) >= _LONGEST_QUEUE:
            self.flush()
