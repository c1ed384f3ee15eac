"""Compares two versions of a file line by line, and writes the result as a unified diff."""

import ast
import io
import itertools
import json
import os
import re
import tokenize
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from buglab.source.formats import format_of, is_notebook, lines_of, match_lines, parse

_SIMILAR = 0.6  # difflib's own cutoff for a close match
_MOST_PAIRS = 2_500  # the most pairs of lines to compare for similarity in one replacement


class Text:
    """Any text file, by line number. Raises ValueError for a binary file."""

    def __init__(self, name: str, data: bytes) -> None:
        if b"\0" in data:
            raise ValueError(f"{name} is not text")
        self._read(name, data.decode(errors="surrogateescape"))

    def _read(self, name: str, source: str) -> None:
        self.name, self.lines = name, lines_of(source)
        self.text = {n: line.rstrip() for n, line in enumerate(self.lines, 1)}
        self.code = {n: line for n, line in self.text.items() if line}  # what can change a run

    def cell_of(self, line: int) -> tuple[int | None, int | None]:
        return None, None

    def encode(self, source: str) -> bytes:
        """A file of the same kind that holds `source`."""
        return source.encode(errors="surrogateescape")


class Version(Text):
    """A script or notebook. Raises SyntaxError or ValueError for a file that is neither."""

    def __init__(self, name: str, data: bytes) -> None:
        self.format = format_of(name, data)
        self._whole = "" if is_notebook(name) else file_digest(data)  # outputs may change freely
        self._read(name, self.format.text)
        source = "".join(f"{line}\n" for line in self.text.values())
        self.tree = parse(source)
        # For each line of code, the first line of its innermost statement.
        self.statements = _statements(self.tree)
        self._functions = {
            node.lineno: node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        code = dict(self.text)
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                line, column = token.start
                code[line] = code[line][:column].rstrip()
        # Without comments, docstrings and blank lines, none of which can change a run.
        self.code = {n: line for n, line in code.items() if line and n in self.statements}

    def cell_of(self, line: int) -> tuple[int | None, int | None]:
        return self.format.cell_of(line)

    def encode(self, source: str) -> bytes:
        if is_notebook(self.name):
            return json.dumps({"cells": [{"cell_type": "code", "source": source}]}).encode()
        return self.format.write(source, ()).data

    @cached_property
    def bindings(self) -> list[tuple[int, str]]:
        """Each name or attribute that the code assigns, defines or imports, with its line."""
        found = []
        for node in ast.walk(self.tree):
            match node:
                case (
                    ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(attr=name, ctx=ast.Store())
                    | ast.arg(arg=name)
                    | ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.ClassDef(name=name)
                ):
                    found.append((node.lineno, name))
                case ast.alias():
                    found.append((node.lineno, node.asname or node.name.partition(".")[0]))
        return found

    def witness_of(self, line: int) -> int | None:
        """The line whose running shows that this line mattered. For a `def`, that is its body."""
        start = self.statements.get(line)
        if function := self._functions.get(start or 0):
            return next((s.lineno for s in function.body if s.lineno in self.statements), start)
        return start

    def is_signature(self, line: int) -> bool:
        return self.statements.get(line) in self._functions

    def span(self, line: int) -> set[int]:
        """The lines of the statement at `line`, and for a `def` those of the whole function."""
        start = self.statements.get(line)
        lines = {number for number, first in self.statements.items() if first == start}
        if function := self._functions.get(start or 0):
            lines.update(range(function.lineno, (function.end_lineno or 0) + 1))
        return lines

    @property
    def digests(self) -> dict[int, str]:
        """A short hash of each line of code: enough to detect a change, but not to recover it."""
        return {n: f"{zlib.crc32(line.encode()) & 0xFFFF:04x}" for n, line in self.code.items()}

    @property
    def stored_digests(self) -> str:
        """The digests as a baseline stores them: the whole file's, then one field for each line."""
        digests = self.digests
        return f"{self._whole}:" + ",".join(digests.get(number, "") for number in self.text)


def file_digest(data: bytes) -> str:
    """Shows that a file is unchanged, without the cost of parsing it. Git may change line ends."""
    return format(zlib.crc32(data.replace(b"\r\n", b"\n")), "08x")


def read_digests(stored: str) -> tuple[str, dict[int, str]]:
    """Parse `stored_digests`. The whole file's digest is empty in an older baseline."""
    whole, _, lines = stored.rpartition(":")
    return whole, {number: digest for number, digest in enumerate(lines.split(","), 1) if digest}


@dataclass(frozen=True)
class Replacement:
    """Lines of the old version, and those that took their place. One of the two may be empty."""

    removed: tuple[int, ...]
    added: tuple[int, ...]
    follows: int  # the new version's last line of code before it; 0 at the start of the file


def replacements(old: Mapping[int, str], new: Mapping[int, str]) -> Iterator[Replacement]:
    """Compare two mappings from line number to text or digest. Adjacent edits stay separate."""
    before, after = tuple(old), tuple(new)
    old_lines, new_lines = list(old.values()), list(new.values())
    for kind, *ends in match_lines(old_lines, new_lines).get_opcodes():
        if kind != "equal":
            for a, b, c, d in _pieces(old_lines, new_lines, *ends):
                yield Replacement(before[a:b], after[c:d], after[c - 1] if c else 0)


def _pieces(
    old: Sequence[str], new: Sequence[str], a: int, b: int, c: int, d: int
) -> Iterator[tuple[int, int, int, int]]:
    """Split the replacement of `old[a:b]` by `new[c:d]` at the lines that are most alike."""
    similarity, i, j = 0.0, a, c
    if (b - a) * (d - c) <= _MOST_PAIRS:
        pairs = itertools.product(range(a, b), range(c, d))
        scored = ((_similarity(old[i], new[j]), i, j) for i, j in pairs)
        similarity, i, j = max(scored, default=(0.0, a, c), key=lambda each: each[0])
    if similarity >= _SIMILAR:
        yield from _pieces(old, new, a, i, c, j)
        yield i, i + 1, j, j + 1
        yield from _pieces(old, new, i + 1, b, j + 1, d)
    elif a < b or c < d:
        yield a, b, c, d


def _similarity(old: str, new: str) -> float:
    """Zero if the indentation differs: such a line must change together with its block."""
    if len(old) - len(old.lstrip()) != len(new) - len(new.lstrip()):
        return 0.0
    return SequenceMatcher(None, old.strip()[:200], new.strip()[:200], autojunk=False).ratio()


def _statements(tree: ast.Module) -> dict[int, int]:
    first_lines: dict[int, int] = {}
    docstrings: list[int] = []
    for node in ast.walk(tree):  # outer statements come first
        if isinstance(node, ast.stmt):
            decorators: Sequence[ast.expr] = getattr(node, "decorator_list", ())
            start = decorators[0].lineno if decorators else node.lineno
            lines = range(start, (node.end_lineno or start) + 1)
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                docstrings += lines if first_lines.get(start) != start else ()
            else:
                first_lines |= dict.fromkeys(lines, node.lineno)
    for line in docstrings:
        first_lines.pop(line, None)
    return first_lines


def readable_diff(name: str, old: str, new: str, moved: Collection[int] = ()) -> str:
    before, after = ([line.rstrip("\r\n") + "\n" for line in lines_of(t)] for t in (old, new))
    hunks = "".join(_diff_hunks(before, after, moved))
    return hunks and f"--- a/{name}\n+++ b/{name}\n{hunks}"


def git_patch(name: str, old: bytes, new: bytes, moved: Collection[int] = ()) -> bytes:
    # Latin-1 carries any bytes through, and git ends a line at "\n" alone.
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", data.decode("latin-1")) for data in (old, new))
    hunks = "".join(_diff_hunks(before, after, moved))
    header = f"--- {_quoted(f'a/{name}')}\n+++ {_quoted(f'b/{name}')}\n"
    return (hunks and header + hunks).encode("latin-1")


def _diff_hunks(old: Sequence[str], new: Sequence[str], moved: Collection[int]) -> Iterator[str]:
    """The hunks of a unified diff. Of two swapped lines, the one in `moved` is shown as moved."""
    if old == new:
        return
    keys = ["" if number in moved else line for number, line in enumerate(old, 1)]
    for group in match_lines(keys, new).get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@\n"
        for kind, a, b, c, d in group:
            if kind == "equal":
                yield from _marked(" ", old[a:b])
            else:
                yield from _marked("-", old[a:b])
                yield from _marked("+", new[c:d])


def _marked(mark: str, lines: Sequence[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line + ("" if line.endswith("\n") else "\n\\ No newline at end of file\n")


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _quoted(path: str) -> str:
    if re.fullmatch(r"[\w./@+-]+", path, re.ASCII):
        return path
    plain = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(path)) + '"'
