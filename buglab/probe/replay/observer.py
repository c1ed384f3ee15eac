"""Choosing the calls of a model that are replayed, and noting what the replays need of them."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.utils.data import DataLoader, default_collate

from buglab.probe import tensors
from buglab.probe.context import Arguments
from buglab.probe.inspection.experiment import Scene
from buglab.probe.inspection.trials import note_attempt
from buglab.probe.recorder import Observation, WeakMap
from buglab.probe.replay.call import Call, Targets, predictions_in
from buglab.probe.replay.current_weights import StaleWeightFinder
from buglab.probe.replay.inputs import NO_TARGET, is_text
from buglab.probe.replay.leaks import can_mix
from buglab.trace.events import Forward, Loss
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.model import Trace

_MOST_MODELS = 4
_MOST_LOSSES = 4  # in one step
_REPLAYS = (
    *(Experiment.LATER_TOKENS, Experiment.OTHER_ROWS, Experiment.PADDING),
    Experiment.CURRENT_WEIGHTS,
)


class ReplayObserver:
    """Puts one call of each model in the scene, and has `perform` run the replays on it.

    That happens in the next step, when the call's targets are known and its graph is gone.
    """

    def __init__(self, scene: Scene, perform: Callable[[], None]) -> None:
        self._scene, self._perform, self._recorder = scene, perform, scene.context.recorder
        self._stale = StaleWeightFinder(scene)
        self._is_on = True
        self._chosen, self._count = WeakMap[bool](), 0
        self._waiting: list[Call] = []
        self._targets: list[Targets] = []
        self._batch_sizes: set[int] = set()
        self._sequence_first: list[int] = []
        scene.context.before_call.append(self._before_call)
        scene.context.after_call.append(self._after_call)
        scene.context.on_targets.append(self._loss_called)
        self._recorder.patch(DataLoader, "__init__", self._loader_built)
        self._recorder.patch(nn.MultiheadAttention, "__init__", self._attention_built)

    @property
    def is_waiting(self) -> bool:
        """Whether a later update would bring a replay."""
        return bool(self._waiting) or self._stale.is_waiting

    def switch_off(self) -> None:
        self._is_on = False

    def finish(self, trace: Trace) -> None:
        trace.dependences += self._stale.found
        trace.sequence_first = self._sequence_first
        if not any(each.consumed for each in trace.of(Forward)):
            obstacle = Obstacle.NO_FORWARD_PASS
        elif self._waiting or self._recorder.step < 2:
            obstacle = Obstacle.TOO_FEW_UPDATES
        else:  # a single layer of torch's mixes nothing
            obstacle = Obstacle.DOES_NOT_APPLY
        for experiment in _REPLAYS:
            if all(attempt.experiment is not experiment for attempt in self._recorder.attempts):
                note_attempt(self._recorder, Attempt(experiment, obstacle))

    def _before_call(self, module: nn.Module, event: Forward, arguments: Arguments) -> None:
        if not self._is_on:
            return
        if self._waiting and self._waiting[0].event.step < event.step:
            self._replay_waiting_calls()
        module = _unwrapped(module)
        # Not before the first update: a branch that starts at zero would hide its leak.
        is_due = event.step and is_grad_enabled() and self._count < _MOST_MODELS
        if is_due and module not in self._chosen and can_mix(module):
            self._chosen[module], self._count = True, self._count + 1
            self._waiting.append(Call(module, event, arguments))
        self._stale.before_call(module)

    def _replay_waiting_calls(self) -> None:
        waiting, targets, self._waiting, self._targets = self._waiting, self._targets, [], []
        for call in waiting:
            self._scene.call, call.targets, call.batch_sizes = call, targets, self._batch_sizes
            with self._scene.tape.paused():
                self._perform()
            if call.is_sequence_first:
                self._sequence_first.append(call.event.model)
        del self._scene.call  # with its output, which may be large

    def _after_call(
        self, module: nn.Module, event: Forward, arguments: Arguments, result: object
    ) -> None:
        if self._is_on:
            if self._waiting and self._waiting[-1].event is event:
                self._read_targets_from_gradient(self._waiting[-1], result)
            self._stale.after_call(_unwrapped(module), event, arguments)

    def _loss_called(self, loss: Loss, given: Tensor, target: Tensor, options: Any) -> None:
        is_wanted = self._waiting and len(self._targets) < _MOST_LOSSES and given.ndim >= 2
        if is_wanted and not target.is_floating_point():
            ignored = options.get("ignore_index", NO_TARGET)
            self._targets.append(Targets(tensors.plain(target).clone(), ignored, given.shape[1]))

    def _read_targets_from_gradient(self, call: Call, result: object) -> None:
        scores = next(predictions_in(result), None)
        if scores is None or scores.grad_fn is None or not any(map(is_text, call.inputs)):
            return
        found, index = call.implied_targets, scores.output_nr

        def read(gradients: tuple[Tensor | None, ...]) -> None:
            with self._recorder.own_work("the targets of a loss"):
                if not found and (gradient := gradients[index]) is not None:
                    found.extend(_implied_targets(tensors.dense(gradient)))

        scores.grad_fn.register_prehook(read)

    def _attention_built(self, layer: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        stack = self._recorder.stacks.current()
        self._scene.structure.attention_built_at[layer.batch_first].append(stack)

    def _loader_built(self, loader: Any, /, *args: Any, **kwargs: Any) -> Observation:
        yield None
        if loader.batch_size and loader.collate_fn is default_collate:
            self._batch_sizes.add(loader.batch_size)


def _implied_targets(gradient: Tensor) -> Iterator[Targets]:
    """However a loss is written, it raises each target's score. Try each possible class axis."""
    for axis in {2: [1], 3: [2, 1]}.get(gradient.ndim, []):
        # A preference loss pushes a rejected answer's tokens down, so take the larger side.
        (pull, up), (push, down) = gradient.min(axis), gradient.max(axis)
        classes = up.where(-pull >= push, down).where(pull < 0, NO_TARGET)
        yield Targets(classes, NO_TARGET, gradient.shape[axis])


def _unwrapped(module: nn.Module) -> nn.Module:
    """Take a model out of DataParallel or DDP, which would talk to the other devices."""
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return module.get_submodule("module") if is_wrapper else module
