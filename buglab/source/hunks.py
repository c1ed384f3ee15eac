"""Splits a change into hunks, and applies any subset of them."""

import ast
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, TypeVar

from buglab.source.formats import parse
from buglab.source.versions import Replacement, Text, Version, replacements

_MOST_DATA_HUNKS = 30  # a file with more is data, and not a configuration
_WORD = re.compile(r"[^\W\d]\w*")
Item = TypeVar("Item")


@dataclass(eq=False)
class FileChange:
    """Two versions of a file, None where it is absent. Without both texts it is a single hunk."""

    name: str
    old_data: bytes | None
    new_data: bytes | None
    old: Text | None = None
    new: Text | None = None

    @cached_property
    def hunks(self) -> list["Hunk"]:
        if self.old_data == self.new_data:
            return []
        if self.old is None or self.new is None:
            return [Hunk(self, Replacement((), tuple(self.new.text if self.new else ()), 0))]
        hunks = [Hunk(self, lines) for lines in replacements(self.old.text, self.new.text)]
        if isinstance(self.new, Version) or 0 < len(hunks) <= _MOST_DATA_HUNKS:
            return hunks
        return [Hunk(self, Replacement(tuple(self.old.text), tuple(self.new.text), 0))]

    def contents(self, applied: Collection["Hunk"]) -> bytes | None:
        """The old version with those of its hunks that are in `applied`."""
        if all(hunk in applied for hunk in self.hunks):
            return self.new_data
        if self.new is None or not any(hunk in applied for hunk in self.hunks):
            return self.old_data
        return self.new.encode(self.source(applied))

    def source(self, applied: Collection["Hunk"]) -> str:
        old, new = (side.lines if side else [] for side in (self.old, self.new))
        lines, done = [], 0
        for hunk in self.hunks:
            if hunk not in applied:
                lines += new[done : hunk.lines.follows] + [old[n - 1] for n in hunk.lines.removed]
                done = hunk.lines.follows + len(hunk.lines.added)
        ended = (
            line if line.endswith(("\n", "\r")) else f"{line}\n" for line in lines + new[done:]
        )
        return "".join(ended)

    def syntax(self, applied: Collection["Hunk"]) -> str | None:
        """The syntax tree with these hunks applied, without docstrings. None if it is invalid."""
        try:
            tree = parse(self.source(applied))
        except (SyntaxError, ValueError):
            return None
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [each for each in body if not _is_docstring(each)]
        return ast.dump(tree)


@dataclass(frozen=True)
class Hunk:
    file: FileChange = field(repr=False)
    lines: Replacement

    @cached_property
    def removed(self) -> list[str]:
        return _code(self.file.old, self.lines.removed)

    @cached_property
    def added(self) -> list[str]:
        return _code(self.file.new, self.lines.added)


Hunks: TypeAlias = frozenset[Hunk]


