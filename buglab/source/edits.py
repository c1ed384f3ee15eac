"""The edits that mutants and fixes are made of, and builders for the common ones.

Each edit refers to nodes of the original syntax tree. `rewrite.py` applies them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import libcst as cst
from libcst.helpers import parse_template_expression
from libcst.metadata import Assignment

from buglab.source.file import SourceFile, Statement, statements_in, work_of
from buglab.source.syntax import argument, binding_scope, bindings


class NotApplicable(Exception):
    """The script has nothing to edit, or the edit is impossible. The message says why."""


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
    witnessed: bool = True  # false for a supporting edit, such as an import


@dataclass(frozen=True, eq=False)
class Alter:
    """Replace a node with `change(node)`, after the edits inside it have been made."""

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


def as_operand(node: cst.BaseExpression) -> cst.BaseExpression:
    """Add brackets, unless the expression binds as tightly as a call does."""
    if node.lpar or isinstance(node, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        return node
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def in_place_of(whole: cst.BaseExpression, part: cst.BaseExpression) -> cst.BaseExpression:
    """Prepare an operand to replace its whole operation, keeping the brackets that it needs."""
    if part.lpar or isinstance(part, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        is_spread = any("\n" in cst.Module([]).code_for_node(p) for p in whole.lpar)
        if not is_spread:
            return part
    return part.with_changes(lpar=[*whole.lpar, *part.lpar], rpar=[*part.rpar, *whole.rpar])


def from_template(template: str, **operands: cst.BaseExpression) -> cst.BaseExpression:
    """Fill a template such as "{loss}.detach()". Each operand gets brackets if it needs them."""
    bracketed = {
        name: node if isinstance(node, cst.BaseNumber) else as_operand(node)
        for name, node in operands.items()
    }
    return parse_template_expression(template, cst.PartialParserConfig(), **bracketed)


def rewrite_as(
    file: SourceFile, node: cst.BaseExpression, template: str, **others: cst.BaseExpression
) -> Alter:
    """Replace an expression with a template such as "{old}.detach()"."""
    return Alter(file, node, lambda old: from_template(template, old=old, **others))


def reduce_to(file: SourceFile, operation: cst.BaseExpression, kept: cst.BaseExpression) -> Alter:
    """Replace an operation with one of its operands, as when `loss / 4` becomes `loss`."""
    return replace(file, operation, in_place_of(operation, kept))


def set_keyword(
    file: SourceFile, call: cst.Call, keyword: str, code: str, position: int | None = None
) -> Alter:
    """Change an argument's value, or add the argument if the call does not pass it."""
    if given := argument(call, keyword, position):
        return replace(file, given, cst.parse_expression(code))
    added = keyword_argument(keyword, code)
    return Alter(file, call, lambda old: old.with_changes(args=[*old.args, added]))


def drop_keyword(
    file: SourceFile, call: cst.Call, keyword: str, position: int | None = None
) -> Alter:
    """Remove an argument, if the call passes it."""

    def without(old: cst.Call) -> cst.Call:
        dropped = argument(old, keyword, position)
        return with_arguments(old, [each for each in old.args if each.value is not dropped])

    return Alter(file, call, without)


def keyword_argument(keyword: str, code: str) -> cst.Arg:
    equal = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
    return cst.Arg(cst.parse_expression(code), cst.Name(keyword), equal)


def with_arguments(call: cst.Call, arguments: list[cst.Arg]) -> cst.Call:
    """The call with these arguments in place of its own. It keeps its trailing comma."""
    last = call.args[-1]
    if arguments and arguments[-1] is not last:
        ending = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
        arguments = [*arguments[:-1], arguments[-1].with_changes(**ending)]
    return call.with_changes(args=arguments)


def import_line(file: SourceFile, binding: Assignment) -> str | None:
    """The statement that would import this one name again, in any file."""
    node = binding.node
    if not isinstance(node, cst.Import | cst.ImportFrom) or isinstance(node.names, cst.ImportStar):
        return None
    for alias in node.names:
        bound = alias.evaluated_alias or alias.evaluated_name
        if bound.partition(".")[0] != binding.name.partition(".")[0]:
            continue
        renamed = f" as {bound}" if alias.asname else ""
        if isinstance(node, cst.Import):
            return f"import {alias.evaluated_name}{renamed}"
        if not node.relative and node.module is not None:
            return f"from {file.code(node.module)} import {alias.evaluated_name}{renamed}"
    return None


def is_same_import(one: str, other: str | None) -> bool:
    """`from torch import nn` and `import torch.nn as nn` are the same."""

    def imported(line: str) -> str:
        words = line.split()
        if words[0] == "from":
            return f"{words[1]}.{words[3]}"
        return words[1] if "as" in words else words[1].partition(".")[0]

    return other is not None and imported(one) == imported(other)


def add_import(file: SourceFile, line: str) -> Edit:
    """Insert an import below the file's first imports, whose order may matter."""
    top, last = work_of(file.module) or statements_in(file.module), None
    for statement in top:
        if not isinstance(statement, cst.Import | cst.ImportFrom | cst.Pass):  # a magic is a `pass`
            break
        last = statement
    lines = [parse_line(file, line)]
    return Insert(file, last or top[0], lines, after=last is not None, witnessed=False)


def torch_at(file: SourceFile, node: cst.CSTNode) -> tuple[str, list[Edit]]:
    """The name under which torch is imported at a node, and the import to add if it has none."""
    scope = file.scope_of(node)
    if bindings(scope, "torch"):
        return "torch", []
    for binding in scope.globals.assignments:
        line = import_line(file, binding) if isinstance(binding, Assignment) else None
        if (
            line == f"import torch as {binding.name}"
            and binding_scope(scope, binding.name) is scope.globals
        ):
            return binding.name, []
    return "torch", [add_import(file, "import torch")]
