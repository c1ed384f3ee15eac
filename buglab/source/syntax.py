"""Reads code without running it: names, calls, arguments, and where variables are set and read."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeAlias, TypeGuard

import libcst as cst
from libcst.metadata import Assignment, ImportAssignment, QualifiedNameSource, Scope

from buglab.source.file import SourceFile, Statement, earlier_statements

# `self.model.head` is ("self", "model", "head").
Dotted: TypeAlias = tuple[str, ...]


def dotted(node: cst.CSTNode | None) -> Dotted:
    """The parts of `a.b.c`. Empty unless the node is a name, or attributes of one."""
    if isinstance(node, cst.Attribute):
        return (*base, node.attr.value) if (base := dotted(node.value)) else ()
    return (node.value,) if isinstance(node, cst.Name) else ()


def dotted_name(node: cst.CSTNode | None) -> str:
    """The text of `a.b.c`. Empty unless the node is a name, or attributes of one."""
    return ".".join(dotted(node))


def called_name(call: cst.CSTNode | None) -> str:
    """The `f` of `f()` and of `x.f()`."""
    function = call.func if isinstance(call, cst.Call) else None
    name = function.attr if isinstance(function, cst.Attribute) else function
    return name.value if isinstance(name, cst.Name) else ""


def receiver(call: cst.CSTNode | None) -> cst.BaseExpression | None:
    """The `x` of `x.f()`."""
    function = call.func if isinstance(call, cst.Call) else None
    return function.value if isinstance(function, cst.Attribute) else None


def is_attribute(node: cst.CSTNode, *names: str) -> bool:
    return isinstance(node, cst.Attribute) and node.attr.value in names


def argument(
    call: cst.Call | None, keyword: str, position: int | None = None
) -> cst.BaseExpression | None:
    """The value that the call passes by this keyword, or at this position."""
    for index, each in enumerate(call.args if call else ()):
        if each.star:
            position = None
        elif each.keyword.value == keyword if each.keyword else index == position:
            return each.value
    return None


def calls_within(file: SourceFile, node: cst.CSTNode, *names: str) -> list[cst.Call]:
    """The calls in this code. With `names`, only calls of functions or methods of those names."""
    calls = (each for each in file.walk(node) if isinstance(each, cst.Call))
    return [call for call in calls if not names or called_name(call) in names]


def innermost_loop(file: SourceFile, node: cst.CSTNode) -> cst.For | cst.While | None:
    """The nearest loop around the node, within its function."""
    around = file.statements_around(node)
    return next((each for each in around if isinstance(each, cst.For | cst.While)), None)


def is_division(node: cst.CSTNode | None) -> TypeGuard[cst.BinaryOperation]:
    return isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Divide)


def is_addition(node: cst.CSTNode | None) -> TypeGuard[cst.BinaryOperation]:
    return isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Add)


def target_of(statement: cst.CSTNode) -> cst.BaseExpression | None:
    """The `x` of `x = value`. None for any other kind of statement."""
    return statement.targets[0].target if isinstance(statement, cst.Assign) else None


def updated_by(statement: cst.CSTNode) -> cst.BaseExpression | None:
    """The `x` of `x = value` or `x += value`."""
    return statement.target if isinstance(statement, cst.AugAssign) else target_of(statement)


def text_of(node: cst.CSTNode | None) -> str | bytes | None:
    """The value of a string literal."""
    return node.evaluated_value if isinstance(node, cst.SimpleString) else None


def key_of(node: cst.CSTNode | None) -> str | bytes | None:
    """The "a" of `x["a"]`."""
    index = node.slice[0].slice if isinstance(node, cst.Subscript) else None
    return text_of(index.value) if isinstance(index, cst.Index) else None


def imported_name(file: SourceFile, node: cst.CSTNode) -> str:
    """The full name of an imported object or of a call of one, as "torch.nn.Linear", or ""."""
    node = node.func if isinstance(node, cst.Call) else node
    if not dotted(node):
        return ""
    names = file.scope_of(node).get_qualified_names_for(node)
    return min((n.name for n in names if n.source is QualifiedNameSource.IMPORT), default="")


def bindings(scope: Scope, name: str) -> list[Assignment]:
    """The assignments of the name, in the scope where it is found. Empty for a builtin."""
    found = [each for each in scope[name] if isinstance(each, Assignment)]
    if found:
        return found
    # `import torch.nn` binds `torch`.
    outer = (each for each in scope.globals.assignments if isinstance(each, ImportAssignment))
    return [each for each in outer if each.name.partition(".")[0] == name]


def binding_scope(scope: Scope, name: str) -> Scope | None:
    return next((binding.scope for binding in bindings(scope, name)), None)


def chain_of(file: SourceFile, name: cst.Name, within: cst.CSTNode) -> cst.CSTNode:
    """The longest `name.a.b` that starts at a name."""
    chain: cst.CSTNode = name
    while chain is not within and isinstance(parent := file.parent(chain), cst.Attribute):
        chain = parent
    return chain


def reads(file: SourceFile, node: cst.CSTNode, only: str = "") -> Iterator[cst.Name]:
    """The variables that the code reads."""
    for name in (n for n in file.named(only) if file.holds(node, n)) if only else file.walk(node):
        if not isinstance(name, cst.Name) or name.value in ("True", "False", "None"):
            continue
        parent = file.parent(name)
        if name in (getattr(parent, "attr", None), getattr(parent, "keyword", None)):
            continue
        if isinstance(parent, cst.AugAssign) or not _binds(file, name):
            yield name


def variables_read(file: SourceFile, node: cst.CSTNode) -> set[str]:
    """The names that the code reads, without imports and builtins."""
    return {
        name.value
        for name in reads(file, node)
        if any(
            not isinstance(binding.node, cst.Import | cst.ImportFrom)
            for binding in bindings(file.scope_of(name), name.value)
        )
    }


def bound_in(file: SourceFile, statement: Statement) -> set[str]:
    """The variables that a statement assigns, except those local to a comprehension."""
    scope = file.scope_of(statement)
    names = (node for node in file.walk(statement) if isinstance(node, cst.Name))
    return {name.value for name in names if file.scope_of(name) is scope and _binds(file, name)}


def dependents(file: SourceFile, statements: Sequence[Statement]) -> list[cst.Name]:
    """The reads, outside these statements, of values that the statements may have assigned."""
    found = []
    scope, end = file.scope_of(statements[0]), file.end(statements[-1])
    for name in sorted(set().union(*(bound_in(file, each) for each in statements))):
        others = [
            file.start(binding.node)
            for binding in bindings(scope, name)
            if not any(file.holds(each, binding.node) for each in statements)
        ]
        for read in reads(file, file.module, name):
            if binding_scope(file.scope_of(read), name) is not binding_scope(scope, name):
                continue
            if any(file.holds(each, read) for each in statements):
                continue
            at = file.start(read)
            if not others or (at > end and not any(end < other < at for other in others)):
                found.append(read)
    return found


def assigned_value(file: SourceFile, name: cst.Name) -> cst.BaseExpression | None:
    """The expression that is assigned to this target, also in `a, b = x, y`."""
    statement = file.statement_of(name)
    if not isinstance(statement, cst.Assign):
        return None
    target, value = statement.targets[0].target, statement.value
    if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple):
        pairs = zip(target.elements, value.elements, strict=False)
        return next((right.value for left, right in pairs if left.value is name), None)
    return value if target is name else None


def latest_value(file: SourceFile, name: cst.Name) -> cst.BaseExpression | None:
    """The value that was last assigned to the variable, on the way to this read of it."""
    for statement in earlier_statements(file, file.statement_of(name)):
        if name.value in bound_in(file, statement):
            uses = (
                each
                for each in file.named(name.value)
                if statement in file.statements_around(each)[:1]
            )
            return next(filter(None, (assigned_value(file, each) for each in uses)), None)
    return None


def unused_name(file: SourceFile, wish: str) -> str:
    """`wish`, with a number added if the file has a variable of that name."""

    def is_free(name: str) -> bool:
        return all(getattr(file.parent(each), "attr", None) is each for each in file.named(name))

    return wish if is_free(wish) else next(filter(is_free, (f"{wish}_{n}" for n in count(2))))


def _binds(file: SourceFile, name: cst.Name) -> bool:
    return any(binding.node is name for binding in bindings(file.scope_of(name), name.value))
