"""Tensors that a module computes from its weights once, as it is built, and trains through."""

import weakref
from typing import Any

from torch import Tensor, nn

from buglab.probe import tensors
from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.gradients import leaves_of
from buglab.trace.experiments import Dependence, Experiment, Mixing


class SnapshotObserver:
    """A copy without a graph may be meant to stay. One that passes gradients back is not."""

    def __init__(self, context: Context, found: list[Dependence]) -> None:
        self._recorder, self._found = context.recorder, found
        self._undo = [
            self._recorder.patch(nn.Module, name, self._kept)
            for name in ("__setattr__", "register_buffer")
        ]
        context.before_forward.append(self._stop_looking)

    def _stop_looking(self, *_: object) -> None:
        while self._undo:
            self._undo.pop()()

    def _kept(
        self, module: nn.Module, name: str = "", value: Any = None, /, *_: Any, **__: Any
    ) -> None:
        if type(value) is not Tensor or value.grad_fn is None:
            return
        if value._base is not None and value._base.is_leaf:  # a view follows its weights
            return
        recorder, owner, kept = self._recorder, weakref.ref(module), weakref.ref(value)
        stack, sources = recorder.stacks.current(), [*map(weakref.ref, leaves_of([value]))]
        states: dict[int, tuple[int, list[float]]] = {}  # its version, and its sources' norms

        def passed_through(_: object) -> None:
            with recorder.own_work("a tensor made from weights"):
                if (tensor := kept()) is None or recorder.step > WATCHED_STEPS:
                    return
                weights = [weight for each in sources if (weight := each()) is not None]
                version, norms = tensor._version, tensors.squared_norms(weights)
                states[recorder.step] = version, norms
                first = min(states)
                # A recurrence's first state may live on in a graph after it has been replaced.
                is_held = getattr(owner(), name, None) is tensor
                is_stale = is_held and version == states[first][0] and norms != states[first][1]
                if is_stale and all(each.stack is not stack for each in self._found):
                    found = Dependence(Experiment.CURRENT_WEIGHTS, stack, mixing=Mixing.SNAPSHOT)
                    found.changed = recorder.step - first
                    self._found.append(found)

        value.grad_fn.register_prehook(passed_through)
