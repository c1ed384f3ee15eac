"""What names mean: which are read, which are bound, and where."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import libcst as cst
from libcst.metadata import Assignment, ImportAssignment, Scope

from buglab.mutation.source.edits import Edit, Insert, parse_line
from buglab.mutation.source.file import SourceFile, Statement, statements_in

# `self.model.head` is ("self", "model", "head").
Dotted: TypeAlias = tuple[str, ...]


def dotted(node: cst.CSTNode | None) -> Dotted:
    """Empty unless the node is a name, or attributes of one."""
    if isinstance(node, cst.Attribute):
        return (*base, node.attr.value) if (base := dotted(node.value)) else ()
    return (node.value,) if isinstance(node, cst.Name) else ()


def called_name(call: cst.CSTNode | None) -> str:
    """The `f` of `f()` and of `x.f()`."""
    function = call.func if isinstance(call, cst.Call) else None
    name = function.attr if isinstance(function, cst.Attribute) else function
    return name.value if isinstance(name, cst.Name) else ""


def receiver(call: cst.CSTNode | None) -> cst.BaseExpression | None:
    """The `x` of `x.f()`."""
    is_method = isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute)
    return call.func.value if is_method else None  # type: ignore[union-attr]


def bindings(scope: Scope, name: str) -> list[Assignment]:
    """All that bind the name, in the one scope where it is found. None for a builtin."""
    found = [each for each in scope[name] if isinstance(each, Assignment)]
    if found:
        return found
    # `import torch.nn` binds `torch`.
    outer = (each for each in scope.globals.assignments if isinstance(each, ImportAssignment))
    return [each for each in outer if each.name.partition(".")[0] == name]


def home(scope: Scope, name: str) -> Scope | None:
    return next((binding.scope for binding in bindings(scope, name)), None)


def reads(file: SourceFile, node: cst.CSTNode) -> Iterator[cst.Name]:
    """The variables that the code reads."""
    for name in file.walk(node):
        if not isinstance(name, cst.Name) or name.value in ("True", "False", "None"):
            continue
        parent = file.parent(name)
        if name in (getattr(parent, "attr", None), getattr(parent, "keyword", None)):
            continue
        if isinstance(parent, cst.AugAssign) or not _binds(file, name):
            yield name


def bound_in(file: SourceFile, statement: Statement) -> set[str]:
    """The variables that a statement gives a value, comprehensions' own aside."""
    scope = file.scope_of(statement)
    names = (node for node in file.walk(statement) if isinstance(node, cst.Name))
    return {name.value for name in names if file.scope_of(name) is scope and _binds(file, name)}


def dependents(file: SourceFile, statements: Sequence[Statement]) -> list[cst.Name]:
    """The reads elsewhere that may take their value from these statements."""
    found = []
    scope, end = file.scope_of(statements[0]), file.end(statements[-1])
    for name in sorted(set().union(*(bound_in(file, each) for each in statements))):
        others = [
            file.start(binding.node)
            for binding in bindings(scope, name)
            if not any(file.holds(each, binding.node) for each in statements)
        ]
        for read in reads(file, file.module):
            if read.value != name or home(file.scope_of(read), name) is not home(scope, name):
                continue
            if any(file.holds(each, read) for each in statements):
                continue
            at = file.start(read)
            if not others or (at > end and not any(end < other < at for other in others)):
                found.append(read)
    return found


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


def add_import(file: SourceFile, line: str) -> Edit:
    """Below the file's first imports, because the order of those may matter."""
    top = statements_in(file.module)
    last = None
    for statement in top:
        if isinstance(statement, cst.Import | cst.ImportFrom):
            last = statement
        elif last is not None or statement is not top[0] or not isinstance(statement, cst.Expr):
            break
    anchor = last or statement
    return Insert(file, anchor, [parse_line(file, line)], after=last is not None, witnessed=False)


def torch_at(file: SourceFile, node: cst.CSTNode) -> tuple[str, list[Edit]]:
    """What the torch module is called at a node, and the import that this needs, if any."""
    scope = file.scope_of(node)
    if bindings(scope, "torch"):
        return "torch", []
    for binding in scope.globals.assignments:
        line = import_line(file, binding) if isinstance(binding, Assignment) else None
        if line == f"import torch as {binding.name}" and home(scope, binding.name) is scope.globals:
            return binding.name, []
    return "torch", [add_import(file, "import torch")]


def _binds(file: SourceFile, name: cst.Name) -> bool:
    return any(binding.node is name for binding in bindings(file.scope_of(name), name.value))
