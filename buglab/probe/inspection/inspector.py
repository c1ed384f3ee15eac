"""Running each experiment at its moment, and ending the inspection run when none is left."""

from operator import length_hint
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, dataloader

from buglab.probe.context import Context
from buglab.probe.inspection import (
    broadcasts,
    derivatives,
    draws,
    fitting,
    loss_weights,
    metrics,
    precision,
    ranges,
    shares,
    side_effects,
    unused,
)
from buglab.probe.inspection.experiment import Declared, Scene, When
from buglab.probe.inspection.tape import Tape
from buglab.probe.inspection.trials import Blocked, TrialBegins, Trials, attempting, note_attempt
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.replay import inputs
from buglab.probe.replay.observer import ReplayObserver
from buglab.trace.experiments import Attempt, Dependence, Evidence, Inspection, Obstacle, lines_of
from buglab.trace.model import Trace

TAPED_UPDATES = 4
_FAMILIES: tuple[ModuleType, ...] = (
    broadcasts,
    ranges,
    fitting,
    unused,
    draws,
    precision,
    metrics,
    shares,
    loss_weights,
    derivatives,
    side_effects,
    inputs,
)
EXPERIMENTS = [
    each for family in _FAMILIES for each in vars(family).values() if isinstance(each, Declared)
]


class Inspector:
    def __init__(self, context: Context, structure: StructureObserver, plan: Inspection) -> None:
        self._context, self._recorder, self._plan = context, context.recorder, plan
        tape = Tape(context)
        self._scene = Scene(context, structure, tape, Trials(context, tape, plan), plan)
        self.replays = ReplayObserver(self._scene, lambda: self._perform(When.REPLAY))
        self._found: list[Evidence | Dependence] = []
        self._waiting = {When.START, When.UPDATE, When.END}
        if plan.evaluation_calls:
            self._waiting.add(When.EVALUATION)
        self._trial_ends_at: int | None = None  # the update that ends a trial of training
        self._scene.tape.start()
        context.before_first_pass.append(self._scene.tape.start)
        context.before_first_pass.append(self._script_starts)
        context.before_backward.append(self._training_goes_on)
        context.after_each_update.append(self._updated)
        # A worker would make its batches out of sight, and a fork could not share it.
        setattr(DataLoader, "_get_iterator", without_workers)  # noqa: B010

    def watch_evaluations(self) -> None:
        """Call after the observers are in place, so that a trial begins before they see a call."""
        self._recorder.patch(nn.Module, "__call__", self._called)
        self._recorder.patch(DataLoader, "__iter__", self._pass_begins)

    def end_trial(self, error: str) -> None:
        """Call as the script ends, since this process may be making a trial."""
        self._scene.trials.end(error)

    def finish(self, trace: Trace) -> None:
        self._scene.tape.stop()
        trace.trial = self._scene.trials.unfinished
        if not trace.trial:
            self._perform(When.END)
        reached = When.UPDATE not in self._waiting, When.EVALUATION not in self._waiting
        for each in EXPERIMENTS:
            if each.when is When.UPDATE and not reached[0]:
                note_attempt(self._recorder, Attempt(each.experiment, Obstacle.TOO_FEW_UPDATES))
            elif each.when is When.EVALUATION and not self._plan.evaluation_calls:
                note_attempt(self._recorder, Attempt(each.experiment, Obstacle.NO_EVALUATION))
            elif each.when is When.EVALUATION and not reached[1]:
                note_attempt(self._recorder, Attempt(each.experiment, Obstacle.EVALUATION_TOO_LATE))
        trace.evidence = [each for each in self._found if isinstance(each, Evidence)]
        trace.dependences = [each for each in self._found if isinstance(each, Dependence)]
        self.replays.finish(trace)

    def _updated(self, step: int) -> None:
        self._training_goes_on()
        if step == self._trial_ends_at:
            self._recorder.stop("")
        if step >= TAPED_UPDATES and When.UPDATE in self._waiting and not self._is_in_trial:
            self._scene.tape.stop()
            self._perform(When.UPDATE)
            if not self._is_in_trial:
                self._end_if_done()

    def _script_starts(self) -> None:
        if When.START in self._waiting:
            self._perform(When.START)

    def _pass_begins(self, loader: DataLoader[Any], /) -> None:
        self._script_starts()
        self._scene.loaders[self._recorder.stacks.current()] = loader
        # Not before training: a framework's sanity check prints nothing.
        if self._recorder.step and self._awaits_evaluation:
            here, passes = lines_of(self._recorder.stacks.current()), self._plan.evaluation_passes
            if (here, None) in passes or (here, length_hint(loader.dataset)) in passes:
                self._scene.loader = loader
                self._evaluation_begins()

    def _called(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        call, plan = (lines_of(self._recorder.stacks.current()), module.training), self._plan
        if call in plan.training_calls and self._scene.tape.in_evaluation:
            self._training_goes_on()
        is_unfed = call in plan.evaluation_calls and not plan.evaluation_passes
        if is_unfed and self._awaits_evaluation:
            self._evaluation_begins()

    @property
    def _awaits_evaluation(self) -> bool:
        return When.EVALUATION in self._waiting and not self._is_in_trial

    def _evaluation_begins(self) -> None:
        self._perform(When.EVALUATION)
        self._scene.tape.in_evaluation = True
        self._scene.tape.start()

    def _training_goes_on(self) -> None:
        tape = self._scene.tape
        if self._is_in_trial:
            if self._trial_ends_at is None:
                self._recorder.stop("")
            return
        if tape.in_evaluation:
            tape.in_evaluation = False
            if When.UPDATE not in self._waiting:
                tape.stop()
        self._end_if_done()

    def _end_if_done(self) -> None:
        is_done = self._waiting == {When.END} and not self.replays.is_waiting
        if is_done and self._recorder.step >= self._plan.updates:
            self._recorder.stop("")

    @property
    def _is_in_trial(self) -> bool:
        return self._scene.trials.current is not None

    def _perform(self, when: When) -> None:
        self._waiting.discard(when)
        try:
            for each in EXPERIMENTS:
                if each.when is when:
                    with attempting(self._recorder, each.experiment):
                        self._found += each.perform(self._scene)
                        # What it found stands, but finding nothing proves nothing.
                        if each.reads_tape and self._scene.tape.has_gaps:
                            raise Blocked(Obstacle.TAPE_FULL)
        except TrialBegins:
            usual_end = {When.START: 2, When.UPDATE: self._recorder.step + 1}.get(when)
            self._trial_ends_at = self._scene.trials.until or usual_end
            self._scene.tape.start()
            self.replays.switch_off()


def without_workers(loader: DataLoader[Any]) -> object:
    loader.num_workers = loader.timeout = 0
    return dataloader._SingleProcessDataLoaderIter(loader)
