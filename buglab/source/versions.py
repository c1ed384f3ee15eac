"""The lines of code in which two versions of a file differ."""

import ast
import io
import tokenize
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from buglab.source.formats import format_of, lines_of


class Version:
    """A script or notebook. Raises SyntaxError or ValueError for a file that is neither."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.format = name, format_of(name, data)
        self.text = {n: line.rstrip() for n, line in enumerate(lines_of(self.format.text), 1)}
        source = "".join(f"{line}\n" for line in self.text.values())
        # For each line of code, the first line of its innermost statement.
        self.statements = _statements(source)
        code = dict(self.text)
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                line, column = token.start
                code[line] = code[line][:column].rstrip()
        # Without comments, docstrings and blank lines, none of which can change a run.
        self.code = {n: line for n, line in code.items() if line and n in self.statements}

    @property
    def digests(self) -> dict[int, str]:
        """Enough to tell that a line has changed, and too short to tell what it said."""
        return {n: f"{zlib.crc32(line.encode()) & 0xFFFF:04x}" for n, line in self.code.items()}

    @property
    def stored_digests(self) -> str:
        """`digests` as text: a field for each line of the file."""
        digests = self.digests
        return ",".join(digests.get(number, "") for number in self.text)


def read_digests(stored: str) -> dict[int, str]:
    return {number: digest for number, digest in enumerate(stored.split(","), 1) if digest}


@dataclass(frozen=True)
class Replacement:
    """Lines of the old version, and those that took their place. One of the two may be empty."""

    removed: tuple[int, ...]
    added: tuple[int, ...]
    follows: int  # the new version's last line of code before it; 0 at the start of the file


def replacements(old: Mapping[int, str], new: Mapping[int, str]) -> Iterator[Replacement]:
    """Each version is its lines of code, or their digests, by line number."""
    before, after = tuple(old), tuple(new)
    matcher = SequenceMatcher(None, list(old.values()), list(new.values()), autojunk=False)
    for kind, a, b, c, d in matcher.get_opcodes():
        if kind != "equal":
            yield Replacement(before[a:b], after[c:d], after[c - 1] if c else 0)


def _statements(source: str) -> dict[int, int]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(source)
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
