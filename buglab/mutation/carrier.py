"""Taking code to another place, so that each name in it still means the same object."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import Scope

from buglab.mutation.calls import Link, link
from buglab.mutation.change import NotApplicable
from buglab.mutation.place import Frame, Place
from buglab.mutation.slots import Slot
from buglab.mutation.source import names
from buglab.mutation.source.edits import Edit
from buglab.mutation.source.file import SourceFile
from buglab.mutation.source.names import Dotted, bindings, dotted, home

ANode = TypeVar("ANode", bound=cst.CSTNode)


@dataclass(frozen=True)
class _Meaning:
    file: SourceFile
    scope: Scope | None  # where the first part is bound; None for a builtin or a constant
    parts: Dotted


class Carrier:
    def __init__(self, origin: Place, slot: Slot, may_pass: bool = False) -> None:
        """With `may_pass`, what the slot's function lacks is handed to it as a new parameter."""
        self._origin, self._slot, self._may_pass = origin, slot, may_pass
        self._scope = slot.file.scope_of(slot.place.statement)
        pairs = list(zip(origin.frames[:-1], slot.place.frames[:-1], strict=False))
        self._common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        self._imports: set[str] = set()
        self._passed: dict[tuple[cst.FunctionDef, str], _Meaning] = {}
        self.edits: list[Edit] = []  # the imports and parameters that the carried code needs
        self.optional: list[str] = []  # new parameters, which other callers leave at None

    def carry(self, node: ANode, copy: ANode | None = None) -> ANode:
        """`copy` is `node` in another wrapping, sharing its expressions."""
        file, spelt = self._origin.file, {}
        for name in names.reads(file, node):
            own = bindings(file.scope_of(name), name.value)
            if any(file.holds(node, binding.node) for binding in own) and not isinstance(
                file.parent(name), cst.AugAssign
            ):
                continue
            chain: cst.CSTNode = name
            while isinstance(parent := file.parent(chain), cst.Attribute) and chain is not node:
                chain = parent
            if (text := self.spell(dotted(chain))) != ".".join(dotted(chain)):
                spelt[chain] = cst.parse_expression(text)
        result: ANode = (copy or node).visit(_Respelling(spelt))  # type: ignore[assignment]
        return result

    def spell(self, parts: Dotted) -> str:
        """What is called `parts` at the origin, as it is called at the slot."""
        origin, target = self._origin.frames, self._slot.place.frames
        meaning = _meaning(origin[-1], parts)
        for caller, callee in reversed(list(pairwise(origin[self._common :]))):
            if meaning.scope is _scope(callee):
                meaning = _in_caller(meaning, link(caller, callee))
        self._check_bound(meaning)
        for caller, callee in pairwise(target[self._common :]):
            if joint := link(caller, callee):
                meaning = self._in_callee(meaning, joint)
        return ".".join(self._visible(meaning))

    def _in_callee(self, meaning: _Meaning, joint: Link) -> _Meaning:
        file, scope = joint.callee.file, _scope(joint.callee)
        for parameter, argument in joint.arguments.items():
            given = _meaning(joint.caller, dotted(argument)) if dotted(argument) else None
            if given and meaning == replace(given, parts=meaning.parts):
                size = len(given.parts)
                if meaning.parts[:size] == given.parts:
                    return _Meaning(file, scope, (parameter, *meaning.parts[size:]))
        name = meaning.parts[0]
        reachable = home(scope, name) is meaning.scope or meaning.scope is None
        if reachable or not self._may_pass or _import_of(meaning):
            return meaning
        held = (
            meaning.scope is _scope(joint.caller)
            or _meaning(joint.caller, meaning.parts) == meaning
        )
        # Pass `self.scheduler`, not `self`.
        size = max(len(meaning.parts) - 1, 1)
        value, parameter = meaning.parts[:size], meaning.parts[size - 1]
        if not held or bindings(scope, parameter):
            return meaning
        known = self._passed.setdefault(
            (joint.function, parameter), new := replace(meaning, parts=value)
        )
        if known is new:
            self.edits += joint.passing(parameter, ".".join(value))
        return (
            _Meaning(file, scope, (parameter, *meaning.parts[size:])) if known == new else meaning
        )

    def _visible(self, meaning: _Meaning) -> Dotted:
        name, file = meaning.parts[0], self._slot.file
        if meaning.scope is self._scope and (self._slot.place.frame.function, name) in self._passed:
            self.optional += [] if name in self.optional else [name]
            return meaning.parts
        here = bindings(self._scope, name)
        if home(self._scope, name) is meaning.scope:
            return meaning.parts
        if line := _import_of(meaning):
            if any(_same_import(line, names.import_line(file, each)) for each in here):
                return meaning.parts
            if not here:
                self.edits += [] if line in self._imports else [names.add_import(file, line)]
                self._imports.add(line)
                return meaning.parts
        if constant := _constant(meaning):
            return (constant, *meaning.parts[1:])
        raise NotApplicable(f"`{name}` is out of scope where the statement would go")

    def _check_bound(self, meaning: _Meaning) -> None:
        """In the frame that both places share, the name must have its value by then."""
        name, file = meaning.parts[0], meaning.file
        old, new = self._origin.frames[self._common], self._slot.place.frames[self._common]
        if meaning.scope is not _scope(old) or meaning.scope is not _scope(new):
            return
        in_frame = new is self._slot.place.frame
        at = self._slot.position if in_frame else file.start(new.node)
        was = file.start(old.node) if old is not self._origin.frame else file.end(old.statement)
        own = [b.node for b in bindings(_scope(old), name) if file.scope_of(b.node) is _scope(old)]
        # An assignment binds when its statement ends; a loop or a `with` binds in its header.
        places = {node: _bound_at(file, node) for node in own}
        if own and not any(places[n] <= at and not _left(old, new, n) for n in own):
            raise NotApplicable(f"`{name}` has no value yet where the statement would go")
        deleted = [
            file.end(read)
            for read in names.reads(file, old.function or file.module)
            if read.value == name and isinstance(file.statement_of(read), cst.Del)
        ]
        if any(min(at, was) < place <= max(at, was) for place in (*places.values(), *deleted)):
            raise NotApplicable(f"`{name}` has another value where the statement would go")


