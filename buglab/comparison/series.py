"""Whether two series of values agree, where one of them may be reported less often."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from buglab.analysis.printed_lines import MASK, Line, last_place
from buglab.comparison.contents import as_number

_DRIFTED = 2e-5  # a tolerance above this is one for weights that have drifted apart
_MOST_WINDOWS = 10  # in one group; more would let means agree by chance
_FIXED_DIGITS = re.compile(r"\.\d+[efg%]|round\(")  # in the source line that prints a number


class Value(NamedTuple):
    text: str
    tolerance: float
    line: Line | None = None
    is_percentage: bool = False


# The first two values that differ. None stands for one that a side lacks.
Clash = tuple[Value | None, Value | None]


class Series:
    """One of the numbers in one kind of line, over the run."""

    def __init__(self, line: Line, index: int) -> None:
        self.line, self.index, self.key = line, index, line.key(index)
        self.by_step: dict[int, list[Value]] = defaultdict(list)

    @property
    def values(self) -> list[Value]:
        return [value for values in self.by_step.values() for value in values]


def series_in(
    lines: Sequence[Line], tolerance_at: Callable[[int], float | None]
) -> dict[str, Series]:
    found: dict[tuple[str, int], Series] = {}
    for line in lines:
        if (tolerance := tolerance_at(line.step)) is not None:
            for index, match in enumerate(line.matches):
                if match.lastgroup:
                    if (line.template, index) not in found:
                        found[line.template, index] = Series(line, index)
                    value = Value(match[0], tolerance, line, line.text.startswith("%", match.end()))
                    found[line.template, index].by_step[line.step].append(value)
    return {series.key: series for series in found.values()}


def column_values(cells: Sequence[str], tolerance: float) -> list[Value]:
    """Give each cell a tolerance. A number near zero is judged by its column's typical size.

    That size counts as at most 1, so that large numbers cannot hide a score that stands among them.
    """
    sizes = [abs(as_number(cell) or 0.0) if "." in cell else 0.0 for cell in cells]
    finite = [size for size in sizes if 0 < size < math.inf]
    typical = min(statistics.median_low(finite or [0.0]), 1.0)
    scales = (typical / size if 0 < size < typical else 1.0 for size in sizes)
    return [Value(cell, tolerance * scale) for cell, scale in zip(cells, scales, strict=True)]


def agree(a: Value, b: Value) -> bool:
    if a.text == b.text:
        return True
    x, y = as_number(a.text), as_number(b.text)
    if x is None or y is None:  # a cell such as "tensor(0.25)"
        old, new = Line(0, a.text), Line(0, b.text)
        pairs = zip(old.numbers, new.numbers, strict=False)
        is_alike = old.words == new.words and old.numbers != new.numbers and MASK in old.words
        return is_alike and all(agree(a._replace(text=m), b._replace(text=n)) for m, n in pairs)
    if not (math.isfinite(x) and math.isfinite(y)):
        return not (math.isfinite(x) or math.isfinite(y))
    units = _unit(a), _unit(b)
    if min(units) >= 1 and a.tolerance <= _DRIFTED:
        return x == y
    if a.is_percentage != b.is_percentage and not math.isclose(x, y, rel_tol=0.5):
        scale = 100 if b.is_percentage else 0.01
        x, units = x * scale, (units[0] * scale, units[1])
    if math.isclose(x, y, rel_tol=max(a.tolerance, 1e-12)):
        return True
    if math.isclose(*units):
        # Once the weights have drifted, the last printed digit may round the other way.
        slack = a.tolerance * abs(x) + 1.01 * units[0]
        return a.tolerance > _DRIFTED and units[0] < 0.1 and abs(x - y) <= slack
    # With fewer digits, the same value is up to half a unit away. But `print` drops zeros, and an
    # accuracy of 0.9 that becomes 0.93 has changed.
    coarse = (a if units[0] > units[1] else b).line
    is_cut = max(units) < 1 and coarse and coarse.site and _FIXED_DIGITS.search(coarse.site.text)
    is_close = abs(x - y) <= 0.51 * sum(units) + a.tolerance * abs(x)
    return is_close and bool(is_cut or max(units) <= max(0.01 * abs(x), 1e-3))


def _unit(value: Value) -> float:
    return last_place(value.text.replace(",", ""))


def first_clash(pairs: Sequence[tuple[Value, Value]]) -> Clash | None:
    """The first pair that differs, unless only a few do, and only in their last digit."""

    def in_last_digit(a: Value, b: Value) -> bool:
        x, y = as_number(a.text), as_number(b.text)
        if x is None or y is None or not a.tolerance:
            return False
        return abs(x - y) / 1.01 <= max(_unit(a), _unit(b)) < 1

    clashes = [(a, b) for a, b in pairs if not agree(a, b)]
    is_rounding = len(clashes) * 10 <= len(pairs) and all(in_last_digit(*c) for c in clashes)
    return None if is_rounding else clashes[0]


def row_clash(old: Sequence[Value], new: Sequence[Value]) -> Clash | None:
    """Compare row by row."""
    rows = list(zip(old, new, strict=False))
    rest = next(itertools.islice(itertools.zip_longest(old, new), len(rows), None), None)
    return first_clash(rows) or rest


def series_clash(old: Sequence[Value], new: Sequence[Value]) -> Clash | None:
    """Compare series where the shorter may be a subsample of the longer, or its window means."""
    if len(old) == len(new) or not (old and new):
        return row_clash(old, new)
    few, many = sorted((old, new), key=len)
    found = _positions(few, many) or positions_of_means(few, many)
    if found and (few is old or agree(old[-1], new[-1]) or not is_due(found, len(old))):
        return None
    return (old[-1], new[-1]) if not agree(old[-1], new[-1]) else row_clash(old, new)


def is_due(reported: Sequence[int], at: int) -> bool:
    """Whether a series reported at these steps should have had another value by step `at`."""
    gaps = [b - a for a, b in itertools.pairwise(reported)]
    if not gaps and reported[0] <= 1:  # one that starts with the run may have any period
        return False
    return reported[-1] + max(gaps, default=reported[0]) <= at


def _positions(few: Sequence[Value], many: Sequence[Value]) -> list[int]:
    rest = enumerate(many, 1)
    found = [next((at for at, each in rest if agree(each, value)), -1) for value in few]
    return found if found[-1] >= 0 else []


def positions_of_means(few: Sequence[Value], many: Sequence[Value]) -> list[int]:
    """If `few` are means over longer windows than `many`, where in `many` each ends. Else empty.

    Windows that do not divide each other are compared in groups that end together, and each of
    `few` must lie in such a group.
    """
    numbers = [as_number(value.text) for value in (*few, *many)]
    if None in numbers or (unit := max(min(map(_unit, side)) for side in (few, many))) > 0.01:
        return []
    means, parts = np.split(np.array(numbers, float), [len(few)])
    if not np.isfinite(means).all():
        return []
    for own in range(1, min(len(few), _MOST_WINDOWS) + 1):
        least = max(own, own * len(many) // (len(few) + 1)) + 1
        for size in range(least, (own * (len(many) + 1) - 1) // len(few) + 1):
            groups = min(len(few) // own, len(many) // size)
            mine = means[: groups * own].reshape(-1, own).mean(axis=1)
            theirs = parts[: groups * size].reshape(-1, size).mean(axis=1)
            is_close = np.allclose(mine, theirs, max(few[-1].tolerance, 1e-6), 1.02 * unit)
            if groups * own == len(few) and math.gcd(own, size) == 1 and is_close:
                return [size * n // own for n in range(1, len(few) + 1)]
    return []
