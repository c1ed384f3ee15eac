"""How one frame called the next: which argument became which parameter."""

from dataclasses import dataclass

import libcst as cst
from libcst.metadata import ClassScope

from buglab.source.edits import Alter, Edit
from buglab.source.names import bindings, called_name, dotted, receiver
from buglab.source.place import Frame


@dataclass(frozen=True)
class Link:
    caller: Frame
    callee: Frame
    call: cst.Call
    function: cst.FunctionDef

    @property
    def arguments(self) -> dict[str, cst.BaseExpression]:
        """By parameter, without those that the function gives another value."""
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
        """A new parameter. It has a default, so that the function's other callers still work."""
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
    """None where the call is not a plain one: a library or a wrapper may lie between."""
    function = None if callee.detached or caller.detached else callee.function
    call = caller.call(function.name.value) if function else None
    return Link(caller, callee, call, function) if call and function else None
