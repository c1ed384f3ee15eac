"""The state that the observers share."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from buglab.probe import memory
from buglab.probe.gradients import Gradients
from buglab.probe.graphs import Graphs
from buglab.probe.line_watch import LineWatch
from buglab.probe.parameters import Parameters
from buglab.probe.recorder import Recorder
from buglab.probe.updates import Updates

MAX_EVENTS = 1_000_000


@dataclass(frozen=True)
class Options:
    max_steps: int | None = None
    measure_memory: bool = False


class Numbering:
    """Numbers objects in the order in which they are met, without keeping them alive."""

    def __init__(self) -> None:
        self._numbers: Any = WeakIdKeyDictionary()
        self._count = 0

    def __contains__(self, item: object) -> bool:
        return item in self._numbers

    def __call__(self, item: object) -> int:
        number: int | None = self._numbers.get(item)
        if number is None:
            number = self._numbers[item] = self._count
            self._count += 1
        return number


class Context:
    def __init__(self, recorder: Recorder, options: Options) -> None:
        self.recorder = recorder
        self.memory: Callable[[], int | None] = (
            memory.bytes_in_use if options.measure_memory else lambda: None
        )
        self.lines = LineWatch(recorder)
        self.parameters = Parameters()
        self.graphs = Graphs(recorder, self.lines)
        self.gradients = Gradients(recorder, self.parameters)
        self.updates = Updates(
            recorder,
            self.parameters,
            self.gradients,
            self.graphs,
            self.lines,
            self.memory,
            options.max_steps,
        )
        self.parameters.before_death = self.updates.before_death
        self.each_step = self.updates.listeners
        self.optimizer_number = Numbering()
        self.in_backward = False
        self.backward_scale: float | None = None  # set as a pass runs through `scaler.scale`
        self.scaler_scale: float | None = None  # set while an enabled scaler steps
        self.structure_version = 0  # rises when a module gains a parameter or a child
        self._losses: dict[int, weakref.ref[Tensor]] = {}

    def check_size(self) -> None:
        if len(self.recorder.events) > MAX_EVENTS:
            self.recorder.stop(f"stopped at the limit of {MAX_EVENTS:,} events in a trace")

    def remember_loss(self, loss: Tensor) -> None:
        if len(self._losses) > 64:
            self._losses = {key: ref for key, ref in self._losses.items() if ref() is not None}
            if len(self._losses) > 32:
                self._losses.clear()
        self._losses[id(loss)] = weakref.ref(loss)

    def is_loss(self, tensor: Tensor) -> bool:
        ref = self._losses.get(id(tensor))
        return ref is not None and ref() is tensor
