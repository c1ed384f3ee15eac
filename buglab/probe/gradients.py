"""Following each gradient by its norm, since an edit through `.grad.data` leaves no other sign."""

import math
from collections.abc import Iterable

from torch import Tensor

from buglab.probe import tensors
from buglab.probe.parameters import ParameterRegistry, ParameterSet, TrackedParameter
from buglab.probe.recorder import Recorder
from buglab.trace.events import Clear
from buglab.trace.sites import Stack

_CLOSE_LOOKS = 8  # from each place, and again whenever the number of calls has doubled
_ALWAYS = -1


class GradientTracker:
    def __init__(self, recorder: Recorder, parameters: ParameterRegistry) -> None:
        self._recorder, self._parameters = recorder, parameters
        self.holding = 0  # the gradient is there, and not zero
        self.edited = 0  # changed since the last update, by no call that is observed
        self.unused = 0  # no update has had the chance to use it
        self.ever_reached = 0
        self.written = 0  # in the last measurement: a new tensor, a new version or a new norm
        self.hand_clear_site: Stack | None = None
        self._quiet_calls: dict[int, int] = {}  # by place

    def measure(self, chosen: Iterable[TrackedParameter]) -> int:
        """Take the norms again, and return the parameters whose norm changed."""
        changed = written = 0
        holding, owners, gradients = self.holding, [], []
        for tracked in chosen:
            gradient = _gradient_of(tracked)
            if gradient is not None:
                owners.append(tracked)
                gradients.append(gradient)
                mark = _version_of(gradient)
                if mark != tracked.mark:
                    tracked.mark = mark
                    written |= tracked.bit
            elif tracked.mark is not None:
                if tracked.squared_norm:
                    changed |= tracked.bit
                tracked.squared_norm, tracked.mark = 0.0, None
        holding &= ~changed
        if owners:
            for tracked, norm in zip(owners, tensors.squared_norms(gradients), strict=True):
                before, tracked.squared_norm = tracked.squared_norm, norm
                if norm != before and (norm == norm or before == before):
                    changed |= tracked.bit
                    holding = holding | tracked.bit if norm else holding & ~tracked.bit
        self.holding, self.written = holding, written | changed
        return changed

    def notice_hand_changes(self, group: ParameterSet, place: Stack) -> None:
        """Check whether the script changed gradients itself, before the call at `place` uses them.

        Reading every gradient costs as much as clipping. So where nothing has ever changed, most
        calls check only the version counters and the smallest gradient.
        """
        calls = self._quiet_calls.get(id(place), 0)
        if calls != _ALWAYS:
            calls = self._quiet_calls[id(place)] = calls + 1
            if calls > _CLOSE_LOOKS and calls.bit_count() > 1 and self._seem_untouched(group):
                return
        if self.read_all(group):
            self._quiet_calls[id(place)] = _ALWAYS

    def read_all(self, group: ParameterSet) -> bool:
        """Read every gradient, and return whether the script changed or zeroed one itself."""
        held = [(t.bit, t.squared_norm) for t in group.members if t.squared_norm]
        changed = self.measure(group.members)
        self.edited |= changed & self.holding
        if cleared := changed & ~self.holding:
            norm = math.sqrt(tensors.add([norm for bit, norm in held if bit & cleared]))
            stack = self.hand_clear_site or ()
            self._recorder.events.append(Clear(self._recorder.step, stack, cleared, norm, True))
            self.unused &= ~cleared
        return bool(changed)

    def accept_versions(self, group: ParameterSet) -> None:
        """Note the new version counters, after a call that left the values as they were."""
        for tracked in group.members:
            tracked.mark = _version_of(_gradient_of(tracked))

    def forget(self, mask: int) -> None:
        self.unused &= ~mask
        self.edited &= ~mask

    def _seem_untouched(self, group: ParameterSet) -> bool:
        """Whether no gradient has a new version, and the smallest still has its norm."""
        if any(_version_of(_gradient_of(t)) != t.mark for t in group.members):
            return False
        holders = [tracked for tracked in group.members if tracked.squared_norm]
        if not holders:
            return True
        smallest = min(holders, key=lambda tracked: tracked.values)
        gradient = _gradient_of(smallest)
        return gradient is not None and tensors.squared_norms([gradient]) == [smallest.squared_norm]


def _gradient_of(tracked: TrackedParameter) -> Tensor | None:
    parameter = tracked.ref()
    return parameter.grad if parameter is not None and parameter.is_leaf else None


def _version_of(gradient: Tensor | None) -> tuple[int, int] | None:
    if gradient is None:
        return None
    return id(gradient), 0 if gradient.is_inference() else gradient._version


def norm_of(group: ParameterSet) -> float:
    return math.sqrt(tensors.add([tracked.squared_norm for tracked in group.members]))
