"""A forward pass must use the current weights, and not something made from earlier ones."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import Arguments
from buglab.probe.gradients import leaves_of
from buglab.probe.inspection.experiment import Scene
from buglab.probe.inspection.trials import Blocked, attempting, note_attempt
from buglab.probe.recorder import WeakMap
from buglab.probe.replay.call import Call, Change, Slot, slots
from buglab.probe.replay.leaks import Origin, TapedReplay, blame
from buglab.trace.events import Forward
from buglab.trace.experiments import Attempt, Dependence, Experiment, Mixing, Obstacle
from buglab.trace.sites import Stack

_EXPERIMENT = Experiment.CURRENT_WEIGHTS
_CAST_AGES = (1, 4, 16)  # in updates; the first ones may be skipped, or have a rate of zero
_Mode = tuple[bool, bool]  # whether the model is training, and whether gradients are on


@dataclass(frozen=True, eq=False)
class _Cached:
    """A tensor that a forward pass left in a slot that was empty."""

    slot: Slot
    was_none: bool  # and not absent
    mode: _Mode
    tensor: weakref.ref[Tensor]
    versions: tuple[int, ...]
    step: int

    def holder(self, model: nn.Module) -> dict[Any, Any]:
        path, name, _ = self.slot
        attributes = vars(model.get_submodule(path))
        return attributes[name] if name else attributes

    def is_untouched(self, model: nn.Module) -> bool:
        tensor = self.tensor()
        is_held = tensor is not None and self.holder(model).get(self.slot[2]) is tensor
        return is_held and tensor is not None and tensors.versions(tensor) == self.versions


@dataclass
class _History:
    modes: set[_Mode] = field(default_factory=set)  # that the model has been called in
    cached: list[_Cached] = field(default_factory=list)
    cast_ages: set[int] = field(default_factory=set)  # that have been tried


class StaleWeightFinder:
    """Follows autocast's cache, a layer's own caches, and tensors made as the model was built."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._recorder = scene, scene.context.recorder
        self.found: list[Dependence] = []
        self._histories = WeakMap[_History]()
        self._was_empty: dict[Slot, bool] | None = None  # before a model's first call in a mode
        self._autocast: tuple[int, Stack] = (0, ())  # when and where the outermost block began
        self._casts_may_age = False
        self._recorder.patch(torch.autocast, "__enter__", self._autocast_entered)

    @property
    def is_waiting(self) -> bool:
        return self._casts_may_age or any(each.cached for each in self._histories.values())

    def before_call(self, model: nn.Module) -> None:
        history, self._was_empty = self._histories.setdefault(model, _History()), None
        if (mode := (model.training, torch.is_grad_enabled())) not in history.modes:
            history.modes.add(mode)
            self._was_empty = {slot: value is None for slot, value in slots(model)}
            for slot, value in slots(model) if not self._recorder.step else ():
                if value is not None:
                    self._watch_derived(model, slot, value)

    def after_call(self, model: nn.Module, event: Forward, arguments: Arguments) -> None:
        history, mode = self._histories[model], (model.training, torch.is_grad_enabled())
        if (before := self._was_empty) is not None:
            history.cached += (
                _Cached(slot, slot in before, mode, weakref.ref(t), tensors.versions(t), event.step)
                for slot, t in slots(model)
                if t is not None and before.get(slot, True)
            )
        age = event.step - self._autocast[0] if event.autocast else None
        # Nothing can be stale if it keeps no tensor, or its autocast block began after the update.
        if event.step and (age == 0 or (age is None and not history.cached)):
            note_attempt(self._recorder, Attempt(_EXPERIMENT))
        elif age in _CAST_AGES and age not in history.cast_ages:
            history.cast_ages.add(age)
            with self._replaying(model, event, arguments) as call:
                if gap := _stale_casts(call):
                    history.cast_ages.update(_CAST_AGES)
                    found = Dependence(_EXPERIMENT, self._autocast[1], gap=gap, changed=age)
                    found.mixing = Mixing.CAST
                    self.found.append(blame(self._scene, found, None))
        self._casts_may_age = bool(age) and _CAST_AGES[-1] not in history.cast_ages
        # The script may empty a cache just before it returns to the mode that fills it.
        if due := [c for c in history.cached if c.mode == mode and c.step + 2 <= event.step]:
            history.cached = [each for each in history.cached if each not in due]
            with self._replaying(model, event, arguments):
                if due := [each for each in due if each.is_untouched(model)]:
                    self.found += _stale_caches(self._scene, due)

    @contextlib.contextmanager
    def _replaying(self, model: nn.Module, event: Forward, given: Arguments) -> Iterator[Call]:
        self._scene.call = Call(model, event, given)
        with self._scene.tape.paused(), attempting(self._recorder, _EXPERIMENT):
            yield self._scene.call
        del self._scene.call

    def _watch_derived(self, model: nn.Module, slot: Slot, tensor: Tensor) -> None:
        """Report a copy of weights that passes gradients back to them, and stays while they move.

        A copy without a graph may be meant to stay, and a view follows its weights.
        """
        if tensor.grad_fn is None or (tensor._base is not None and tensor._base.is_leaf):
            return
        if (made_by := self._scene.tape.value_of(tensor).made_by) is None:
            return
        kept = _Cached(slot, False, (True, True), weakref.ref(tensor), tensors.versions(tensor), 0)
        weights, norms = list(leaves_of([tensor])), dict[int, list[float]]()

        def passed_through(_: object) -> None:
            with self._recorder.own_work("a tensor made from weights"):
                step = self._recorder.step
                norms[step] = tensors.squared_norms(weights)
                first, is_new = min(norms), all(f.stack is not made_by.stack for f in self.found)
                # A recurrence's first state may live on in a graph after it has been replaced.
                if is_new and norms[step] != norms[first] and kept.is_untouched(model):
                    found = Dependence(_EXPERIMENT, made_by.stack, changed=step - first)
                    found.mixing = Mixing.SNAPSHOT
                    self.found.append(found)

        tensor.grad_fn.register_prehook(passed_through)

    def _autocast_entered(self, block: object, /) -> None:
        torch.autocast_increment_nesting()
        if torch.autocast_decrement_nesting() == 0:  # the cache lives until this block ends
            self._autocast = self._recorder.step, self._recorder.stacks.current()


