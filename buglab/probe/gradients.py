"""The state of every tracked gradient, judged by value: `.grad.data` edits leave no other mark."""

import math
from collections.abc import Iterable

from buglab.probe import tensors
from buglab.probe.parameters import Parameters, Tracked
from buglab.probe.recorder import Recorder
from buglab.trace.events import Clear
from buglab.trace.sites import Stack


class Gradients:
    def __init__(self, recorder: Recorder, parameters: Parameters) -> None:
        self._recorder, self._parameters = recorder, parameters
        self.holding = 0  # the gradient is there, and not zero
        self.edited = 0  # changed since the last update, by no call that is observed
        self.unused = 0  # no update has had the chance to use it
        self.ever_reached = 0
        self.hand_clear_site: Stack | None = None

    def measure(self, chosen: Iterable[Tracked]) -> int:
        """Take the norms again, and return the parameters whose norm changed."""
        changed, owners, gradients = 0, [], []
        for tracked in chosen:
            parameter = tracked.ref()
            gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
            if gradient is not None:
                owners.append(tracked)
                gradients.append(gradient)
            elif tracked.squared_norm:
                tracked.squared_norm = 0.0
                changed |= tracked.bit
                self.holding &= ~tracked.bit
        for tracked, norm in zip(owners, tensors.squared_norms(gradients), strict=True):
            before, tracked.squared_norm = tracked.squared_norm, norm
            if norm != before and not (math.isnan(norm) and math.isnan(before)):
                changed |= tracked.bit
                self.holding = self.holding | tracked.bit if norm else self.holding & ~tracked.bit
        return changed

    def notice_hand_changes(self, chosen: list[Tracked], site: Stack | None = None) -> int:
        """Returns the parameters whose gradient the script has wiped itself."""
        held = [(tracked, tracked.squared_norm) for tracked in chosen if tracked.squared_norm]
        changed = self.measure(chosen)
        if not changed:
            return 0
        self.edited |= changed & self.holding
        cleared = changed & ~self.holding
        if cleared:
            norm = math.sqrt(tensors.add([norm for tracked, norm in held if tracked.bit & cleared]))
            self.hand_clear_site = site or self.hand_clear_site
            stack = self.hand_clear_site or ()
            self._recorder.events.append(Clear(self._recorder.step, stack, cleared, norm, True))
            self.unused &= ~cleared
        return cleared

    def forget(self, chosen: Iterable[Tracked]) -> None:
        for tracked in chosen:
            self.unused &= ~tracked.bit
            self.edited &= ~tracked.bit


def norm_of(chosen: Iterable[Tracked]) -> float:
    return math.sqrt(tensors.add([tracked.squared_norm for tracked in chosen]))
