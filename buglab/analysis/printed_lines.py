"""The numbers that a run prints, logs, writes to text files or returns, by the text around them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from buglab.analysis.run import Run
from buglab.trace.events import LoggedScalar, Printed
from buglab.trace.sites import Site, innermost

_NO_METRIC = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:[T _]\d\d[:-]\d\d[:-]\d\d(?:[.,]\d+)?)?"  # a date
    # tqdm's speed. A second run cannot show that it varies if a cache spares that run the work.
    r"|(?<=[\[<])\d+:\d\d(?::\d\d)?, +[\d.]+ ?\w+/\w+"
    r"|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?(?![\d.])"  # a time or a duration
    r"|0x[0-9a-f]+|\.py:\d+"  # an address, a line number
    r"|(?<![\w.])(?:/[^\s/]+){2,}"  # an absolute path
)
_NUMBER = re.compile(
    r"(?<![\w.])(?:[-+]?(?:\d{1,3}(?:,\d{3})+(?![\d.])|\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
    r"|-?(?:nan|inf|NaN|Infinity)\b)"
)
# What stands for a number in a template, and in a table's header. Both are line breaks, which no
# template keeps from the script's own text, so nothing that is printed can be taken for a mask.
MASK, _HEADER_MASK = "\n", "\r"


@dataclass(frozen=True)
class Line:
    step: int
    text: str
    numbers: tuple[str, ...]
    site: Site | None
    file: str = ""  # that it was written to
    is_logged: bool = False  # to TensorBoard


def lines_of(run: Run, *, early: bool = False) -> dict[str, dict[int, list[Line]]]:
    """Group the output lines by template (the text with its numbers masked), then by step.

    What a file held before the model first ran is no result of it. `early` includes that too.
    """
    lines: dict[str, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for heading, file, step, text, site in _texts(run, early):
        masked = _NO_METRIC.sub("~", text)
        if numbers := tuple(_NUMBER.findall(masked)):
            between = (" ".join(words.split()) for words in _NUMBER.split(masked))
            template = heading + f" {MASK} ".join(between).strip(" ")
            lines[template][step].append(Line(step, text.strip(), numbers, site, file))
    for scalar in run.of(LoggedScalar):
        tag, number = " ".join(scalar.tag.split()), f"{scalar.value:.8e}"
        text, site = f"{tag} = {scalar.value:.7g}", innermost(scalar.stack)
        line = Line(scalar.step, text, (number,), site, is_logged=True)
        lines[f"TensorBoard: {tag} {MASK}"][scalar.step].append(line)
    return lines


def _texts(run: Run, early: bool) -> Iterator[tuple[str, str, int, str, Site | None]]:
    for event in run.of(Printed):
        yield "", "", event.step, event.text, innermost(event.stack)
    if run.ran_to_its_end:  # otherwise a file holds only what happened to be flushed
        for name, contents in run.trace.files.items():
            rows = contents.splitlines()
            # A row of a table means nothing without its header.
            heading = _NUMBER.sub(_HEADER_MASK, rows[0]) if rows and name.endswith("sv") else "file"
            for row in rows[0 if early else run.trace.early_lines.get(name, 0) :]:
                yield f"{heading}: ", name, run.trace.steps, row.replace(",", ", ")[:2000], None


def last_place(text: str) -> float:
    """The value of one unit in a printed number's last digit: 0.01 for "3.14"."""
    exponent = Decimal(text).as_tuple().exponent
    return 10.0 ** min(exponent, 300) if isinstance(exponent, int) else 0.0
