"""Following autograd's state: each gradient's norm, and which graphs are alive."""

import collections
import gc
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor

from buglab.probe import tensors
from buglab.probe.frames import LineWatch, reachable
from buglab.probe.parameters import ParameterSet, TrackedParameter
from buglab.probe.readings import Readings
from buglab.probe.recorder import Recorder
from buglab.trace.events import Clear, Forward, GraphHeld
from buglab.trace.sites import Stack

_FULL_READS = 8  # from each call site, and again whenever the number of calls has doubled
_ALWAYS = -1
_HOLDER_SEARCHES = 2
_LEAST_HELD = 3


class GradientTracker:
    """Follows each gradient by its norm, since an edit through `.grad.data` leaves no other sign.

    On a GPU the norms arrive late, and so do all but two of these bitmasks.
    """

    def __init__(self, recorder: Recorder, readings: Readings) -> None:
        self._recorder, self._readings = recorder, readings
        self.holding = 0  # the gradient is there, and not zero
        self.edited = 0  # changed since the last update, by no call that is observed
        self.unused = 0  # no update has had the chance to use it
        self.maybe_unused = 0  # always current: `unused`, and any since zeroed by hand
        self.ever_reached = 0  # always current: the probe waits for a first gradient
        self.written = 0  # in the last measurement: a new tensor, a new version or a new norm
        self._changed = 0  # in the last measurement: a new norm
        self._zeroed: list[float] = []  # the former squared norms of those that it found zeroed
        self.hand_clear_site: Stack | None = None
        self._quiet_calls: dict[int, int] = {}  # by call site

    def measure(self, chosen: Iterable[TrackedParameter]) -> int:
        """Take the norms again. Return the mask of the gradients with a new version."""
        rewritten, owners, gradients, dropped = 0, [], [], []
        for tracked in chosen:
            gradient = tracked.gradient
            if gradient is not None:
                owners.append(tracked)
                gradients.append(gradient)
                mark = _version_of(gradient)
                if mark != tracked.mark:
                    tracked.mark = mark
                    rewritten |= tracked.bit
            elif tracked.mark is not None:
                tracked.mark = None
                dropped.append(tracked)

        def keep(norms: list[float]) -> None:
            changed, holding, zeroed = 0, self.holding, []
            for tracked, norm in zip(owners + dropped, norms + [0.0] * len(dropped), strict=True):
                norm *= tracked.share
                before, tracked.squared_norm = tracked.squared_norm, norm
                if norm != before and (norm == norm or before == before):
                    changed |= tracked.bit
                    if norm:
                        holding |= tracked.bit
                    else:
                        holding &= ~tracked.bit
                        zeroed.append(before)
            self.holding, self.written = holding, rewritten | changed
            self._changed, self._zeroed = changed, zeroed

        self._readings.later(tensors.pending_squared_norms(gradients), keep)
        return rewritten

    def notice_hand_changes(self, group: ParameterSet, site: Stack) -> None:
        """Check whether the script changed gradients itself, before the call at `site` uses them.

        Reading every gradient costs as much as clipping. So where nothing has ever changed, most
        calls check only the version counters and the smallest gradient. That needs its norm at
        once, so an accelerator reads them all instead.
        """
        calls = self._quiet_calls.get(id(site), 0)
        if calls != _ALWAYS and not self._readings.batching:
            calls = self._quiet_calls[id(site)] = calls + 1
            if calls > _FULL_READS and calls.bit_count() > 1 and self._seem_untouched(group):
                return
        self.read_all(group, site)

    def read_all(self, group: ParameterSet, site: Stack | None = None) -> None:
        """Read every gradient, and note those that the script changed or zeroed itself."""
        step, position = self._recorder.step, len(self._recorder.events)

        def note_changes() -> None:
            self.edited |= self._changed & self.holding
            if cleared := self._changed & ~self.holding:
                norm, stack = math.sqrt(tensors.add(self._zeroed)), self.hand_clear_site or ()
                self._readings.insert(position, Clear(step, stack, cleared, norm, True))
                self.unused &= ~cleared
            if self._changed and site is not None:
                self._quiet_calls[id(site)] = _ALWAYS

        self.measure(group.members)
        self._readings.then(note_changes)

    def accept_versions(self, group: ParameterSet) -> None:
        """Note the new version counters, after a call that left the values as they were."""
        for tracked in group.members:
            tracked.mark = _version_of(tracked.gradient)

    def forget(self, mask: int) -> None:
        def forget() -> None:
            self.unused &= ~mask
            self.edited &= ~mask

        self.maybe_unused &= ~mask
        self._readings.then(forget)

    def _seem_untouched(self, group: ParameterSet) -> bool:
        """Whether no gradient has a new version, and the smallest still has its norm."""
        if any(_version_of(t.gradient) != t.mark for t in group.members):
            return False
        holders = [tracked for tracked in group.members if tracked.squared_norm]
        if not holders:
            return True
        smallest = min(holders, key=lambda tracked: tracked.values)
        gradient = smallest.gradient
        if gradient is None:
            return False
        return tensors.squared_norms([gradient])[0] * smallest.share == smallest.squared_norm