class Patch:
    """The hunks of several files, and the dependencies between them."""

    def __init__(self, changes: Iterable[FileChange]) -> None:
        self.changes = list(changes)
        self.hunks = [hunk for change in self.changes for hunk in change.hunks]

    def files(self, applied: Collection[Hunk]) -> dict[str, bytes | None]:
        """The files with these hunks applied, in the form of `Job.files`."""
        return {change.name: change.contents(applied) for change in self.changes}

    def with_needs(self, hunks: Iterable[Hunk]) -> Hunks:
        """These hunks, and every hunk that they depend on."""
        found, waiting = set(hunks), list(hunks)
        for hunk in waiting:
            waiting += self._needs[hunk] - found
            found |= self._needs[hunk]
        return frozenset(found)

    def without(self, hunks: Collection[Hunk]) -> Hunks:
        """All the hunks, except these and the ones that depend on them."""
        return frozenset(each for each in self.hunks if self.with_needs([each]).isdisjoint(hunks))

    def is_cosmetic(self, hunk: Hunk) -> bool:
        """Whether it changes only comments, docstrings or layout."""
        if not isinstance(hunk.file.new, Version) or hunk.file.old is None:
            return False
        if not hunk.removed and not hunk.added:
            return True
        return hunk.file.syntax(self.with_needs([hunk])) == hunk.file.syntax(())

    @cached_property
    def _needs(self) -> dict[Hunk, set[Hunk]]:
        """The dependencies that show in the source. Others show only when the code runs."""
        old, new = (
            {hunk: _bound_by(hunk, side) for hunk in self.hunks} for side in ("removed", "added")
        )
        before, after = (
            {name for change in self.changes for _, name in _bindings(getattr(change, side))}
            for side in ("old", "new")
        )
        uses = {hunk: _words(hunk.added) for hunk in self.hunks}
        used = {hunk: _words(hunk.removed) for hunk in self.hunks}
        needs = {hunk: _needed_to_parse(hunk) for hunk in self.hunks}
        for hunk, other in itertools.permutations(self.hunks, 2):
            uses_new_name = (uses[hunk] & new[other]) - before
            drops_used_name = (old[hunk] & used[other]) - after
            if uses_new_name or drops_used_name or _is_move(hunk, other):
                needs[hunk].add(other)
        return needs


def smallest(items: Sequence[Item], suffice: Callable[[list[Item]], bool]) -> list[Item]:
    """Bisect `items`, which together suffice, down to a subset from which none can be dropped."""

    def search(kept: list[Item], rest: list[Item]) -> list[Item]:
        if len(rest) == 1:
            return rest
        first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        for half in (first, second):
            if suffice(kept + half):
                return search(kept, half)
        needed = search(kept + second, first)
        return needed + search(kept + needed, second)

    return search([], list(items)) if items else []


def is_rename(old: Text | None, new: Text | None, change: Replacement) -> bool:
    """Whether the change only replaces names that are gone from the file by new ones."""
    before, after = ({name for _, name in _bindings(text)} for text in (old, new))

    def masked(text: Text | None, lines: Iterable[int], names: set[str]) -> list[str]:
        code = "".join(_code(text, lines))
        return _WORD.sub(lambda word: "_" if word[0] in names else word[0], code).split()

    was, now = (
        masked(old, change.removed, before - after),
        masked(new, change.added, after - before),
    )
    return isinstance(old, Version) and was == now


def _needed_to_parse(hunk: Hunk) -> set[Hunk]:
    file = hunk.file
    if not isinstance(file.new, Version) or file.syntax([hunk]) is not None:
        return set()
    others = [each for each in file.hunks if each != hunk]
    others.sort(key=lambda each: abs(each.lines.follows - hunk.lines.follows))
    return set(smallest(others, lambda some: file.syntax([hunk, *some]) is not None))


def _is_move(one: Hunk, other: Hunk) -> bool:
    """Whether one hunk adds a line that the other removes."""

    def moves(source: Hunk, destination: Hunk) -> bool:
        lines = {line.strip() for line in source.removed} & {n.strip() for n in destination.added}
        return any(len(_words([line])) > 1 for line in lines)  # not `else:`, or a bracket

    return isinstance(one.file.new, Version) and (moves(one, other) or moves(other, one))


def _bound_by(hunk: Hunk, side: str) -> set[str]:
    """The names that its "removed" or "added" lines bind. A new module binds its own."""
    file, lines = hunk.file, getattr(hunk.lines, side)
    text = file.new if side == "added" else file.old
    names = {name for line, name in _bindings(text) if line in lines}
    if side == "added" and file.old is None and isinstance(text, Version):
        names.add(posixpath.splitext(posixpath.basename(file.name))[0])
    return names


def _bindings(text: Text | None) -> list[tuple[int, str]]:
    return text.bindings if isinstance(text, Version) else []


def _words(lines: Iterable[str]) -> set[str]:
    return {word for line in lines for word in _WORD.findall(line)}


def _code(text: Text | None, lines: Iterable[int]) -> list[str]:
    return [text.code[n] for n in lines if n in text.code] if text else []


def _is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
