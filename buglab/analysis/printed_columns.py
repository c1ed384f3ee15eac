"""One of the numbers of a line that is printed again and again, and what it could be showing."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from buglab.analysis.printed_lines import Line, last_place
from buglab.trace.sites import Stack

ROUNDING = 1e-5  # relative, of a sum in float32
_MOST_LINES = 50  # of one template


@dataclass
class Column:
    lines: Sequence[Line]
    texts: list[str]

    @cached_property
    def values(self) -> list[float]:
        return list(map(float, self.texts))

    @property
    def stack(self) -> Stack:
        return (self.lines[-1].site,) if self.lines[-1].site else ()

    def shows_at(self, at: int, number: float) -> bool:
        return abs(number - self.values[at]) <= self._slacks[at]

    def shows(self, numbers: Iterable[float]) -> bool:
        pairs = zip(range(len(self.texts)), numbers, strict=True)
        return all(self.shows_at(at, number) for at, number in pairs)

    def chance(self, among: Iterable[int] | None = None) -> float:
        """How likely an unrelated number is to match to all the digits, on all or some lines."""
        chosen = range(len(self.texts)) if among is None else among
        return math.prod(
            self._slacks[at] / abs(self.values[at]) for at in chosen if self.values[at]
        )

    @cached_property
    def _slacks(self) -> list[float]:
        return [last_place(text) / 2 + ROUNDING * abs(float(text)) for text in self.texts]


def columns_of(lines: Sequence[Line]) -> list[Column]:
    """The columns of the first lines of one template."""
    first = lines[:_MOST_LINES]
    numbers = zip(*(line.numbers for line in first), strict=True)
    return [Column(first, [text.replace(",", "") for text in texts]) for texts in numbers]
