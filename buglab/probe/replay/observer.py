"""Choosing the calls to replay, and recording what the experiments show."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from buglab.probe import tensors
from buglab.probe.context import Context
from buglab.probe.inspection.attempts import attempting, note_attempt
from buglab.probe.inspection.tape import Tape
from buglab.probe.observers.structure import StructureObserver
from buglab.probe.recorder import Observation, WeakMap
from buglab.probe.replay import current_weights
from buglab.probe.replay.call import Call, predictions_in
from buglab.probe.replay.current_weights import Kept, Slot
from buglab.probe.replay.inputs import Targets, is_text, later_tokens, other_rows, padding
from buglab.probe.replay.leaks import Leak, Origin
from buglab.trace.events import Forward
from buglab.trace.experiments import Attempt, Dependence, Experiment, Mixing, Obstacle
from buglab.trace.sites import Stack

_MOST_MODELS = 4
_MOST_LOSSES = 4  # in one step
_OF_INPUTS = (Experiment.LATER_TOKENS, Experiment.OTHER_ROWS, Experiment.PADDING)
_CAST_AGES = (1, 4, 16)  # in updates; the first ones may be skipped, or have a rate of zero


@dataclass
class _Waiting:
    """A call to replay in the next step, when its targets are known and its graph is gone."""

    module: weakref.ref[nn.Module]
    event: Forward
    call: Call
    pulled: list[Targets] = field(default_factory=list)  # what its output was trained towards


@dataclass
class _History:
    is_chosen: bool = False
    modes: set[tuple[bool, bool]] = field(default_factory=set)  # that it has been called in
    kept: list[Kept] = field(default_factory=list)
    cast_ages: set[int] = field(default_factory=set)


class ReplayObserver:
    def __init__(self, context: Context, structure: StructureObserver, tape: Tape) -> None:
        self._recorder = recorder = context.recorder
        self._structure, self._tape, self._is_on = structure, tape, True
        self._casts_may_age = False
        self.found: list[Dependence] = []
        self.sequence_first: list[int] = []
        self._histories = WeakMap[_History]()
        self._chosen = 0
        self._waiting: list[_Waiting] = []
        self._targets: list[Targets] = []
        self._before: dict[Slot, bool] | None = None  # whether each place is empty
        self._batch_sizes: set[int] = set()
        self._attention_built: dict[bool, list[Stack]] = defaultdict(list)  # by `batch_first`
        self._autocast: tuple[int, Stack] = (0, ())  # when and where the outermost block began
        recorder.patch(DataLoader, "__init__", self._loader_built)
        recorder.patch(nn.MultiheadAttention, "__init__", self._attention_is_built)
        recorder.patch(torch.autocast, "__enter__", self._autocast_entered)

    @property
    def is_waiting(self) -> bool:
        """Whether a later update would bring a replay."""
        histories = filter(None, map(self._histories.get, list(self._histories)))
        return bool(self._waiting) or self._casts_may_age or any(each.kept for each in histories)

    def switch_off(self) -> None:
        self._is_on = False

    def before_call(self, module: nn.Module, event: Forward, args: Any, kwargs: Any) -> None:
        if not self._is_on:
            return
        module = _unwrapped(module)
        if self._waiting and self._waiting[0].event.step < event.step:
            waiting, self._waiting = self._waiting, []
            for each in waiting:
                self._change_inputs(each)
            self._targets = []
        if (history := self._histories.get(module)) is None:
            history = self._histories[module] = _History()
        # Not before the first update: a branch that starts at zero would hide its leak.
        is_due = event.step and torch.is_grad_enabled() and self._chosen < _MOST_MODELS
        if is_due and not history.is_chosen and _can_mix(module):
            history.is_chosen = True
            self._chosen += 1
            call = Call(args, kwargs)
            self._waiting.append(_Waiting(weakref.ref(module), event, call))
        self._before = None
        if (mode := (module.training, torch.is_grad_enabled())) not in history.modes:
            history.modes.add(mode)
            self._before = {slot: value is None for slot, value in current_weights.slots(module)}

    def after_call(
        self, module: nn.Module, event: Forward, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> None:
        if not self._is_on:
            return
        module = _unwrapped(module)
        history = self._histories.get(module)
        assert history is not None
        mode = module.training, torch.is_grad_enabled()
        if self._waiting and self._waiting[-1].event is event:
            self._read_targets_from_gradient(self._waiting[-1], outputs)
        if self._before is not None:
            history.kept += (
                Kept(
                    slot,
                    slot in self._before,
                    mode,
                    weakref.ref(value),
                    current_weights.version_of(value),
                    event.step,
                )
                for slot, value in current_weights.slots(module)
                if value is not None and self._before.get(slot, True)
            )
        age = event.step - self._autocast[0] if event.autocast else None
        # Nothing can be stale if it keeps no tensor, or its autocast block began after the update.
        if event.step and (age == 0 or (age is None and not history.kept)):
            note_attempt(self._recorder, Attempt(Experiment.CURRENT_WEIGHTS))
        elif age in _CAST_AGES and age not in history.cast_ages:
            history.cast_ages.add(age)
            with self._attempting(Experiment.CURRENT_WEIGHTS):
                if gap := current_weights.stale_casts(self._call(module, args, kwargs)):
                    history.cast_ages.update(_CAST_AGES)
                    found = self._record(Experiment.CURRENT_WEIGHTS, event, Leak(gap, None, age, 0))
                    found.stack, found.mixing = self._autocast[1], Mixing.CAST
        self._casts_may_age = bool(age) and _CAST_AGES[-1] not in history.cast_ages
        # The script may empty a cache just before it returns to the mode that fills it.
        if due := [
            each for each in history.kept if each.mode == mode and each.step + 2 <= event.step
        ]:
            history.kept = [each for each in history.kept if each not in due]
            with self._attempting(Experiment.CURRENT_WEIGHTS):
                due = [each for each in due if each.is_untouched(module)]
                call = self._call(module, args, kwargs) if due else None
                if call and (
                    leak := current_weights.stale_tensor(
                        call, due, event.step, self._recorder.stacks
                    )
                ):
                    self._record(Experiment.CURRENT_WEIGHTS, event, leak)

    def loss_called(self, given: Tensor, target: object, ignored: int) -> None:
        is_wanted = self._waiting and len(self._targets) < _MOST_LOSSES and given.ndim >= 2
        if is_wanted and isinstance(target, Tensor) and not target.is_floating_point():
            self._targets.append(Targets(tensors.plain(target).clone(), ignored, given.shape[1]))

    def finish(self) -> list[Dependence]:
        tried = {attempt.experiment for attempt in self._recorder.attempts}
        if not any(isinstance(each, Forward) and each.consumed for each in self._recorder.events):
            obstacle = Obstacle.NO_FORWARD_PASS
        elif self._waiting or self._recorder.step < 2:
            obstacle = Obstacle.TOO_FEW_UPDATES
        else:  # a single layer of torch's mixes nothing
            obstacle = Obstacle.DOES_NOT_APPLY
        for experiment in (*_OF_INPUTS, Experiment.CURRENT_WEIGHTS):
            if experiment not in tried:
                note_attempt(self._recorder, Attempt(experiment, obstacle))
        return self.found

    def _read_targets_from_gradient(self, waiting: _Waiting, outputs: list[Tensor]) -> None:
        """However a loss is written, it pulls up the score of each position's target."""
        scores = next(predictions_in(outputs), None)
        if scores is None or scores.grad_fn is None or not any(map(is_text, waiting.call.inputs)):
            return
        pulled, place = waiting.pulled, scores.output_nr

        def read(gradients: tuple[Tensor | None, ...]) -> None:
            with self._recorder.own_work("the targets of a loss"):
                if not pulled and (gradient := gradients[place]) is not None:
                    pulled.extend(Targets.pulled_up_by(tensors.dense(gradient)))

        scores.grad_fn.register_prehook(read)

    def _change_inputs(self, waiting: _Waiting) -> None:
        if (module := waiting.module()) is None:
            return
        call, stacks = waiting.call, self._recorder.stacks
        call.model = module
        experiments: list[Callable[[], Leak | None]] = [
            functools.partial(later_tokens, call, (self._targets, waiting.pulled), stacks),
            functools.partial(other_rows, call, self._batch_sizes, stacks),
            functools.partial(padding, call, stacks),
        ]
        for experiment, make in zip(_OF_INPUTS, experiments, strict=True):
            with self._attempting(experiment):
                if leak := make():
                    self._record(experiment, waiting.event, leak)
        if call.is_sequence_first:
            self.sequence_first.append(waiting.event.model)

    def _call(self, module: nn.Module, args: Any, kwargs: Any) -> Call:
        call = Call(args, kwargs)
        call.model = module
        return call

    @contextlib.contextmanager
    def _attempting(self, experiment: Experiment) -> Iterator[None]:
        with self._tape.paused(), attempting(self._recorder, experiment):
            yield

    def _record(self, experiment: Experiment, event: Forward, leak: Leak) -> Dependence:
        found = Dependence(experiment, event.stack, event.stack, event.model, leak.gap)
        found.changed, found.of, found.inverted = leak.changed, leak.of, leak.inverted
        if origin := leak.origin:
            step = origin.step
            found.mixing, found.operation = origin.kind, step.name.strip("_")
            found.layer, found.open_mask = type(step.layer).__name__, step.open_mask
            built = self._built_at(step.layer) if step.layer is not None else ()
            depth = len(self._recorder.stacks.current())
            if len(step.stack) > depth:
                found.stack = step.stack
            elif built and origin.kind is not Mixing.OTHER:  # the whole model is a library's
                found.stack = built
            if (cause := origin.cause) and len(cause.stack) > depth:
                found.stack, found.called_at = cause.stack, found.stack
                found.dropped = cause.name if cause.dropped else ""
                found.before_softmax = cause.masks
            elif built and _is_built_wrong(origin, experiment):
                found.stack, found.called_at = built, found.stack
        self.found.append(found)
        return found

    def _built_at(self, layer: nn.Module) -> Stack:
        """For attention that a stack of layers has copied, find where the original was built."""
        built = self._structure.built_at(layer)
        if isinstance(layer, nn.MultiheadAttention):
            alike = self._attention_built[layer.batch_first]
            return built if built in alike or not alike else alike[-1]
        return built

    def _attention_is_built(self, layer: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        self._attention_built[layer.batch_first].append(self._recorder.stacks.current())

    def _loader_built(self, loader: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        if loader.batch_size and loader.collate_fn is default_collate:
            self._batch_sizes.add(loader.batch_size)

    def _autocast_entered(self, block: object, /) -> None:
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() == 0:  # the cache lives until this block ends
            self._autocast = self._recorder.step, self._recorder.stacks.current()


def _unwrapped(module: nn.Module) -> nn.Module:
    """A wrapper for several devices would talk to the others."""
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return module.get_submodule("module") if is_wrapper else module


def _is_built_wrong(origin: Origin, experiment: Experiment) -> bool:
    """Whether the leak is in how one of torch's layers was set up, and not in what it is given."""
    if origin.kind in (Mixing.ATTENTION, Mixing.RECURRENCE) and experiment is Experiment.OTHER_ROWS:
        return True
    layer = origin.step.layer
    is_of_axes = experiment in (Experiment.LATER_TOKENS, Experiment.OTHER_ROWS)
    return is_of_axes and layer is not None and not _can_mix(layer)


def _can_mix(module: nn.Module) -> bool:
    """Whether it is more than a single layer of torch's, such as an embedding or a head."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return not is_torchs or bool(module._modules)
