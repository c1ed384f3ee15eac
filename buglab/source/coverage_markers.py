"""Compiling source so that chosen statements say when they run. Lines and columns stay."""

import ast
from collections.abc import Collection, Iterator

WITNESS = "__buglab_witness__"  # a built-in function, while a job has witnesses


def plant(tree: ast.Module, name: str, lines: Collection[int]) -> None:
    for block in list(_blocks(tree)):
        # Nothing may come before a docstring or an import from `__future__`.
        earliest = next((i for i, s in enumerate(block) if not _must_lead(s, i)), len(block))
        for index, statement in reversed(list(enumerate(block))):
            decorators = getattr(statement, "decorator_list", ())
            for line in {node.lineno for node in (statement, *decorators[:1])}:
                if line in lines:
                    block.insert(max(index, earliest), _witness(f"{name}:{line}", statement))


def _must_lead(statement: ast.stmt, index: int) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return index == 0 and isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant


def _blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                yield value


def _witness(label: str, statement: ast.stmt) -> ast.stmt:
    call = ast.Expr(ast.Call(ast.Name(WITNESS, ast.Load()), [ast.Constant(label)], []))
    return ast.fix_missing_locations(ast.copy_location(call, statement))
