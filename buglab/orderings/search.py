"""Covering every order with as few runs as proof allows.

Each moved statement reports when it begins. A run that raised when only its first k had ever begun
executed no line that differs in any other order with the same first k, so it is their run too.
Nothing else is inferred: an order that gets through one step may still fail in a later one.
"""

import math
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from buglab.orderings.orders import Order, starting_with
from buglab.trace.model import Trace

_UNBOUND = ("NameError", "UnboundLocalError")
_MOST_WAITING = 256  # jobs, each of which holds a copy of the source


@dataclass(frozen=True)
class Leaf:
    order: Order
    prefix: int  # the orders that share this many first statements have the same run

    @property
    def size(self) -> int:
        return math.factorial(len(self.order) - self.prefix)

    def __contains__(self, order: Order) -> bool:
        return order[: self.prefix] == self.order[: self.prefix]

    def orders(self) -> Iterator[Order]:
        return starting_with(self.order[: self.prefix], len(self.order))


def proven_prefix(trace: Trace, slots: Sequence[str], repeats: bool) -> int | None:
    """How many first statements decided the run, if that is certain. `slots` are witnesses."""
    if trace.outcome.status != "raised" or not (repeats or trace.outcome.error in _UNBOUND):
        return None
    begun = len(trace.witnessed)
    return begun if begun and set(trace.witnessed) == set(slots[:begun]) else None


def search(
    size: int,
    submit: Callable[[Order], Future[Trace]],
    prefix_of: Callable[[Order, Trace], int | None],
) -> Iterator[tuple[Leaf, Trace]]:
    """The leaves share out all the orders. Which they are never depends on which job ends first."""
    finished: queue.SimpleQueue[tuple[int, Order, Future[Trace]]] = queue.SimpleQueue()
    branches: list[Order] = [()]
    waiting = 0

    def start(branch: Order) -> None:
        order = next(starting_with(branch, size))
        submit(order).add_done_callback(lambda job: finished.put((len(branch), order, job)))

    while branches or waiting:
        while branches and waiting < _MOST_WAITING:
            start(branches.pop())
            waiting += 1
        depth, order, job = finished.get()
        waiting -= 1
        trace = job.result()
        prefix = max(prefix_of(order, trace) or size, depth)
        branches += (
            (*order[:at], other) for at in range(depth, prefix) for other in order[at + 1 :]
        )
        yield Leaf(order, prefix), trace
