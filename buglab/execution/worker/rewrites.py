"""Rewrites of the user's syntax trees, which some jobs need to see what the script would hide."""

import ast
import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from buglab.execution.network.patching import wrap

Rewrite = Callable[[ast.Module], object]
_CAUGHT, REVERSED = "__buglab_caught__", "__buglab_reversed__"  # built-in functions
_MAKE_SETS = ("__or__", "__and__", "__sub__", "union", "intersection", "difference", "copy")


def report_caught_errors(report: Callable[[BaseException | None], None]) -> Rewrite:
    """Give `report` each error that the user's code catches. Returns the rewrite for that."""

    def suppressing(leave: Callable[..., bool], *args: Any) -> bool:
        report(args[2])  # after `self` and the error's type
        return leave(*args)

    def rewrite(node: ast.AST) -> None:
        if isinstance(node, ast.ExceptHandler):
            # A function may be sent to another interpreter, which lacks the built-in.
            call = ast.parse(f"getattr(__import__('builtins'), {_CAUGHT!r}, int)()").body[0]
            for part in ast.walk(call):
                ast.copy_location(part, node.body[0])
            node.body.insert(0, call)
        # Numba could not compile that call.
        if not any("jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ())):
            for child in ast.iter_child_nodes(node):
                rewrite(child)

    wrap(contextlib.suppress, "__exit__", suppressing)
    setattr(builtins, _CAUGHT, lambda: report(sys.exception()))
    return rewrite


def reverse_sets(on_iteration: Callable[[], None]) -> Rewrite:
    """Return a rewrite after which the user's sets of strings iterate backwards.

    Each interpreter hashes strings differently, but forked ranks share one hash seed. This stands
    in for another seed, without the cost of a new interpreter, and never gives the same order.
    """

    def reversing(kind: Any) -> type:
        def iterate(self: object) -> Iterator[object]:
            items = list(kind.__iter__(self))
            if len(items) > 1 and any(map(_holds_text, items)):
                on_iteration()
                items.reverse()
            return iter(items)

        def converting(name: str) -> Callable[..., object]:
            return lambda *sets: convert(getattr(kind, name)(*sets))

        methods = {name: converting(name) for name in _MAKE_SETS}
        methods |= {"__iter__": iterate, "__reduce__": lambda self: kind(self).__reduce__()}
        return type(kind.__name__, (kind,), methods)

    def convert(value: object) -> object:
        return subclasses[type(value)](value) if type(value) in subclasses else value

    class Converter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            match self.generic_visit(node):
                case ast.Set() | ast.SetComp() | ast.Call(ast.Name("set" | "frozenset")) as made:
                    call = ast.Call(ast.Name(REVERSED, ast.Load()), [made], [])
                    return ast.fix_missing_locations(ast.copy_location(call, made))
            return node

    subclasses: dict[type, type] = {kind: reversing(kind) for kind in (set, frozenset)}
    setattr(builtins, REVERSED, convert)
    return Converter().visit


def _holds_text(item: object) -> bool:
    is_text = isinstance(item, str | bytes | PurePath)
    return is_text or (isinstance(item, tuple) and any(map(_holds_text, item)))
