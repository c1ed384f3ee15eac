"""Reading a notebook as one script."""

import ast
import json
import re
from dataclasses import dataclass, field

from buglab.errors import UsageError

_MAGIC = re.compile(r"(\s*)(?:[\w.,\s]+=\s*)?[%!]\S|(\s*)(\?[\w.?]+|[\w.]+\?\??)\s*$")
# The cell magics whose body is still Python.
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun")


@dataclass
class Flattened:
    lines: list[str] = field(default_factory=list)
    # For each line: the cell, counting every cell from 1, and the line in it; 0 for the divider.
    origins: list[tuple[int, int]] = field(default_factory=list)
    skipped: list[tuple[int, int]] = field(default_factory=list)

    @property
    def source(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)


def is_notebook(name: str) -> bool:
    return name.lower().endswith(".ipynb")


def flatten(data: bytes, name: str) -> Flattened:
    try:
        cells = [
            (number, "".join(cell["source"]))
            for number, cell in enumerate(json.loads(data.decode("utf-8-sig"))["cells"], 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, TypeError, KeyError):
        raise UsageError(f"{name} is not a notebook in Jupyter's format 4") from None
    result = Flattened()
    for number, source in cells:
        lines = source.replace("\r\n", "\n").split("\n")
        kept = _without_magics(lines)
        result.lines += [f"# %% cell {number}", *kept]
        result.origins += [(number, line) for line in range(len(lines) + 1)]
        result.skipped += [
            (number, line)
            for line, (before, after) in enumerate(zip(lines, kept, strict=True), 1)
            if before != after
        ]
    return result


def _without_magics(lines: list[str]) -> list[str]:
    first = next((line.split()[0] for line in lines if line.strip()), "")
    if first.startswith("%%") and first not in _PYTHON_CELLS:
        return [f"# {line}" if line.strip() else line for line in lines]
    kept = list(lines)
    # Only a line at which Python gives up is a magic: `% n` may continue an expression.
    while (number := _first_error(kept)) is not None and (found := _MAGIC.match(kept[number])):
        indent = found[1] or found[2] or ""
        continued = kept[number].endswith("\\")
        kept[number] = f"{indent}pass  # {kept[number].strip()}"
        while continued and (number := number + 1) < len(kept):
            continued = kept[number].endswith("\\")
            kept[number] = f"# {kept[number]}"
    return kept


def _first_error(lines: list[str]) -> int | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return min(error.lineno or 1, len(lines)) - 1
    except ValueError:
        return None
    return None
