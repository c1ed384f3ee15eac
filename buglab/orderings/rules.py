"""Derive a few rules, such as "backward before step", that tell valid orders from the rest."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from buglab.orderings.orders import Order


@dataclass(frozen=True)
class Constraint:
    """With two statements, "a before b". With three, "a not between b and c"."""

    statements: tuple[int, ...]

    @property
    def form(self) -> str:
        return "before" if len(self.statements) == 2 else "not between"

    def holds(self, positions: Sequence[float]) -> bool:
        a, b = positions[self.statements[0]], positions[self.statements[1]]
        if len(self.statements) == 2:
            return a < b
        return (a < b) == (a < positions[self.statements[2]])

    def text(self, names: Sequence[str]) -> str:
        first, *others = (names[index] for index in self.statements)
        return f"{first} {self.form} {' and '.join(others)}"


def positions_in(order: Order, fixed: Sequence[int] = ()) -> list[float]:
    """The position of each moving statement, then of each fixed one.

    `fixed` gives, for each fixed statement, how many moving ones are above it.
    """
    # Fixed neighbours keep their own order.
    stays = (above - 1 / (2 + index) for index, above in enumerate(fixed))
    return [*sorted(range(len(order)), key=order.__getitem__), *stays]


def derive(
    orders: Sequence[Order], valid: Collection[Order], fixed: Sequence[int] = ()
) -> list[Constraint]:
    """Find rules that every valid order obeys, and that exclude as many others as possible.

    No rule is redundant. One names a fixed statement only where the others do not suffice.
    """
    size = len(orders[0])
    good = [positions_in(order, fixed) for order in valid]
    bad = [positions_in(order, fixed) for order in orders if order not in valid]
    kept = [rule for rule in _candidates(size + len(fixed)) if all(map(rule.holds, good))]
    among_moved = [rule for rule in kept if max(rule.statements) < size]

    # Bit i stands for `bad[i]`.
    excludes: dict[Constraint, int] = {}

    def excluded(rules: Iterable[Constraint]) -> int:
        for rule in (rules := list(rules)):
            if rule not in excludes:
                bits = "".join("0" if rule.holds(positions) else "1" for positions in bad)
                excludes[rule] = int(bits or "0", 2)
        return reduce(or_, (excludes[rule] for rule in rules), 0)

    chosen = _direct([rule for rule in among_moved if rule.form == "before"])
    for pool in (among_moved, kept):
        while (done := excluded(chosen)).bit_count() < len(bad):
            # Break ties by the simpler form, and then by the more general rule.
            gains = {
                rule: (gain, rule.form == "before", excludes[rule].bit_count())
                for rule in pool
                if (gain := (excluded([rule]) & ~done).bit_count())
            }
            if not gains:
                break
            chosen.append(max(gains, key=gains.__getitem__))
    for rule in chosen[::-1]:
        if excluded(other for other in chosen if other != rule) == excluded(chosen):
            chosen.remove(rule)
    return chosen


def broken(
    rules: Iterable[Constraint], order: Order, fixed: Sequence[int] = ()
) -> list[Constraint]:
    positions = positions_in(order, fixed)
    return [rule for rule in rules if not rule.holds(positions)]


def _candidates(size: int) -> Iterator[Constraint]:
    yield from map(Constraint, itertools.permutations(range(size), 2))
    yield from (Constraint(s) for s in itertools.permutations(range(size), 3) if s[1] < s[2])


def _direct(rules: list[Constraint]) -> list[Constraint]:
    """Without "a before c", where "a before b" and "b before c" say so already."""
    pairs = {rule.statements for rule in rules}
    implied = {(a, d) for a, b in pairs for c, d in pairs if b == c}
    return [rule for rule in rules if rule.statements not in implied]
