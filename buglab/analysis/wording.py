"""Format numbers, source lines and sets of parameters for messages."""

from collections.abc import Iterable, Sequence

from buglab.trace.events import Params
from buglab.trace.model import Trace
from buglab.trace.sites import Stack


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some_of(names: Iterable[str], most: int = 5) -> str:
    """List the first few distinct names, and count the rest."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - most:,} more" if distinct[most:] else ""
    return ", ".join(distinct[:most]) + rest


def ranks_named(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def ranks_among(ranks: Sequence[int], world_size: int) -> str:
    if len(ranks) < world_size:
        return f"{ranks_named(ranks)} of {world_size}"
    return "both ranks" if world_size == 2 else f"all {world_size} ranks"


def extent(steps: int, evaluations: int) -> str:
    return f"{count(steps, 'update')} and {count(evaluations, 'evaluation')}"


def figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:.{digits}g}"


def told_apart(old: float | None, new: float | None) -> tuple[str, str]:
    """Format two numbers with as many digits as it takes to show that they differ."""
    for digits in range(4, 18):
        if figure(old, digits) != figure(new, digits):
            return figure(old, digits), figure(new, digits)
    return figure(old, 4), figure(new, 4)


def size_in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


def line_of(stack: Stack, beside: Stack = ()) -> str:
    """Name a stack's innermost line, leaving out the file if `beside` is in the same one."""
    if not stack:
        return "a line inside a library"
    site = stack[-1]
    if site.cell is not None:
        return f"cell {site.cell} line {site.cell_line}"
    return f"line {site.line}" if beside and beside[-1].file == site.file else site.place


def example_in(trace: Trace, params: Params) -> str | None:
    """The name of one of these parameters."""
    return next((each.example for each in trace.cohorts_in(params) if each.example), None)


def parameters(trace: Trace, params: Params) -> str:
    cohorts = trace.cohorts_in(params)
    tensors = count(sum(cohort.tensors for cohort in cohorts), "parameter")
    values = count(sum(cohort.values for cohort in cohorts), "value")
    example = example_in(trace, params)
    return f"{tensors} ({values}, such as {example})" if example else f"{tensors} ({values})"
