"""Unified diffs: one for people to read, and one for `git apply`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence

from buglab.source.formats import lines_of, match_lines


def readable_diff(name: str, old: str, new: str, moved: Collection[int] = ()) -> str:
    before, after = ([line.rstrip("\r\n") + "\n" for line in lines_of(t)] for t in (old, new))
    hunks = "".join(_hunks(before, after, moved))
    return hunks and f"--- a/{name}\n+++ b/{name}\n{hunks}"


def git_patch(name: str, old: bytes, new: bytes, moved: Collection[int] = ()) -> bytes:
    # Latin-1 carries any bytes through, and git ends a line at "\n" alone.
    before, after = (re.findall(r"[^\n]*\n|[^\n]+", data.decode("latin-1")) for data in (old, new))
    hunks = "".join(_hunks(before, after, moved))
    header = f"--- {_quoted(f'a/{name}')}\n+++ {_quoted(f'b/{name}')}\n"
    return (hunks and header + hunks).encode("latin-1")


def _hunks(old: Sequence[str], new: Sequence[str], moved: Collection[int]) -> Iterator[str]:
    """Where two lines change places, those numbered in `moved` are shown as the ones that went."""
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
