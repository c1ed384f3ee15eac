"""Places in the user's code."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Site:
    """The expression that a frame was evaluating."""

    file: str  # relative to the project root, with forward slashes
    line: int
    column: int = 0  # in UTF-8 bytes, as Python counts
    function: str = ""
    text: str = ""  # the source line, so that a stored trace can be read without its script
    # In a notebook, `line` counts through all code cells, and these two are for people.
    cell: int | None = None
    cell_line: int | None = None

    @property
    def shown_line(self) -> int:
        return self.cell_line or self.line

    @property
    def place(self) -> str:
        if self.cell is None:
            return f"{self.file}:{self.line}"
        return f"{self.file}:cell {self.cell}:{self.cell_line}"


# The user's frames only, outermost first. Empty where none was running.
Stack: TypeAlias = tuple[Site, ...]


def innermost(stack: Stack) -> Site | None:
    return stack[-1] if stack else None
