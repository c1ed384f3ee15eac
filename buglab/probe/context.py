"""The state that the observers share."""

from collections.abc import Callable
from dataclasses import dataclass

from buglab.probe import memory
from buglab.probe.deferred_work import Backlog
from buglab.probe.gradients import Gradients
from buglab.probe.graphs import Graphs
from buglab.probe.line_watch import LineWatch
from buglab.probe.parameters import Parameters
from buglab.probe.recorder import Recorder
from buglab.probe.updates import Updates
from buglab.probe.weak import Numbering, WeakMap

MAX_EVENTS = 1_000_000


@dataclass(frozen=True)
class Options:
    max_steps: int | None = None
    measure_memory: bool = False


class Context:
    def __init__(self, recorder: Recorder, options: Options) -> None:
        self.recorder = recorder
        self.memory: Callable[[], int | None] = (
            memory.bytes_in_use if options.measure_memory else lambda: None
        )
        self.backlog = Backlog(recorder)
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
            self.backlog,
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
        self.losses = WeakMap[bool]()

    def check_size(self) -> None:
        if len(self.recorder.events) > MAX_EVENTS:
            self.recorder.stop(f"stopped at the limit of {MAX_EVENTS:,} events in a trace")
