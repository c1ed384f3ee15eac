"""Markdown tables."""

from collections.abc import Sequence

RATIO_COLUMNS = ("what", "against", "ratio", "target", "met")


def table(title: str, method: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows)]
    return "\n".join([f"## {title}", "", *lines, "", f"Method: {method}"])


def at_most(ratio: float, target: float) -> list[str]:
    return [f"{ratio:.3f}x", f"at most {target:g}x", yes_or_no(ratio <= target)]


def without_target(ratio: float) -> list[str]:
    return [f"{ratio:.3f}x", "none", ""]


def yes_or_no(met: bool) -> str:
    return "yes" if met else "**no**"


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"
