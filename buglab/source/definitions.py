"""What a name in the user's code stands for: a library's function, or a definition of their own."""

from dataclasses import dataclass

import libcst as cst
from libcst.metadata import QualifiedNameSource

from buglab.source.file import SourceFile, statements_in
from buglab.source.names import bindings, dotted
from buglab.source.script import Script

_MOST_HOPS = 5  # through re-exports and base classes, which may form a circle


@dataclass(frozen=True)
class Definition:
    file: SourceFile
    node: cst.ClassDef | cst.FunctionDef

    def method(self, name: str) -> cst.FunctionDef | None:
        methods = (s for s in statements_in(self.node.body) if isinstance(s, cst.FunctionDef))
        return next((method for method in methods if method.name.value == name), None)


def imported_name(file: SourceFile, node: cst.CSTNode) -> str:
    """The full name of an import, or of a call of one: "torch.nn.Linear". Otherwise empty."""
    node = node.func if isinstance(node, cst.Call) else node
    if not dotted(node):
        return ""
    names = file.scope_of(node).get_qualified_names_for(node)
    return min((n.name for n in names if n.source is QualifiedNameSource.IMPORT), default="")


def definition_of(script: Script, file: SourceFile, node: cst.CSTNode) -> Definition | None:
    """The user's class or function that a name stands for, in any of their files."""
    found = bindings(file.scope_of(node), node.value) if isinstance(node, cst.Name) else []
    for _ in range(_MOST_HOPS if dotted(node) else 0):
        if len(found) == 1 and isinstance(found[0].node, cst.ClassDef | cst.FunctionDef):
            return Definition(file, found[0].node)
        module, _, name = imported_name(file, node).lstrip(".").rpartition(".")
        source = _module_file(script, module)
        if source is None or not source.named(name):
            break
        file, node = source, source.named(name)[-1]
        found = bindings(file.scope_of(node).globals, name)
    return None


def library_bases(script: Script, definition: Definition, hops: int = _MOST_HOPS) -> set[str]:
    """The imported classes that a class derives from, directly or through the user's own."""
    found = set()
    for argument in getattr(definition.node, "bases", ()):
        base = argument.value.value if isinstance(argument.value, cst.Subscript) else argument.value
        if (own := definition_of(script, definition.file, base)) is None:
            found.add(imported_name(definition.file, base))
        elif hops:
            found |= library_bases(script, own, hops - 1)
    return found


def is_module_class(script: Script, definition: Definition | None) -> bool:
    bases = library_bases(script, definition) if definition else ()
    return any(base.startswith("torch.nn.") for base in bases)


def class_around(file: SourceFile, node: cst.CSTNode) -> Definition | None:
    classes = (outer for outer in file.outward(node) if isinstance(outer, cst.ClassDef))
    return next((Definition(file, each) for each in classes), None)


def _module_file(script: Script, module: str) -> SourceFile | None:
    path = "/" + module.replace(".", "/")
    endings = f"{path}.py", f"{path}/__init__.py"
    names = (name for name in script.run.trace.user_files if f"/{name}".endswith(endings))
    name = min(names, key=len, default=None)
    return None if name is None else script.file_named(name)
