"""What a dotted name refers to, followed through aliases and the arguments of calls."""

import builtins
from dataclasses import dataclass

import libcst as cst
from libcst.metadata import Assignment, ClassScope, Scope

from buglab.source.edits import Alter, Edit
from buglab.source.file import SourceFile
from buglab.source.imports import import_line
from buglab.source.names import Dotted, binding_scope, bindings, called_name, dotted, receiver
from buglab.source.place import Frame


@dataclass(frozen=True)
class Link:
    """How one frame called the next: which argument became which parameter."""

    caller: Frame
    callee: Frame
    call: cst.Call
    function: cst.FunctionDef

    @property
    def arguments(self) -> dict[str, cst.BaseExpression]:
        """The arguments by parameter name, without parameters that the function reassigns."""
        parameters = self.function.params
        positional = [*parameters.posonly_params, *parameters.params]
        named = [*positional, *parameters.kwonly_params]
        unpacks = any(argument.star for argument in self.call.args)
        found = {p.name.value: p.default for p in named if p.default and not unpacks}
        if (instance := self._instance()) is not None and positional:
            found[positional.pop(0).name.value] = instance
        for parameter, argument in zip(positional, self.call.args, strict=False):
            if argument.star or argument.keyword:
                break
            found[parameter.name.value] = argument.value
        found |= {a.keyword.value: a.value for a in self.call.args if a.keyword}
        scope = self.callee.scope
        kept = (p.name.value for p in named if len(bindings(scope, p.name.value)) == 1)
        return {name: found[name] for name in kept if name in found}

    def passing(self, name: str, value: str) -> list[Edit]:
        """Edits that add a parameter. It defaults to None, so that other callers still work."""
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        parameter = cst.Param(cst.Name(name), default=cst.Name("None"), equal=tight)
        argument = cst.Arg(cst.parse_expression(value), cst.Name(name), tight)

        def declared(old: cst.Parameters) -> cst.Parameters:
            if old.kwonly_params or isinstance(old.star_arg, cst.Param):
                return old.with_changes(kwonly_params=[*old.kwonly_params, parameter])
            return old.with_changes(params=[*old.params, parameter])

        def given(old: cst.Call) -> cst.Call:
            return old.with_changes(args=[*old.args, argument])

        return [
            Alter(self.callee.file, self.function.params, declared, witnessed=False),
            Alter(self.caller.file, self.call, given, witnessed=False),
        ]

    def _instance(self) -> cst.BaseExpression | None:
        file, instance = self.callee.file, receiver(self.call)
        in_class = isinstance(file.scope_of(self.function), ClassScope)
        static = any(dotted(d.decorator) == ("staticmethod",) for d in self.function.decorators)
        if not in_class or static or instance is None:
            return None
        if called_name(instance) == "super" and self.caller.function is not None:
            return next((each.name for each in self.caller.function.params.params), None)
        scope = self.caller.file.scope_of(self.call)
        named = bindings(scope, instance.value) if isinstance(instance, cst.Name) else []
        return None if any(isinstance(b.node, cst.ClassDef) for b in named) else instance


def link(caller: Frame, callee: Frame) -> Link | None:
    """Match a frame to its caller's call. None if a library or a wrapper lies between."""
    function = None if callee.detached or caller.detached else callee.function
    call = caller.call(function.name.value) if function else None
    return Link(caller, callee, call, function) if call and function else None


@dataclass(frozen=True)
class Meaning:
    file: SourceFile
    scope: Scope | None  # where the first part is bound; None for a builtin or a constant
    parts: Dotted

    @property
    def name(self) -> str:
        return self.parts[0]

    @property
    def constant(self) -> str:
        """The literal that the name always stands for, if there is one."""
        value = self._only_value()
        return self.file.code(value) if value is not None and _is_constant(value) else ""

    @property
    def import_line(self) -> str | None:
        lines = [import_line(self.file, binding) for binding in self._bindings()]
        return min(filter(None, lines), key=len) if lines and all(lines) else None

    def within(self, other: "Meaning") -> Dotted | None:
        """The attributes that lead from the other to this."""
        size = len(other.parts)
        is_part = self.scope is other.scope and self.parts[:size] == other.parts
        return self.parts[size:] if is_part else None

    def unaliased(self) -> "Meaning":
        """After `net = self.model`, `net` means `self.model`."""
        value = self._only_value()
        if value is None or not dotted(value) or dotted(value)[0] == self.name:
            return self
        return meaning_at(self.file, value, (*dotted(value), *self.parts[1:]))

    def in_caller(self, joint: Link) -> "Meaning":
        """A local of the function that was called, traced to where it came from."""
        source = self if self.name in joint.arguments else self.unaliased()
        value = joint.arguments.get(source.name) if source.scope is self.scope else None
        if value is None:
            return source
        is_default = self.file.holds(joint.function.params, value)
        file, rest = self.file if is_default else joint.caller.file, source.parts[1:]
        if _is_constant(value):
            return Meaning(file, None, (file.code(value), *rest))
        return meaning_at(file, value, (*dotted(value), *rest)) if dotted(value) else source

    def _bindings(self) -> list[Assignment]:
        return [] if self.scope is None else bindings(self.scope, self.name)

    def _only_value(self) -> cst.BaseExpression | None:
        """The `x` of `name = x`, if nothing else binds the name."""
        found = self._bindings()
        target = self.file.parent(found[0].node) if len(found) == 1 else None
        statement = self.file.parent(target) if isinstance(target, cst.AssignTarget) else target
        return statement.value if isinstance(statement, cst.Assign | cst.AnnAssign) else None


def meaning_at(file: SourceFile, node: cst.CSTNode, parts: Dotted) -> Meaning:
    scope = file.scope_of(node)
    found = binding_scope(scope, parts[0])
    if found is None and parts[0].isidentifier() and not hasattr(builtins, parts[0]):
        found = scope.globals  # put there by `import *` or by `exec`
    return Meaning(file, found, parts)


def _is_constant(node: cst.CSTNode) -> bool:
    is_word = dotted(node) in (("True",), ("False",), ("None",))
    return is_word or isinstance(node, cst.BaseNumber | cst.SimpleString)
