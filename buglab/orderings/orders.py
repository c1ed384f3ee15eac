"""Orders of n things, and how far each lies from the order as written."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

Order: TypeAlias = tuple[int, ...]


def starting_with(prefix: Order, size: int) -> Iterator[Order]:
    """The first keeps the rest in the order as written."""
    rest = [index for index in range(size) if index not in prefix]
    return (prefix + ending for ending in itertools.permutations(rest))


def unmoved(order: Order, anchors: Sequence[int] = ()) -> Order:
    """The most statements that are still in their written order. Ties go to `anchors`."""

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
    """Say how to get this order. Each move names a statement that it really passes."""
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
