"""What a call resolves to, its arguments, and the statements that ran before it."""

from collections.abc import Iterator
from itertools import count

import libcst as cst

from buglab.mutation.moving.name_resolution import meaning_at
from buglab.source.file import SourceFile, Statement, statements_in
from buglab.source.names import dotted


def imported_name(file: SourceFile, call: cst.CSTNode) -> str:
    """`torch.nn.functional.dropout` for `F.dropout(x)`. Empty unless an import leads to it."""
    parts = dotted(call.func) if isinstance(call, cst.Call) else ()
    line = meaning_at(file, call, parts).import_line if parts else None
    if line is None:
        return ""
    words = line.split()
    if words[0] == "from":
        return ".".join((words[1], words[3], *parts[1:]))
    return ".".join((words[1], *parts[1:]) if "as" in words else parts)


def argument(call: cst.Call, keyword: str, position: int | None = None) -> cst.Arg | None:
    for index, each in enumerate(call.args):
        if each.star:
            position = None
        elif each.keyword.value == keyword if each.keyword else index == position:
            return each
    return None


def text_of(node: cst.CSTNode | None) -> str | bytes | None:
    return node.evaluated_value if isinstance(node, cst.SimpleString) else None


def earlier_statements(file: SourceFile, statement: Statement) -> Iterator[Statement]:
    """Those of its function that control has passed through to get there, latest first."""

    def opened(statements: list[Statement]) -> Iterator[Statement]:
        for each in reversed(statements):
            yield from opened(statements_in(each.body)) if isinstance(each, cst.With) else [each]

    for outer in file.statements_around(statement):
        siblings = file.siblings(outer)
        yield from opened(siblings[: siblings.index(outer)])


def unused_name(file: SourceFile, wish: str) -> str:
    """Attributes aside, nothing in the file has this name."""

    def is_free(name: str) -> bool:
        return all(getattr(file.parent(each), "attr", None) is each for each in file.named(name))

    return wish if is_free(wish) else next(filter(is_free, (f"{wish}_{n}" for n in count(2))))


def in_place_of(whole: cst.BaseExpression, part: cst.BaseExpression) -> cst.BaseExpression:
    """An operand, with the brackets of its operation if it needs them."""
    if part.lpar or isinstance(part, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        is_spread = any("\n" in cst.Module([]).code_for_node(p) for p in whole.lpar)
        if not is_spread:
            return part
    return part.with_changes(lpar=[*whole.lpar, *part.lpar], rpar=[*part.rpar, *whole.rpar])


def with_only(call: cst.Call, kept: list[cst.Arg]) -> cst.Call:
    """The last argument that stays ends as the last one did, with or without a comma."""
    last = call.args[-1]
    if kept and kept[-1] is not last:
        ending = {"comma": last.comma, "whitespace_after_arg": last.whitespace_after_arg}
        kept = [*kept[:-1], kept[-1].with_changes(**ending)]
    return call.with_changes(args=kept)