def _bound_at(file: SourceFile, node: cst.CSTNode) -> tuple[int, int]:
    statement = file.statement_of(node)
    return (
        file.end(statement) if isinstance(statement, cst.BaseSmallStatement) else file.start(node)
    )


def _left(old: Frame, new: Frame, binding: cst.CSTNode) -> bool:
    """Is the binding in a branch that the statement moves out of?"""
    file = old.file
    return any(
        isinstance(block, cst.BaseSuite)
        and isinstance(file.parent(block), cst.If | cst.Else)
        and file.holds(block, old.node)
        and not file.holds(block, new.node)
        for block in file.outward(binding)
    )


def _scope(frame: Frame) -> Scope:
    return frame.file.scope_of(frame.statement)


def _meaning(frame: Frame, parts: Dotted) -> _Meaning:
    return _Meaning(frame.file, home(_scope(frame), parts[0]), parts)


def _in_caller(meaning: _Meaning, joint: Link | None) -> _Meaning:
    name, rest = meaning.parts[0], meaning.parts[1:]
    if joint is None:
        return meaning
    if (value := joint.arguments.get(name)) is not None:
        if _is_constant(value):
            return _Meaning(meaning.file, None, (meaning.file.code(value), *rest))
        is_default = meaning.file.holds(joint.function.params, value)
        if parts := dotted(value):
            frame = Frame(meaning.file, joint.function) if is_default else joint.caller
            return _meaning(frame, (*parts, *rest))
    elif alias := dotted(_only_value(meaning)):
        aliased = _meaning(joint.callee, (*alias, *rest))
        return _in_caller(aliased, joint) if aliased.scope is meaning.scope else aliased
    return meaning


def _only_value(meaning: _Meaning) -> cst.BaseExpression | None:
    """The `x` of `name = x`, if nothing else binds the name."""
    found = bindings(meaning.scope, meaning.parts[0]) if meaning.scope is not None else []
    target = meaning.file.parent(found[0].node) if len(found) == 1 else None
    statement = meaning.file.parent(target) if isinstance(target, cst.AssignTarget) else target
    return statement.value if isinstance(statement, cst.Assign | cst.AnnAssign) else None


def _constant(meaning: _Meaning) -> str:
    value = _only_value(meaning)
    return meaning.file.code(value) if value is not None and _is_constant(value) else ""


def _is_constant(node: cst.CSTNode) -> bool:
    is_word = dotted(node) in (("True",), ("False",), ("None",))
    return is_word or isinstance(node, cst.BaseNumber | cst.SimpleString)


def _import_of(meaning: _Meaning) -> str | None:
    found = bindings(meaning.scope, meaning.parts[0]) if meaning.scope is not None else []
    lines = [names.import_line(meaning.file, binding) for binding in found]
    return min(filter(None, lines), key=len) if lines and all(lines) else None


def _same_import(one: str, other: str | None) -> bool:
    """`from torch import nn` and `import torch.nn as nn` are the same."""

    def imported(line: str) -> str:
        words = line.split()
        if words[0] == "from":
            return f"{words[1]}.{words[3]}"
        return words[1] if "as" in words else words[1].partition(".")[0]

    return other is not None and imported(one) == imported(other)


class _Respelling(cst.CSTTransformer):
    def __init__(self, spelt: dict[cst.CSTNode, cst.BaseExpression]) -> None:
        self._spelt = spelt

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._spelt.get(original_node, updated_node)
