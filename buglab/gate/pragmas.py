"""Reading `# buglab: ignore[rule]` comments."""

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

_PRAGMA = re.compile(r"#\s*buglab:\s*ignore\b(?:\s*\[([^\]]*)\])?")
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT)


@dataclass(frozen=True)
class Pragma:
    line: int
    rules: tuple[str, ...]
    covers: range  # the lines of its statement; of a compound statement, the header only


def pragmas_in(source: str) -> Iterator[Pragma]:
    """Raises SyntaxError or TokenError if the source is not Python."""
    first_line = None
    waiting: list[tuple[int, tuple[str, ...]]] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            for listed in _PRAGMA.findall(token.string):
                waiting.append((line, tuple(listed.replace(",", " ").split())))
        elif token.type not in _NOT_CODE and first_line is None:
            first_line = line
        if token.type == tokenize.NEWLINE or first_line is None:
            covered = range(first_line or line, line + 1)
            yield from (Pragma(at, rules, covered) for at, rules in waiting)
            first_line, waiting = None, []
