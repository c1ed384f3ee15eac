"""Numbers that the two runs print, log, write to text files, or return.

Lines are matched by their text with the numbers masked, also where one has gained a field at its
end. One that only one side has is no difference.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from buglab.analysis.compare.closeness import SAME_WEIGHTS, Tolerance, gap
from buglab.analysis.compare.difference import Cause, Difference
from buglab.analysis.printed_lines import MASK, Line, last_place, lines_of
from buglab.analysis.run import Run
from buglab.trace.model import RETURNED

_ByStep = dict[int, list[Line]]
_Lines = dict[str, _ByStep]
_SETTING = re.compile(r"([A-Za-z][\w-]*)[= ]([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)")
# A second run's clock is a thousand times as fast. This lies midway to 1, on a log scale.
_CLOCK_RATIO = 30


def printed_difference(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> Difference | None:
    differing = differing_numbers(old, new, tolerance_at, noisy)
    return line_difference(*differing[0][:2]) if differing else None


def line_difference(a: Line, b: Line) -> Difference:
    return Difference(a.step, Cause.PRINTED, _kind_of(b), a.text, b.text, a.site, b.site)


def differing_numbers(
    old: Run, new: Run, tolerance_at: Tolerance, noisy: Collection[str]
) -> list[tuple[Line, Line, int]]:
    """For each column of each kind of line, the first two lines that differ in it, by step."""
    differing: list[tuple[Line, Line, int]] = []
    before, after = lines_of(old), lines_of(new)
    matched = _matched(before, after, noisy)
    noisy = set(noisy)
    for template, other in _lengthened(before, after):
        matched[template] = _shared_fields(before[template], after[other])
        noisy |= {template + key[len(other) :] for key in noisy if key.startswith(f"{other}@")}
    settings = ChangedSettings(old, new)
    for template, pairs in matched.items():
        pairs = [pair for pair in pairs if tolerance_at(pair[0].step) is not None]
        for column in range(len(pairs[0][0].numbers) if pairs else 0):
            if f"{template}@{column}" not in noisy:
                label = template.split(MASK)[column]
                differing += [
                    (a, b, column)
                    for a, b in _differing(pairs, column, tolerance_at)
                    if not settings.explain(label, _value(a, column), _value(b, column))
                ][:1]
    return sorted(differing, key=lambda each: each[0].step)


class ChangedSettings:
    """The numbers that the two runs were given on their command lines, where those differ."""

    def __init__(self, old: Run, new: Run) -> None:
        before, after = (_settings(run.trace.setup.args) for run in (old, new))
        self._old, self._new = before - after, after - before

    def explain(self, label: str, old: float, new: float) -> bool:
        """Whether a number only repeats such an argument: it has that name and that value."""
        return any(
            value == shown and _words(label).endswith(name)
            for settings, shown in ((self._old, old), (self._new, new))
            for name, value in settings
        )


def _settings(args: Sequence[str]) -> set[tuple[str, float]]:
    return {(_words(name), float(value)) for name, value in _SETTING.findall(" ".join(args))}


def _words(text: str) -> str:
    return "".join(f" {word}" for word in re.findall(r"[a-z\d]+", text.lower()))


def _value(line: Line, column: int) -> float:
    return float(line.numbers[column].replace(",", ""))


def _kind_of(line: Line) -> str:
    if line.is_logged:
        return "a scalar logged to TensorBoard"
    if line.file == RETURNED:
        return "what the function returns"
    return f"a line of {line.file}" if line.file else "the line"


def lines_only_in(old: Run, new: Run) -> list[Line]:
    """A line of each kind that `old` has and `new` lacks, if it has a fraction, as metrics do."""
    before, after = lines_of(old), lines_of(new, early=True)
    known = {*after, *(template for template, _ in _lengthened(before, after))}
    last = (max(by_step.items())[1][-1] for each, by_step in before.items() if each not in known)
    return [line for line in last if any("." in number for number in line.numbers)]


def unsteady_lines(run: Run, rerun: Run, noisy: Collection[str]) -> list[Line]:
    """A line of each kind with a number that varies by itself, and not as a timing would.

    `rerun` had the fast clock, under which a duration or a rate changes many times over.
    """
    found = {}
    for template, pairs in _matched(lines_of(run), lines_of(rerun), ()).items():
        for column in range(len(pairs[0][0].numbers) if pairs else 0):
            values = (sorted(abs(_value(line, column)) for line in pair) for pair in pairs)
            varying = [(low, high) for low, high in values if low < high]
            is_timing = any(high > _CLOCK_RATIO * low for low, high in varying)
            if varying and not is_timing and f"{template}@{column}" in noisy:
                found[template] = pairs[-1][0]
    return list(found.values())


def noisy_numbers(run: Run, rerun: Run) -> set[str]:
    first, again = lines_of(run), lines_of(rerun)
    noisy = {
        f"{template}@{column}"
        for template, pairs in _matched(first, again, ()).items()
        for a, b in pairs
        for column, (x, y) in enumerate(zip(a.numbers, b.numbers, strict=True))
        if x != y
    }
    # A slower clock can change the words too: "2.1s" becomes "35m", and "it/s" becomes "s/it".
    for template, by_step in first.items():
        if template not in again:
            columns = len(next(iter(by_step.values()))[0].numbers)
            noisy |= {f"{template}@{column}" for column in range(columns)}
    return noisy


def _lengthened(before: _Lines, after: _Lines) -> Iterator[tuple[str, str]]:
    """Labelled lines that only one side has, where one is how the other begins."""
    gone, come = (
        [each for each in mine if each not in theirs and each.count(MASK) > 1][:100]
        for mine, theirs in ((before, after), (after, before))
    )
    related = [(a, b) for a in gone for b in come if a.startswith(b) or b.startswith(a)]
    for a, b in related:
        alone = sum(a == x or b == y for x, y in related) == 1
        if alone and any(character.isalpha() for character in min(a, b)):
            yield a, b


def _shared_fields(old: _ByStep, new: _ByStep) -> list[tuple[Line, Line]]:
    return [
        (dataclasses.replace(a, numbers=a.numbers[: len(b.numbers)]), b)
        for step, lines in old.items()
        if len(lines) == len(new.get(step, ()))
        for a, b in zip(lines, new[step], strict=True)
    ]


def _matched(
    before: _Lines, after: _Lines, noisy: Collection[str]
) -> dict[str, list[tuple[Line, Line]]]:
    matched: dict[str, list[tuple[Line, Line]]] = defaultdict(list)
    for template, by_step in before.items():
        for step, a in by_step.items():
            b = after[template][step] if template in after else []
            few, many = sorted((a, b), key=len)
            if sorted(line.numbers for line in a) == sorted(line.numbers for line in b):
                matched[template] += zip(a, a, strict=True)  # perhaps in another order
            elif len(a) == len(b) or not _is_among(few, many, template, noisy):
                matched[template] += zip(a, b, strict=False)
    return matched


def _is_among(few: list[Line], many: list[Line], template: str, noisy: Collection[str]) -> bool:
    def steady(line: Line) -> tuple[str, ...]:
        return tuple(n for i, n in enumerate(line.numbers) if f"{template}@{i}" not in noisy)

    return set(map(steady, few)) <= set(map(steady, many))


def _counts_up(lines: list[Line], column: int) -> bool:
    """A counter falls only to start again, where a count of right answers wanders."""
    values = [int(line.numbers[column].replace(",", "")) for line in lines]
    if len({value - line.step for value, line in zip(values, lines, strict=True)}) == 1:
        return True
    rises = {b - a for a, b in itertools.pairwise(values) if b > a}
    return len(rises) <= 2 and (bool(rises) or values[0] <= 1)


def _differing(
    pairs: list[tuple[Line, Line]], column: int, tolerance_at: Tolerance
) -> list[tuple[Line, Line]]:
    differing, last_digit_only, offsets = [], True, set()
    for a, b in pairs:
        texts = [line.numbers[column].replace(",", "") for line in (a, b)]
        x, y = map(float, texts)
        offsets.add(y - x if all(text.isdigit() for text in texts) else None)
        tolerance = tolerance_at(a.step) or 0.0
        if gap(x, y) <= tolerance:
            continue
        units = [last_place(text) for text in texts]
        # Printed with fewer digits, the same value is up to half a unit away.
        if units[0] != units[1] and abs(x - y) <= 0.51 * (units[0] + units[1]):
            # But `print` drops zeros: an accuracy of 0.9 that becomes 0.93 has changed.
            is_reworded = a.site and b.site and a.site.text.strip() != b.site.text.strip()
            if is_reworded or max(units) <= 0.01 * max(abs(x), abs(y)):
                continue
        # Where the weights have drifted, any number may fall on the other side of its last digit.
        slack = tolerance * abs(x) + 1.01 * units[0]
        if tolerance > SAME_WEIGHTS and units[0] == units[1] < 0.1 and abs(x - y) <= slack:
            continue
        differing.append((a, b))
        last_digit_only &= bool(tolerance) and max(units) < 1 and abs(x - y) <= 1.01 * max(units)
    if len(pairs) > 1 and offsets in ({1}, {-1}) and _counts_up([a for a, _ in pairs], column):
        return []  # a counter that now starts elsewhere
    # A sum in another order now and then rounds the other way.
    return [] if last_digit_only and len(differing) * 10 <= len(pairs) else differing
