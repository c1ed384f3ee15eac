"""Converts the bytes of a script or notebook to editable Python text, and back."""

import ast
import codecs
import io
import itertools
import json
import re
import tokenize
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from buglab.errors import UsageError

_MAGIC = re.compile(r"\s*(?:(?:[\w.,\s]+=\s*)?[%!]|(?:\?\??[\w.*]+|[\w.*]+\?\??)\s*$)")
# `%time train()` is where some notebooks do their training.
_TIMED = re.compile(r"(\s*(?:[\w.,\s]+=\s*)?)%time\s+(?=[^-\s])")
_FUTURE = re.compile(r"from __future__ import [\w, ]+(#.*)?$")
_WRITE_FILE = re.compile(r"\s*%%(?:writefile|file)\s+(?P<append>(?:-a|--append)\s+)?(?P<name>\S.*)")
# The cell magics whose body is still Python.
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun")
# While a notebook is edited as one script, these comments stand in for its cells and magics.
_DIVIDER = re.compile(r"\s*# %% buglab:cell:(\d+)$")
_MAGIC_MARKER = re.compile(r"(\s*)(?:pass  )?# buglab:magic:(\d+)$")
_decode = json.JSONDecoder().raw_decode
_MOST_COPIES = 50
_BETWEEN = re.compile(r"[\s,:]*")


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


@dataclass(frozen=True)
class Written:
    """A file after an edit."""

    data: bytes
    text: str  # the Python that runs; for a notebook, its cells as one script
    witnesses: tuple[int, ...] = ()  # the lines of `text` that show whether the edit ran


def lines_of(text: str) -> list[str]:
    """Split where Python does: `str.splitlines` also splits at form feeds and the like."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def match_lines(old: Sequence[str], new: Sequence[str]) -> "SequenceMatcher[str]":
    """Pair the lines of two versions of a file, in time that is linear in their length."""
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    # Very common lines make difflib quadratic, so a match may span them but not start at one.
    index: dict[str, list[int]] = vars(matcher)["b2j"]
    for line in [line for line, copies in index.items() if len(copies) > _MOST_COPIES]:
        del index[line]
    return matcher


class ScriptFormat:
    def __init__(self, data: bytes) -> None:
        start = io.BytesIO(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        self._encoding, _ = tokenize.detect_encoding(start.readline)
        self.text = self.editable = data.decode(self._encoding)

    def cell_of(self, line: int) -> tuple[int | None, int | None]:
        return None, None

    def write(self, edited: str, witnesses: Iterable[int]) -> Written:
        return Written(edited.encode(self._encoding), edited, tuple(witnesses))


class NotebookFormat:
    def __init__(self, data: bytes, name: str) -> None:
        self._data, self._name = data, name
        flattened = flatten(data, name)
        self.text, self._origins = flattened.source, flattened.origins
        cells = json.loads(data.decode("utf-8-sig"))["cells"]
        self._cells = {
            number: re.split(r"\r\n?|\n", "".join(cells[number - 1]["source"]))
            for number, line in self._origins
            if not line
        }
        skipped, lines = set(flattened.skipped), []
        for index, (text, origin) in enumerate(zip(flattened.lines, self._origins, strict=True)):
            if not origin[1]:
                text = f"# %% buglab:cell:{origin[0]}"
            elif origin in skipped:
                text = f"{text.partition('#')[0]}# buglab:magic:{index}"
            lines.append(f"{text}\n")
        self.editable, self._lines = "".join(lines), lines

    def cell_of(self, line: int) -> tuple[int | None, int | None]:
        return self._origins[line - 1]

    def write(self, edited: str, witnesses: Iterable[int]) -> Written:
        cells: dict[int, list[str]] = {}
        origins, number = [], 0
        for line in edited.split("\n")[:-1]:
            if divider := _DIVIDER.match(line):
                cells[number := int(divider[1])] = []
            else:
                cells[number].append(line)
            origins.append((number, len(cells[number])))
        cells = {cell: self._with_magics(cell, lines) for cell, lines in cells.items()}
        changed = {cell: lines for cell, lines in cells.items() if lines != self._cells[cell]}
        data = _with_sources(self._data, changed)
        result = flatten(data, self._name)
        found = (result.origins.index(origins[line - 1]) + 1 for line in witnesses)
        return Written(data, result.source, tuple(found))

    def _with_magics(self, cell: int, edited: list[str]) -> list[str]:
        """Restore the cell's own text on each line whose code the edit did not change."""
        original, lines = self._cells[cell], list(map(self._with_magic, edited))
        start = self._origins.index((cell, 1))
        old = [line.strip() for line in self._lines[start : start + len(original)]]
        new = [line.strip() for line in edited]
        for a, b, size in match_lines(old, new).get_matching_blocks():
            for was, now in zip(original[a : a + size], range(b, b + size), strict=True):
                if was.strip() != lines[now].strip():  # `%time f()` runs as `f()`
                    lines[now] = lines[now].removesuffix(lines[now].lstrip()) + was.lstrip()
        return lines

    def _with_magic(self, line: str) -> str:
        if not (magic := _MAGIC_MARKER.match(line)):
            return line
        cell, number = self._origins[int(magic[2])]
        original = self._cells[cell][number - 1]
        return magic[1] + original.lstrip() if line.lstrip().startswith("pass") else original


def format_of(name: str, data: bytes) -> ScriptFormat | NotebookFormat:
    return NotebookFormat(data, name) if is_notebook(name) else ScriptFormat(data)


def _with_sources(data: bytes, sources: Mapping[int, Sequence[str]]) -> bytes:
    """Replace the source of some cells, numbered from 1, and leave all other bytes as they are."""
    text = data.decode("utf-8-sig")
    cells = list(_items(text, _member(text, text.index("{"), "cells")[0]))
    for number in sorted(sources, reverse=True):
        start, end = _member(text, cells[number - 1][0], "source")
        text = text[:start] + _source_json(text[start:end], sources[number]) + text[end:]
    return text.encode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8")


def _items(text: str, opening: int) -> Iterator[tuple[int, int]]:
    """The start and end of each value of a JSON array, or of each key and value of an object."""
    end = opening + 1
    while (gap := _BETWEEN.match(text, end)) and text[gap.end()] not in "]}":
        _, end = _decode(text, gap.end())
        yield gap.end(), end


def _member(text: str, opening: int, key: str) -> tuple[int, int]:
    items = list(_items(text, opening))
    pairs = zip(items[::2], items[1::2], strict=True)
    return {json.loads(text[slice(*name)]): value for name, value in pairs}[key]


def _source_json(old: str, lines: Sequence[str]) -> str:
    """A cell's new source as JSON, in the same layout and escaping as its `old` JSON."""
    value = json.loads(old)
    ending = "\r\n" if "\r\n" in "".join(value) else "\n"
    if isinstance(value, str):
        return json.dumps(ending.join(lines), ensure_ascii=old.isascii())
    spans = list(_items(old, 0)) or [(1, 1)]
    spelling = {line: old[slice(*span)] for line, span in zip(value, spans, strict=False)}
    before, after = old[: spans[0][0]], old[spans[-1][1] :]
    between = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{before[1:]}"
    ended = [*(line + ending for line in lines[:-1]), *filter(None, lines[-1:])]
    spelt = (spelling.get(line) or json.dumps(line, ensure_ascii=old.isascii()) for line in ended)
    return before + between.join(spelt) + after if ended else "[]"


def parse(source: str) -> ast.Module:
    """As `ast.parse`, without the warnings that the user's code may raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
