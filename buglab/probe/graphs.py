"""Which autograd graphs are alive, and which of them a backward pass ran through."""

import collections
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor

from buglab.probe.line_watch import LineWatch
from buglab.probe.recorder import Recorder
from buglab.trace.events import Forward, GraphHeld
from buglab.trace.sites import Stack

_HOLDER_SEARCHES = 2
_LEAST_HELD = 3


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

    def look_for_holder(self) -> None:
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


def leaves_of(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if type(node).__name__ == "AccumulateGrad":
            yield node.variable  # type: ignore[attr-defined]
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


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
