"""Installing every observer, and turning what they saw into a trace."""

import functools
import threading
from collections.abc import Callable

from buglab.probe import accelerators, environment
from buglab.probe.context import Context, Options
from buglab.probe.inspection.inspector import Inspector
from buglab.probe.inspection.precision import TotalFollower
from buglab.probe.inspection.side_effects import EditWatcher
from buglab.probe.lockstep import Follower, Leader
from buglab.probe.nudging import Nudger, Scrambler, multiply_rates
from buglab.probe.observers.backward import BackwardObserver, ClipObserver
from buglab.probe.observers.batches import (
    AgreementObserver,
    BatchEditObserver,
    RowObserver,
    TargetSampler,
)
from buglab.probe.observers.checkpoints import CheckpointObserver, ReadObserver
from buglab.probe.observers.decision_boundary import DecisionBoundaries
from buglab.probe.observers.files import FileWriteObserver
from buglab.probe.observers.forward import ForwardObserver
from buglab.probe.observers.generators import SeedObserver, WorkerDrawObserver
from buglab.probe.observers.loaders import LoaderObserver
from buglab.probe.observers.losses import LossObserver, SumObserver
from buglab.probe.observers.model_state import ModelStateObserver
from buglab.probe.observers.optimizers import OptimizerObserver, ScalerObserver
from buglab.probe.observers.output import OutputObserver, TensorBoardObserver
from buglab.probe.observers.projected import (
    GradientFingerprints,
    LayerFingerprints,
    StateFingerprints,
)
from buglab.probe.observers.schedules import RateVariableObserver, ScheduleObserver
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.observers.tokens import TokenObserver
from buglab.probe.observers.weight_edits import WeightEditObserver
from buglab.probe.origins import NotFiniteFinder, OriginFollower
from buglab.probe.parameters import allow_swaps, group_into_cohorts
from buglab.probe.ranks import RankObservers
from buglab.probe.recorder import Recorder, Stacks, UserCode, pause_during_capture
from buglab.probe.shortening import IntervalScaler, LoaderCutter
from buglab.trace.model import Trace


class Probe:
    """Patches torch for the rest of the process's life, so a process serves one run."""

    def __init__(self, code: UserCode, options: Options, stop: Callable[[str], None]) -> None:
        self.stacks = Stacks(code, options.watch.library_frames)
        self.recorder = Recorder(self.stacks, stop)
        self.context = context = Context(self.recorder, options)
        self._structure = StructureObserver(context)
        BatchEditObserver(context)
        plan = options.watch.inspection
        self._inspector = None if plan is None else Inspector(context, self._structure, plan)
        ForwardObserver(context, self._structure)
        if options.measure_memory:
            DecisionBoundaries(context)
        SumObserver(context)
        LossObserver(context, self._structure)
        BackwardObserver(context)
        ClipObserver(context)
        ScalerObserver(context, OptimizerObserver(context))
        self._schedules = ScheduleObserver(context)
        checkpoints = CheckpointObserver(context)
        ReadObserver(context, checkpoints)
        self._lists_parameters = options.experiments
        if options.experiments:
            AgreementObserver(context)
            RateVariableObserver(context)
            RowObserver(context)
            TargetSampler(context)
            context.updates.listeners.append(EditWatcher(context))
        if options.experiments or plan:
            WeightEditObserver(context, self._structure, checkpoints)
            ModelStateObserver(context, self._structure)
            TokenObserver(context, may_differentiate=plan is not None)
        cutter = LoaderCutter(options.cuts) if options.cuts else None
        if cutter is not None:
            IntervalScaler(context, cutter, plan)
        self._draws: WorkerDrawObserver | None = None
        with self.recorder.own_work("DataLoaders"):  # torch may drop their private classes
            self._draws = WorkerDrawObserver(context) if options.experiments else None
            LoaderObserver(context, self._draws, cutter)
        SeedObserver(context)
        self.output = OutputObserver(context, takes_all=options.watch.state)
        TensorBoardObserver(context, self.output.overflow)
        self.file_writes = FileWriteObserver(context) if options.watch.state else None
        self._listen(options)
        # The rows tell whether the ranks split the data between them.
        RankObservers(context, also=lambda: options.experiments or RowObserver(context))
        allow_swaps(context.parameters, [context.losses, checkpoints.views])
        pause_during_capture(self.recorder)
        if self._inspector is not None:
            self._inspector.watch_evaluations()
        if options.watch.origins:
            OriginFollower(context, options.watch.origins)

    def script_ended(self, error: str) -> None:
        """In a fork that makes a trial, this does not return."""
        if self._inspector is not None:
            self._inspector.end_trial(error)

    def continue_in_fork(self) -> None:
        """Go on observing in this forked process, after the events of its parent."""
        self.recorder.thread = threading.get_ident()
        self.output.start_afresh()

    def _listen(self, options: Options) -> None:
        """Install what the job's `Watch` asks for. A nudge goes first, to be taken back unseen."""
        context, watch, listeners = self.context, options.watch, self.context.updates.listeners
        if watch.nudge:
            listeners.append(Nudger(context, watch.nudge, watch.nudge_from))
        if watch.scramble:
            listeners.append(Scrambler(context))
        if watch.not_finite_at is not None:
            listeners.append(NotFiniteFinder(context, watch.not_finite_at))
        if watch.rate_factor != 1:
            multiply_rates(watch.rate_factor)
        if watch.totals:
            TotalFollower(context, watch.totals)
        if watch.gradients:
            listeners.append(GradientFingerprints(context.readings))
        if watch.state:
            listeners.append(StateFingerprints(context, self._structure))
        if watch.layers_at is not None:
            LayerFingerprints(context, self._structure, watch.layers_at)
        if (role := watch.lockstep) is not None:
            pipes = functools.cache(functools.partial(options.connect, role))
            listeners.append(Leader(pipes, role) if role.leads else Follower(pipes, role, context))

    def finish(self) -> Trace:
        """Complete the trace that the observers have been filling in."""
        context, recorder, trace = self.context, self.recorder, self.recorder.trace
        recorder.switch_off()
        context.readings.finish()
        with recorder.own_work("the final weights"):
            context.updates.notice_hand_updates()
            context.updates.digest_latest()
            for tracked in list(context.parameters.live.values()):
                context.updates.sampler.check_moved(tracked)
        if self._draws is not None:
            self._draws.finish()
        with recorder.own_work("the length of a schedule"):
            self._schedules.measure_horizons()
        self.output.finish()
        trace.environment = environment.describe()
        trace.moved, trace.blind_spots = context.updates.sampler.moved, sorted(recorder.blind_spots)
        trace.device_digests = bool(context.summaries.on_device)
        trace.shards = [(t.name, t.shard) for t in context.parameters.all if t.shard is not None]
        trace.norms_shared_by = context.parameters.mesh
        if self._inspector is not None:
            with recorder.own_work("the experiments"):
                self._inspector.finish(trace)
        with recorder.own_work("the accelerator's name"):
            trace.environment |= accelerators.describe()
        for listener in context.updates.listeners:
            with recorder.own_work("the final state"):
                listener.finish(trace)
        if accelerators.uses_cuda():
            with recorder.own_work("the GPU"):  # every call fails after a device-side assert
                accelerators.describe_cuda(trace, self._structure.modules())
        group_into_cohorts(trace, context.parameters.all, list_members=self._lists_parameters)
        return trace
