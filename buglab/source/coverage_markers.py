"""Adds witnesses: markers that record that a line ran. Every line keeps its number."""

import ast
from collections.abc import Collection, Iterator

from buglab.source.formats import Written, format_of, lines_of, parse

WITNESS = "__buglab_witness__"  # a built-in function, while a job has witnesses
_Insertion = tuple[int, int, str]  # line, offset in UTF-8, text


def plant(tree: ast.Module, name: str, lines: Collection[int]) -> None:
    """Add markers to a syntax tree that buglab compiles itself. Columns stay as they were."""
    for block in list(_blocks(tree)):
        earliest = next((i for i, s in enumerate(block) if not _must_lead(s)), len(block))
        for index, statement in reversed(list(enumerate(block))):
            decorators = getattr(statement, "decorator_list", ())
            for line in {node.lineno for node in (statement, *decorators[:1])}:
                if line in lines:
                    block.insert(max(index, earliest), _witness(f"{name}:{line}", statement))


def _must_lead(statement: ast.stmt) -> bool:
    """Nothing may come before a docstring or an import from `__future__`."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                yield value


def _witness(label: str, statement: ast.stmt) -> ast.stmt:
    call = ast.Expr(ast.Call(ast.Name(WITNESS, ast.Load()), [ast.Constant(label)], []))
    return ast.fix_missing_locations(ast.copy_location(call, statement))


def marked(name: str, data: bytes, lines: Collection[int], marker: str) -> Written:
    """Write the expression `marker` into a file's text, to run before the statements on `lines`."""
    file = format_of(name, data)
    if not lines:
        return Written(data, file.text)
    first_on: dict[int, ast.stmt] = {}
    for node in ast.walk(parse(file.editable)):  # outer statements come first
        if isinstance(node, ast.stmt):
            for part in (node, *getattr(node, "decorator_list", ())[:1]):
                first_on.setdefault(part.lineno, node)
    statements = [first_on[line] for line in lines if line in first_on]
    insertions = {each for statement in statements for each in _insertions(statement, marker)}
    text = [line.encode() for line in lines_of(file.editable)]
    for line, offset, inserted in sorted(insertions, reverse=True):
        text[line - 1] = text[line - 1][:offset] + inserted.encode() + text[line - 1][offset:]
    return file.write(b"".join(text).decode(), ())


def _insertions(statement: ast.stmt, marker: str) -> Iterator[_Insertion]:
    if (first := _evaluated_first(statement)) is not None:
        yield first.lineno, first.col_offset, f"({marker}, ("
        yield first.end_lineno or first.lineno, first.end_col_offset or 0, "))[1]"
    elif body := getattr(statement, "body", None):
        yield from _insertions(next((s for s in body if not _must_lead(s)), body[-1]), marker)
    elif _must_lead(statement):
        yield statement.end_lineno or statement.lineno, statement.end_col_offset or 0, f"; {marker}"
    else:
        yield statement.lineno, statement.col_offset, f"{marker}; "


def _evaluated_first(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.If(test=first) | ast.While(test=first) | ast.Match(subject=first):
            return first
        case ast.For(iter=first) | ast.AsyncFor(iter=first):
            return first
        case ast.With(items=items) | ast.AsyncWith(items=items):
            return items[0].context_expr
    return None
