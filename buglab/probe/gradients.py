"""The state of every tracked gradient, judged by value: `.grad.data` edits leave no other mark."""

import math
from collections.abc import Iterable

from buglab.probe import tensors
from buglab.probe.parameters import Group, Parameters, Tracked
from buglab.probe.recorder import Recorder
from buglab.trace.events import Clear
from buglab.trace.sites import Stack

_CLOSE_LOOKS = 8  # from each place, and again whenever the number of calls has doubled
_ALWAYS = -1


class Gradients:
    def __init__(self, recorder: Recorder, parameters: Parameters) -> None:
        self._recorder, self._parameters = recorder, parameters
        self.holding = 0  # the gradient is there, and not zero
        self.edited = 0  # changed since the last update, by no call that is observed
        self.unused = 0  # no update has had the chance to use it
        self.ever_reached = 0
        self.written = 0  # in the last measurement: a new tensor, a new version or a new norm
        self.hand_clear_site: Stack | None = None
        self._quiet_calls: dict[int, int] = {}  # by place
        self._witnesses: dict[int, Tracked] = {}  # by the set that each stands for

    def measure(self, chosen: Iterable[Tracked]) -> int:
        """Take the norms again, and return the parameters whose norm changed."""
        changed = written = 0
        holding, owners, gradients = self.holding, [], []
        for tracked in chosen:
            parameter = tracked.ref()
            gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
            if gradient is not None:
                owners.append(tracked)
                gradients.append(gradient)
                try:
                    mark = id(gradient), gradient._version
                except RuntimeError:  # an inference tensor has no version
                    mark = id(gradient), 0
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

    def notice_hand_changes(self, group: Group, place: Stack) -> None:
        """Called from `place`, before something reads the gradients or adds to them.

        Reading them all costs as much as a clip, so a place where nothing has ever changed gets
        only a glance on most calls.
        """
        calls = self._quiet_calls.get(id(place), 0)
        if calls != _ALWAYS:
            calls = self._quiet_calls[id(place)] = calls + 1
            if calls > _CLOSE_LOOKS and calls.bit_count() > 1 and self._seem_untouched(group):
                return
        if self.look_closely(group):
            self._quiet_calls[id(place)] = _ALWAYS

    def look_closely(self, group: Group) -> bool:
        """Returns whether the script has changed or wiped a gradient itself."""
        held = [(t.bit, t.squared_norm) for t in group.members if t.squared_norm]
        changed = self.measure(group.members)
        self.edited |= changed & self.holding
        if cleared := changed & ~self.holding:
            norm = math.sqrt(tensors.add([norm for bit, norm in held if bit & cleared]))
            stack = self.hand_clear_site or ()
            self._recorder.events.append(Clear(self._recorder.step, stack, cleared, norm, True))
            self.unused &= ~cleared
        return bool(changed)

    def accept_versions(self, group: Group) -> None:
        """After a call that wrote to the gradients, and left their values as they were."""
        for tracked, mark in zip(group.members, _marks_of(group), strict=True):
            tracked.mark = mark

    def forget(self, mask: int) -> None:
        self.unused &= ~mask
        self.edited &= ~mask

    def _seem_untouched(self, group: Group) -> bool:
        """No gradient has a new version, and the smallest still has its norm."""
        if _marks_of(group) != [tracked.mark for tracked in group.members]:
            return False
        held = group.mask & self.holding
        if not held:
            return True
        if held not in self._witnesses:
            if len(self._witnesses) > 64:
                self._witnesses.clear()
            holders = (tracked for tracked in group.members if tracked.squared_norm)
            self._witnesses[held] = min(holders, key=lambda tracked: tracked.values)
        witness = self._witnesses[held]
        parameter = witness.ref()
        if parameter is None or parameter.grad is None:
            return False
        return tensors.squared_norms([parameter.grad])[0] == witness.squared_norm


def _marks_of(group: Group) -> list[tuple[int, int] | None]:
    marks: list[tuple[int, int] | None] = []
    for tracked in group.members:
        parameter = tracked.ref()
        gradient = parameter.grad if parameter is not None and parameter.is_leaf else None
        try:
            marks.append(None if gradient is None else (id(gradient), gradient._version))
        except RuntimeError:  # an inference tensor has no version
            marks.append((id(gradient), 0))
    return marks


def norm_of(group: Group) -> float:
    return math.sqrt(tensors.add([tracked.squared_norm for tracked in group.members]))
