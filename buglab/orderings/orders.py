"""Enumerate and describe the orders of a step's statements, and cover them with few runs.

Each moved statement reports when it begins. Suppose that a run raises when only its first k have
begun. Every order with the same first k would execute the same lines, so that run stands for them
all. Nothing else is inferred: an order that gets through one step may still fail in a later one.
"""

import itertools
import math
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeAlias

from buglab.trace.model import Trace

Order: TypeAlias = tuple[int, ...]
_UNBOUND = ("NameError", "UnboundLocalError")
_MOST_WAITING = 256  # jobs, each of which holds a copy of the source


def starting_with(prefix: Order, size: int) -> Iterator[Order]:
    """All orders with this prefix. The first one has the other statements as written."""
    rest = [index for index in range(size) if index not in prefix]
    return (prefix + ending for ending in itertools.permutations(rest))


def unmoved(order: Order, anchors: Sequence[int] = ()) -> Order:
    """The longest subsequence that is still in its written order. Ties go to `anchors`."""

    def worth(chain: Order) -> tuple[int, int]:
        return len(chain), sum(index in anchors for index in chain)

    chains: list[Order] = [()]
    for index in order:
        fitting = (chain for chain in chains if not chain or chain[-1] < index)
        chains.append((*max(fitting, key=worth), index))
    return max(chains, key=worth)


def shortest(orders: Iterable[Order]) -> Order:
    """The one with the fewest statements moved, and then the shortest moves."""

    def distance(order: Order) -> tuple[int, int, Order]:
        swaps = sum(a > b for a, b in itertools.combinations(order, 2))
        return -len(unmoved(order)), swaps, order

    return min(orders, key=distance)


def describe_moves(order: Order, names: Sequence[str], anchors: Sequence[int] = ()) -> str:
    """Say how to get this order from the written one, as in "clip moved below step"."""
    kept = unmoved(order, anchors)
    placed, moves = set(kept), []
    for at, index in enumerate(order):
        below = next((other for other in order[at:] if other in kept), index)
        if below < index:
            placed.add(index)
            moves.append(f"{names[index]} moved above {names[below]}")
    # From the bottom, so that statements which land below the same one end up in their order.
    for at, index in reversed(list(enumerate(order))):
        if index not in placed:
            above = next(other for other in reversed(order[:at]) if other in placed)
            moves.append(f"{names[index]} moved below {names[above]}")
    return ", ".join(moves) or "as written"


@dataclass(frozen=True)
class Leaf:
    """An order that was run, standing for all the orders that share its first `prefix` items."""

    order: Order
    prefix: int

    @property
    def size(self) -> int:
        return math.factorial(len(self.order) - self.prefix)

    def __contains__(self, order: Order) -> bool:
        return order[: self.prefix] == self.order[: self.prefix]

    def orders(self) -> Iterator[Order]:
        return starting_with(self.order[: self.prefix], len(self.order))


def proven_prefix(trace: Trace, slots: Sequence[str], repeats: bool) -> int | None:
    """How many statements had begun when the run raised, if the rest cannot have mattered."""
    if trace.outcome.status != "raised" or not (repeats or trace.outcome.error in _UNBOUND):
        return None
    begun = len(trace.witnessed)
    return begun if begun and set(trace.witnessed) == set(slots[:begun]) else None


def search(
    size: int,
    submit: Callable[[Order], Future[Trace]],
    prefix_of: Callable[[Order, Trace], int | None],
) -> Iterator[tuple[Leaf, Trace]]:
    """Run orders until the leaves cover them all. Which job ends first does not matter."""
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
