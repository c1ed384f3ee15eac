"""Parse unified diffs for display."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_KINDS = {"+": "added", "-": "removed"}


@dataclass(frozen=True)
class PatchLine:
    kind: str  # added, removed, context or hunk
    text: str  # without its sign


def patch_lines(patch: str) -> list[PatchLine]:
    """A patch's lines, without file headers and without the indent that all of them share."""
    lines = list(_read(patch))
    code = [line.text for line in lines if line.kind != "hunk" and line.text.strip()]
    indent = min((len(text) - len(text.lstrip()) for text in code), default=0)
    return [
        line if line.kind == "hunk" else PatchLine(line.kind, line.text[indent:]) for line in lines
    ]


def edited_statement(patch: str) -> tuple[str, str]:
    """What the patch does ("moved", "deleted", "changed" or "added"), and to which statement.

    One that spans several lines is joined, from its first edited line to where its brackets close.
    """
    lines = [PatchLine(line.kind, line.text.strip()) for line in _read(patch) if line.text.strip()]
    removed, added = ([x.text for x in lines if x.kind == kind] for kind in ("removed", "added"))
    kind = "removed" if removed else "added"
    statement = ""
    for line in itertools.dropwhile(lambda line: line.kind != kind, lines):
        if line.kind in (kind, "context"):
            statement += " " + re.sub(r"\s+#\s.*", "", line.text)
        if sum(map(statement.count, "([{")) <= sum(map(statement.count, ")]}")):
            break
    verb = "changed" if removed else "added"
    if removed and set(added) <= set(removed):
        verb = "moved" if removed[0] in added else "deleted"
    return verb, statement.strip().replace("( ", "(").replace(" )", ")")


def _read(patch: str) -> Iterator[PatchLine]:
    left = 0  # counted, since a line of code may look like a header
    for line in patch.replace("\r\n", "\n").removesuffix("\n").split("\n"):
        if left > 0 and not line.startswith("\\"):
            left -= 1 if line[:1] in _KINDS else 2
            yield PatchLine(_KINDS.get(line[:1], "context"), line[1:])
        elif hunk := _HUNK.match(line):
            left = int(hunk[1] or 1) + int(hunk[2] or 1)
            yield PatchLine("hunk", line)
