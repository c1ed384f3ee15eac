"""The lines that a run prints or logs, split into words and numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from xxhash import xxh3_64_hexdigest

from buglab.analysis.run import Run
from buglab.trace.events import LoggedScalar, Printed
from buglab.trace.sites import Site, Stack, innermost

_TOKEN = re.compile(
    r"(?P<number>(?:(?<![\w.])[-+])?"
    r"(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
    r"|-?(?:nan|inf|NaN|Infinity)\b)"
    r"|[^\W\d]\w*"
)
TENSORBOARD = "TensorBoard"
MASK = "#"  # stands for a number; templates drop punctuation, so it cannot clash with a real #


@dataclass(frozen=True)
class Line:
    step: int
    text: str
    stack: Stack = ()
    source: str = ""  # where it was logged or written, if it was not printed

    @property
    def site(self) -> Site | None:
        return innermost(self.stack)

    @cached_property
    def matches(self) -> list[re.Match[str]]:
        return list(_TOKEN.finditer(self.text))

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        return tuple(match[0] for match in self.matches)

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The tokens, with the numbers masked."""
        return tuple(MASK if match.lastgroup else match[0] for match in self.matches)

    @cached_property
    def numbers(self) -> tuple[str, ...]:
        return tuple(match[0] for match in self.matches if match.lastgroup)

    @cached_property
    def template(self) -> str:
        """The line with its numbers masked, which is the same each time that it is printed."""
        return f"{self.source}: " * bool(self.source) + " ".join(self.words)

    @cached_property
    def _kind(self) -> str:
        return xxh3_64_hexdigest(self.template.encode(errors="replace"))[:12]

    def key(self, index: int) -> str:
        """An id for the token at this index, shared by all lines with this template."""
        return f"{self._kind}@{index}"

    def label(self, index: int) -> str:
        """The words between this token and the number before it."""
        start = index
        while start and self.words[start - 1] != MASK:
            start -= 1
        return " ".join(self.words[start:index])


def shown_lines(run: Run) -> list[Line]:
    """All that the run printed or logged to TensorBoard, by step."""
    printed = map(as_line, (*run.of(Printed), *run.trace.partial_lines))
    return sorted((*printed, *map(as_line, run.of(LoggedScalar))), key=lambda line: line.step)


def as_line(event: Printed | LoggedScalar) -> Line:
    if isinstance(event, Printed):
        return Line(event.step, event.text.strip(), event.stack)
    # A number in a tag, as in `layer.0/norm`, is part of its name.
    source, text = f"{TENSORBOARD} {event.tag!r}", f"{event.tag} = {event.value:.7g}"
    return Line(event.step, text, event.stack, source)


def by_template(lines: Iterable[Line]) -> dict[str, dict[int, list[Line]]]:
    grouped: dict[str, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        grouped[line.template][line.step].append(line)
    return grouped


def lines_of(run: Run) -> dict[str, dict[int, list[Line]]]:
    """The lines that show a number, by template and then by step."""
    return by_template(line for line in shown_lines(run) if line.numbers)


def last_place(text: str) -> float:
    """The value of one unit in a printed number's last digit: 0.01 for "3.14"."""
    exponent = Decimal(text).as_tuple().exponent
    return 10.0 ** min(exponent, 300) if isinstance(exponent, int) else 0.0


def quoted(line: Line, index: int) -> str:
    return f'"{excerpt(line.text, line.matches[index].start(), 50)}"'


def excerpt(text: str, around: int = 0, most: int = 400) -> str:
    start = max(0, min(around - most // 2, len(text) - most))
    return "…" * bool(start) + text[start : start + most] + "…" * (start + most < len(text))
