"""The edits that every mutant is made of. Each names nodes of the original tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import libcst as cst

from buglab.source.file import SourceFile, Statement


class NotApplicable(Exception):
    """There is no site, or the edit cannot be made there. The message says why."""


@dataclass(frozen=True, eq=False)
class Remove:
    """Delete a statement. Comments above it stay, and an emptied block gets a `pass`."""

    file: SourceFile
    node: Statement


@dataclass(frozen=True, eq=False)
class Insert:
    """Add lines before or after `node`, which may itself be removed."""

    file: SourceFile
    node: Statement
    lines: Sequence[cst.BaseStatement]
    after: bool = False
    witnessed: bool = True  # false for an edit that only serves another, such as an import


@dataclass(frozen=True, eq=False)
class Alter:
    """Replace a node with `change(node)`, once the edits inside it are made."""

    file: SourceFile
    node: cst.CSTNode
    change: Callable[[Any], cst.CSTNode]
    witnessed: bool = True


@dataclass(frozen=True, eq=False)
class Unwrap:
    """Replace a `with`, or an `if` that has no `else`, with its body."""

    file: SourceFile
    node: cst.With | cst.If


Edit: TypeAlias = Remove | Insert | Alter | Unwrap


def replace(file: SourceFile, node: cst.CSTNode, new: cst.CSTNode) -> Alter:
    return Alter(file, node, lambda _: new)


def as_line(file: SourceFile, statement: Statement) -> Any:
    """A statement, ready to be inserted elsewhere, with the comment at its end."""
    if isinstance(statement, cst.BaseCompoundStatement):
        return statement.with_changes(leading_lines=())
    line = file.parent(statement)
    alone = [statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]
    if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
        return cst.SimpleStatementLine(alone, trailing_whitespace=line.trailing_whitespace)
    return cst.SimpleStatementLine(alone)


def parse_line(file: SourceFile, code: str) -> cst.BaseStatement:
    return cst.parse_statement(code, file.module.config_for_parsing)
