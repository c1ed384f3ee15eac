"""Reading the script's own variables, by the expressions that its running statements hold.

Nothing of the script's is called: no property, no `__getitem__`.
"""

import ast
import ctypes
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_TAKES_ITS_LOCALS = re.compile(r"\b(?:locals|vars)\(\s*\)")


@functools.cache
def _source(filename: str) -> tuple[ast.Module, bool]:
    text = "".join(linecache.getlines(filename))
    try:
        return ast.parse(text), bool(_TAKES_ITS_LOCALS.search(text))
    except SyntaxError:  # the file is not what ran
        return ast.Module([], []), True


def tree_of(filename: str) -> ast.Module:
    return _source(filename)[0]


def statements_around(frame: FrameType) -> list[ast.stmt]:
    """The statements that a frame is inside, outermost first, within its function."""
    return _statements_at(frame.f_code.co_filename, frame.f_lineno)


@functools.cache
def _statements_at(filename: str, line: int) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for node in ast.walk(tree_of(filename)):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            found = [] if isinstance(node, ast.FunctionDef) else [*found, node]
    return found


def last_name(node: ast.AST) -> str:
    """The `lr` of `lr`, `args.lr` and `config["lr"]`. Empty for any other expression."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def variables_in(node: ast.AST) -> Iterator[ast.AST]:
    """The longest expressions within the node that have a `last_name`."""
    if last_name(node):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from variables_in(child)


def _local_variables(frame: FrameType) -> dict[str, Any]:
    snapshot, code = frame.f_locals, frame.f_code
    names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    if sys.version_info >= (3, 13):
        return {name: snapshot.get(name) for name in names}
    # The frame would keep its snapshot alive, and fill it again once a line is traced.
    variables = {name: snapshot.pop(name, None) for name in names}
    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return variables


class Scope:
    """A frame's variables as they are now. It keeps them alive, so let go of it at once."""

    def __init__(self, frame: FrameType) -> None:
        self._globals, code = frame.f_globals, frame.f_code
        self._own: dict[str, Any] = {}
        if not code.co_flags & inspect.CO_OPTIMIZED:
            self._own = frame.f_locals
        elif not _source(code.co_filename)[1]:  # `locals()` gives the very snapshot that we empty
            self._own = _local_variables(frame)

    def value(self, node: ast.AST) -> Any:
        """The value of a variable, an attribute or a dictionary's entry. Otherwise None."""
        match node:
            case ast.Name(name):
                return self._own.get(name, self._globals.get(name))
            case ast.Attribute(owner, name):
                return inspect.getattr_static(self.value(owner), name, None)
            case ast.Subscript(owner, ast.Constant(key)):
                table = self.value(owner)
                return dict.get(table, key) if issubclass(type(table), dict) else None
        return None

    def number(self, node: ast.AST) -> float | None:
        value = self.value(node)
        return float(value) if type(value) is int or issubclass(type(value), float) else None


def whole_arguments(frame: FrameType) -> tuple[int, ...]:
    """The integers among the arguments of a frame's function."""
    code, scope = frame.f_code, Scope(frame)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return tuple(value for name in names if type(value := scope.value(ast.Name(name))) is int)


def deciding_numbers(frame: FrameType) -> Iterator[tuple[float, bool]]:
    """The numbers in each `a < b` or `a > b`, of two variables, that led a frame to its line.

    With each comes whether the file assigns to it, as it does not to an option or to `math.inf`.
    """
    tests = (each.test for each in statements_around(frame) if isinstance(each, ast.If))
    for node in (node for test in tests for node in ast.walk(test)):
        match node:
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                scope, sides = Scope(frame), (left, right)
                is_score = any(issubclass(type(scope.value(side)), float) for side in sides)
                for side in sides if is_score and all(map(last_name, sides)) else ():
                    if (number := scope.number(side)) is not None:
                        yield number, last_name(side) in _assigned_in(frame.f_code.co_filename)


@functools.cache
def _assigned_in(filename: str) -> set[str]:
    nodes = ast.walk(tree_of(filename))
    return {last_name(each) for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)}
