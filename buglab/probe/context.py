"""The state that the observers share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from io import BufferedIOBase
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from buglab.probe.fingerprints import BatchSummaries
from buglab.probe.frames import LineWatch
from buglab.probe.gradients import GradientTracker, GraphTracker
from buglab.probe.memory import ScriptMemory
from buglab.probe.parameters import ParameterRegistry
from buglab.probe.readings import Number, Readings
from buglab.probe.recorder import Numbering, Recorder, WeakMap
from buglab.probe.updates import UpdateRecorder
from buglab.trace.events import Forward, Loss
from buglab.trace.watch import Cuts, Lockstep, Watch

if TYPE_CHECKING:
    from buglab.probe.inspection.tape import Tape

MAX_EVENTS = 1_000_000
WATCHED_STEPS = 4  # the first updates, in which costly things are watched too
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Options:
    max_steps: int | None = None
    measure_memory: bool = False
    compile: bool = False
    watch: Watch = field(default_factory=Watch)
    # Opens this process's pipes to the other job, in lockstep.
    connect: Callable[[Lockstep], list[BufferedIOBase]] = lambda _: []
    experiments: bool = False
    cuts: Cuts | None = None  # to shorten the run


class Context:
    def __init__(self, recorder: Recorder, options: Options) -> None:
        self.recorder, self.trace = recorder, recorder.trace
        recorder.may_compile = options.compile
        self.memory = ScriptMemory(recorder.events, options.measure_memory)
        # Waiting readings would count as the script's memory, and the other two act on each value.
        needs_values = options.measure_memory or options.watch.lockstep or options.watch.nudge
        self.readings = Readings(recorder, may_batch=not needs_values)
        self.summaries = BatchSummaries(options.watch.device_digests)
        self.lines = LineWatch(recorder, self.memory)
        self.parameters = ParameterRegistry()
        self.graphs = GraphTracker(recorder, self.lines)
        self.gradients = GradientTracker(recorder, self.readings)
        self.updates = UpdateRecorder(self, options.max_steps)
        self.parameters.before_death = self.updates.before_death
        self.tape: Tape | None = None  # only an inspection run has one
        self.optimizer_number = Numbering()
        self.in_backward = False
        self.backward_scale: Number | None = None  # set as a pass runs through `scaler.scale`
        self.scaler_scale: Number | None = None  # set while an enabled scaler steps
        self.structure_version = 0  # rises when a module gains a parameter or a child
        self.losses = WeakMap[bool]()
        self.model_has_run = False
        # Observers subscribe to these lists, so that each of torch's functions is patched once.
        # Around each outermost call of a module. The first two are also given its arguments.
        self.before_call: list[Callable[[nn.Module, Forward, Arguments], None]] = []
        self.after_call: list[Callable[[nn.Module, Forward, Arguments, Any], None]] = []
        self.before_forward: list[Callable[[nn.Module, Forward], None]] = []
        self.after_forward: list[Callable[[nn.Module, Forward], None]] = []
        self.on_batch: list[Callable[[Forward, list[Tensor]], None]] = []
        # A loss function's event, predictions, targets and options.
        self.on_targets: list[Callable[[Loss, Tensor, Tensor, dict[str, Any]], None]] = []
        self.before_save: list[Callable[[Any, Any], None]] = []  # the object and the file
        self.around_load: list[Callable[[nn.Module, Any], AbstractContextManager[None]]] = []
        self.around_backward: list[Callable[[list[Tensor]], AbstractContextManager[None]]] = []
        self.before_first_pass: list[Callable[[], None]] = []
        self.before_backward: list[Callable[[], None]] = []
        self.on_training: list[Callable[[], None]] = []
        self.after_each_update: list[Callable[[int], None]] = []

    def pass_begins(self) -> None:
        """Call before each forward and backward pass."""
        if not self.model_has_run:
            self.model_has_run = True
            for action in self.before_first_pass:
                action()
        self._check_size()

    def training_begins(self) -> None:
        while self.on_training:
            self.on_training.pop()()

    def update_finished(self) -> None:
        self.training_begins()
        for action in self.after_each_update:
            action(self.recorder.step)

    def _check_size(self) -> None:
        if len(self.recorder.events) > MAX_EVENTS:
            self.recorder.stop(f"stopped at the limit of {MAX_EVENTS:,} events in a trace")