def _stale_casts(call: Call) -> float:
    """How far the output moves when autocast casts the weights afresh. Call it inside the block."""
    fresh = call.replay(Change(cached_casts=False))
    gap = float(fresh.gaps(call.replay(Change(cached_casts=True))).max())
    if gap and fresh.gaps(call.replay(Change(cached_casts=False))).any():
        raise Blocked(Obstacle.NOT_REPEATABLE)
    return gap


def _stale_caches(scene: Scene, cached: list[_Cached]) -> list[Dependence]:
    """Empty the slots, and see whether the model fills one from its weights alone, differently."""
    holders: dict[_Cached, dict[Any, Any]] = {}
    remade: dict[_Cached, Tensor] = {}

    def empty(model: nn.Module) -> None:
        for each in cached:
            holder = holders[each] = each.holder(model)
            holder[each.slot[2]] = None
            if not each.was_none:
                del holder[each.slot[2]]

    def note_remade(*_: object) -> None:
        for each, holder in holders.items():
            if (tensor := holder.get(each.slot[2])) is not None:
                remade[each] = tensor

    unchanged, olds = scene.call.unchanged, {each: each.tensor() for each in cached}
    tape = TapedReplay(scene, Change(listener=note_remade, prepare=empty))
    for each, tensor in remade.items():
        step, old = tape.step_of(tensor), olds[each]
        if step is None or old is None or old.shape != tensor.shape or old.equal(tensor):
            continue
        # A table of two values is a pruning mask, which is chosen once on purpose.
        if step.from_weights and not step.from_inputs and len(tensor.unique()) > 2:
            gap = float(unchanged.gaps(tape.output).max())
            if gap > unchanged.resolution:
                age = scene.call.event.step - each.step
                found = Dependence(_EXPERIMENT, (), gap=gap, changed=age)
                return [blame(scene, found, Origin(step, Mixing.OTHER, 0.0))]
    return []
