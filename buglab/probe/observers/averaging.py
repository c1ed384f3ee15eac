"""The script's attempts to update a copy of a model that has not changed so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from buglab.probe.context import WATCHED_STEPS, Context
from buglab.probe.observers.weight_edits import address_of
from buglab.trace.sites import Stack

_MOST_STEPS = 256  # for which a frozen teacher makes every product a little slower
_ENOUGH_STEPS = 2


@dataclass
class Averaging:
    stack: Stack = ()
    steps: set[int] = field(default_factory=set)


class AveragingObserver:
    """A slow copy is updated from more than half of itself. A pull towards a copy takes less."""

    def __init__(self, context: Context) -> None:
        self._recorder = context.recorder
        self._by_address: dict[int, Averaging] = {}
        self._undo: list[Callable[[], None]] = []
        self._steps_left = 0
        context.after_each_update.append(self._updated)

    def watch(self, weights: list[Tensor]) -> Averaging:
        """Watch a copy's weights from the next update on, and return what has been seen."""
        addresses = list(filter(None, map(address_of, weights)))
        if not addresses or addresses[0] not in self._by_address:
            self._by_address |= dict.fromkeys(addresses, seen := Averaging())
            self._steps_left = _MOST_STEPS
            return seen
        return self._by_address[addresses[0]]

    def _updated(self, step: int) -> None:
        if not self._steps_left or step <= WATCHED_STEPS:  # until then others patch these methods
            return
        is_settled = all(len(each.steps) >= _ENOUGH_STEPS for each in self._by_address.values())
        self._steps_left = 0 if is_settled else self._steps_left - 1
        patch = self._recorder.patch
        if self._steps_left and not self._undo:
            for name in ("__mul__", "__rmul__", "mul", "mul_"):
                self._undo.append(patch(Tensor, name, self._scaled))
            self._undo += (patch(Tensor, name, self._interpolated) for name in ("lerp", "lerp_"))
        while self._undo and not self._steps_left:
            self._undo.pop()()

    def _scaled(self, tensor: Tensor, /, other: Any = None, **kwargs: Any) -> None:
        if isinstance(other, float) and 0.5 < other < 1:
            seen = self._by_address.get(address_of(tensor))
            if seen is not None:
                seen.stack = seen.stack or self._recorder.stacks.current()
                seen.steps.add(self._recorder.step)

    def _interpolated(self, start: Tensor, /, end: Any, weight: Any, **kwargs: Any) -> None:
        if isinstance(weight, float):
            self._scaled(start, 1 - weight)
            self._scaled(end, weight)
