"""Reads a notebook as one script."""

import itertools
import json
import re
import tokenize
from dataclasses import dataclass, field

from buglab.errors import UsageError

_MAGIC = re.compile(r"\s*(?:(?:[\w.,\s]+=\s*)?[%!]|(?:\?\??[\w.*]+|[\w.*]+\?\??)\s*$)")
# `%time train()` is where some notebooks do their training.
_TIMED = re.compile(r"(\s*(?:[\w.,\s]+=\s*)?)%time\s+(?=[^-\s])")
_FUTURE = re.compile(r"from __future__ import [\w, ]+(#.*)?$")
_WRITE_FILE = re.compile(r"\s*%%(?:writefile|file)\s+(?P<append>(?:-a|--append)\s+)?(?P<name>\S.*)")
# The cell magics whose body is still Python.
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun")


@dataclass
class Flattened:
    """The code cells of a notebook as the lines of one script, with IPython's magics disabled."""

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
        lines = re.split(r"\r\n?|\n", source)
        writing = _as_file_writing(lines)
        kept = writing or _without_magics(lines)
        result.lines += [f"# %% cell {number}", *kept]
        result.origins += [(number, line) for line in range(len(lines) + 1)]
        result.skipped += [
            (number, line)
            for line, (before, after) in enumerate(zip(lines, kept, strict=True), 1)
            if before != after and not writing and not _TIMED.match(before)
        ]
    _move_future_imports(result.lines)
    return result


def _move_future_imports(lines: list[str]) -> None:
    """Any cell may start with one, but a script may have them only at its top."""
    code = [number for number, line in enumerate(lines) if line.strip()[:1] not in ("", "#")]
    for number in itertools.dropwhile(lambda n: _FUTURE.match(lines[n]), code):
        if _FUTURE.match(lines[number]) and _starts_statement(lines[:number]):
            if "annotations" in lines[number]:  # the others have long been in force
                lines[0] = f"from __future__ import annotations  {lines[0][lines[0].find('#') :]}"
            lines[number] = f"pass  # {lines[number]}"


def _as_file_writing(lines: list[str]) -> list[str] | None:
    """Python that does what a `%%writefile` cell does, on as many lines. None for other cells."""
    start = next((number for number, line in enumerate(lines) if line.strip()), 0)
    if (magic := _WRITE_FILE.fullmatch(lines[start])) is None:
        return None
    name, mode = magic["name"].strip().strip("'\""), "a" if magic["append"] else "w"
    body = "\n".join(lines[start + 1 :]).removesuffix("\n") + "\n"
    file = f"__import__('pathlib').Path({name!r}).expanduser().open({mode!r}, encoding='utf-8')"
    # The import system caches each folder's listing, and the file is usually imported next.
    refresh = "__import__('importlib').invalidate_caches()"
    statement = f"with {file} as _written: _written.write({body!a}); {refresh}"
    return [*lines[:start], statement, *(f"# {line}" for line in lines[start + 1 :])]


def _without_magics(lines: list[str]) -> list[str]:
    first = next((line.split()[0] for line in lines if line.strip()), "")
    if first.startswith("%%") and first not in _PYTHON_CELLS:
        return [f"# {line}" if line.strip() else line for line in lines]
    kept: list[str] = []
    is_continued = False
    for line in lines:
        if is_continued:
            kept.append(f"# {line}")
        # Anywhere else, `% n` continues an expression or is part of a string.
        elif not _MAGIC.match(line) or not _starts_statement(kept):
            kept.append(line)
            continue
        elif timed := _TIMED.match(line):
            kept.append(timed[1] + line[timed.end() :])
            continue
        else:
            kept.append(f"{line.removesuffix(line.lstrip())}pass  # {line.strip()}")
        is_continued = line.endswith("\\")
    return kept


def _starts_statement(lines_before: list[str]) -> bool:
    try:
        for _ in tokenize.generate_tokens((f"{line}\n" for line in lines_before).__next__):
            pass
    except (tokenize.TokenError, SyntaxError):
        return False
    return True
