"""The imports that edited code needs."""

import libcst as cst
from libcst.metadata import Assignment

from buglab.source.edits import Edit, Insert, parse_line
from buglab.source.file import SourceFile, statements_in, work_of
from buglab.source.names import binding_scope, bindings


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
    """What the torch module is called at a node, and the import that this needs, if any."""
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