def _version_of(gradient: Tensor | None) -> tuple[int, ...] | None:
    if gradient is None:
        return None
    return id(gradient), *tensors.versions(gradient)


def any_gradient(group: ParameterSet) -> bool:
    """Whether there was a gradient at the last measurement, even one of zeros."""
    return any(tracked.mark is not None for tracked in group.members)


def norm_of(group: ParameterSet) -> float:
    return math.sqrt(tensors.add([tracked.squared_norm for tracked in group.members]))


class Consumable(Protocol):
    consumed: bool


def on_backward(outputs: Iterable[Tensor], hook: Callable[[Any], None]) -> bool:
    """Call `hook` when a backward pass reaches the outputs. Return whether any has a graph."""
    found = False
    for output in outputs:
        # An in-place change to a view replaces the view's node, but builds on its base's.
        base = output._base
        node = base.grad_fn if base is not None and base.grad_fn is not None else output.grad_fn
        if node is not None:
            node.register_prehook(hook)
            found = True
    return found


def mark_when_consumed(outputs: Iterable[Tensor], event: Consumable) -> bool:
    def mark(_: Any) -> None:
        event.consumed = True

    return on_backward(outputs, mark)


class _Sentinel:
    """A backward hook that dies with its graph, and so counts the graphs that are alive."""

    __slots__ = ("event", "graphs")

    def __init__(self, event: Forward, graphs: "GraphTracker") -> None:
        self.event, self.graphs = event, graphs
        graphs.alive[event.step] = graphs.alive.get(event.step, 0) + 1

    def __call__(self, _: Any) -> None:
        self.event.backward = self.graphs.passes

    def __del__(self) -> None:
        alive, step = self.graphs.alive, self.event.step
        alive[step] -= 1
        if not alive[step]:
            del alive[step]


class GraphTracker:
    def __init__(self, recorder: Recorder, lines: LineWatch) -> None:
        self._recorder, self._lines = recorder, lines
        self.alive: dict[int, int] = {}  # by the step that built them
        self.passes = 0  # backward passes begun
        self._searches = 0

    @property
    def live(self) -> int:
        return sum(self.alive.values())

    @property
    def kept_steps(self) -> int:
        return len(self.alive) - (self._recorder.step in self.alive)

    def follow(self, outputs: Iterable[Tensor], event: Forward) -> bool:
        return on_backward(outputs, _Sentinel(event, self))

    def find_holder(self) -> None:
        """Find the containers of tensors with graphs, then the line that makes one grow."""
        if self._searches >= _HOLDER_SEARCHES or self.kept_steps < _LEAST_HELD + self._searches:
            return
        self._searches += 1
        holders = [(item, len(item)) for item in gc.get_objects() if _holds_graphs(item)]
        deadline = self._recorder.step + 2

        def check(line: Stack) -> bool:
            grew = any(len(holder) > length and _holds_graphs(holder) for holder, length in holders)
            if grew:
                self._recorder.events.append(GraphHeld(self._recorder.step, line))
            return grew or self._recorder.step > deadline

        if holders:
            self._lines.start(check, lines=5000)


def nodes_below(roots: Iterable[Tensor]) -> Iterator[Any]:
    """Walk the autograd graph that computed these tensors."""
    return reachable(filter(None, (root.grad_fn for root in roots)), inputs_of)


def inputs_of(node: Any) -> list[Any]:
    return [following for following, _ in node.next_functions if following is not None]


def leaves_of(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    return (node.variable for node in nodes_below(roots) if type(node).__name__ == "AccumulateGrad")


def _holds_graphs(item: Any) -> bool:
    if type(item) not in (list, dict, collections.deque) or len(item) < _LEAST_HELD:
        return False
    return _has_graph(next(reversed(item.values() if type(item) is dict else item)), depth=1)


def _has_graph(item: Any, depth: int) -> bool:
    if issubclass(type(item), Tensor):
        return item.grad_fn is not None
    if depth and type(item) in (tuple, list, dict):
        parts = item.values() if type(item) is dict else item
        return len(item) <= 16 and any(_has_graph(part, depth - 1) for part in parts)
    return False
