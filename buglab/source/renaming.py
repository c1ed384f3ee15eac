"""Renames the variables in moved code, so that each still refers to the same object."""

import builtins
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar, cast

import libcst as cst
from libcst.metadata import Assignment, Scope

from buglab.source.calls import Link, link
from buglab.source.edits import Edit, NotApplicable, add_import, import_line, is_same_import
from buglab.source.file import Position, SourceFile
from buglab.source.script import CallPath, Frame, Slot
from buglab.source.syntax import Dotted, binding_scope, bindings, chain_of, dotted, reads

ANode = TypeVar("ANode", bound=cst.CSTNode)


@dataclass(frozen=True)
class Meaning:
    """What a dotted name refers to: the scope that binds its first part, and its parts there."""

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
        """The attributes that lead from `other` to this, or None if this is not inside `other`."""
        size = len(other.parts)
        is_part = self.scope is other.scope and self.parts[:size] == other.parts
        return self.parts[size:] if is_part else None

    def unaliased(self) -> "Meaning":
        """After `net = self.model`, `net` means `self.model`."""
        value = self._only_value()
        if value is None or not dotted(value) or dotted(value)[0] == self.name:
            return self
        return _meaning_at(self.file, value, (*dotted(value), *self.parts[1:]))

    def in_caller(self, call_link: Link) -> "Meaning":
        """Trace a local variable of the called function back to the caller's argument."""
        source = self if self.name in call_link.arguments else self.unaliased()
        value = call_link.arguments.get(source.name) if source.scope is self.scope else None
        if value is None:
            return source
        is_default = self.file.holds(call_link.function.params, value)
        file, rest = self.file if is_default else call_link.caller.file, source.parts[1:]
        if _is_constant(value):
            return Meaning(file, None, (file.code(value), *rest))
        return _meaning_at(file, value, (*dotted(value), *rest)) if dotted(value) else source

    def _bindings(self) -> list[Assignment]:
        return [] if self.scope is None else bindings(self.scope, self.name)

    def _only_value(self) -> cst.BaseExpression | None:
        """The `x` of `name = x`, if nothing else binds the name."""
        found = self._bindings()
        target = self.file.parent(found[0].node) if len(found) == 1 else None
        statement = self.file.parent(target) if isinstance(target, cst.AssignTarget) else target
        return statement.value if isinstance(statement, cst.Assign | cst.AnnAssign) else None


def _meaning_at(file: SourceFile, node: cst.CSTNode, parts: Dotted) -> Meaning:
    scope = file.scope_of(node)
    found = binding_scope(scope, parts[0])
    if found is None and parts[0].isidentifier() and not hasattr(builtins, parts[0]):
        found = scope.globals  # put there by `import *` or by `exec`
    return Meaning(file, found, parts)


def _is_constant(node: cst.CSTNode) -> bool:
    is_word = dotted(node) in (("True",), ("False",), ("None",))
    return is_word or isinstance(node, cst.BaseNumber | cst.SimpleString)


class Carrier:
    """Rewrites code from `origin` so that it means the same at `slot`.

    For example, `opt.step()` inside `train(opt)` becomes `optimizer.step()` in a caller that wrote
    `train(optimizer)`. Raises `NotApplicable` if a variable cannot be reached from the slot.
    """

    def __init__(self, origin: CallPath, slot: Slot, may_pass: bool = False) -> None:
        """With `may_pass`, an object that the slot's function lacks becomes a new parameter."""
        self._origin, self._slot, self._may_pass = origin, slot, may_pass
        pairs = list(zip(origin.frames[:-1], slot.path.frames[:-1], strict=False))
        self._common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        self._imports: set[str] = set()
        self._passed: dict[Meaning, Meaning] = {}  # each new parameter, and its argument
        self.edits: list[Edit] = []  # the imports and parameters that the carried code needs

    @property
    def optional(self) -> list[str]:
        """The new parameters at the slot, which the function's other callers leave at None."""
        return [each.name for each in self._passed if each.scope is self._slot.path.frame.scope]

    def carry(self, node: ANode, copy: ANode | None = None, own: Collection[str] = ()) -> ANode:
        """Rename the variables in `node`, or in its `copy`, for the slot. Names in `own` stay."""
        file, renamed = self._origin.file, {}
        for name in reads(file, node):
            inner = (b.node for b in bindings(file.scope_of(name), name.value))
            binders = (file.parent(each) for each in inner if file.holds(node, each))
            if name.value in own or any(isinstance(b, _BINDS_FIRST) for b in binders):
                continue
            parts = dotted(chain := chain_of(file, name, node))
            if (text := self.spell(parts)) != ".".join(parts):
                renamed[chain] = cst.parse_expression(text)
        return cast(ANode, (copy or node).visit(_Renamer(renamed)))

    def spell(self, parts: Dotted) -> str:
        """The name, at the slot, of the object that is called `parts` at the origin."""
        origin, target = self._origin.frames, self._slot.path.frames
        meaning = _meaning_at(origin[-1].file, origin[-1].statement, parts)
        for caller, callee in reversed(list(pairwise(origin[self._common :]))):
            if meaning.scope is callee.scope and (call_link := link(caller, callee)):
                meaning = meaning.in_caller(call_link)
        _check_same_value(meaning, self._origin, self._slot, self._common)
        for caller, callee in pairwise(target[self._common :]):
            if call_link := link(caller, callee):
                meaning = self._in_callee(meaning, call_link)
        return ".".join(self._visible(meaning))

    def _in_callee(self, meaning: Meaning, call_link: Link) -> Meaning:
        callee = call_link.callee
        for parameter, argument in call_link.arguments.items():
            if dotted(argument) and call_link.caller.file.holds(
                call_link.caller.statement, argument
            ):
                given = _meaning_at(call_link.caller.file, argument, dotted(argument))
                for spelling in (meaning, meaning.unaliased()):
                    if (rest := spelling.within(given)) is not None:
                        return Meaning(callee.file, callee.scope, (parameter, *rest))
        is_visible = (
            _meaning_at(callee.file, callee.statement, meaning.parts).scope is meaning.scope
        )
        if is_visible or meaning.import_line or meaning.constant or not self._may_pass:
            return meaning
        return self._pass(meaning, call_link)

    def _pass(self, meaning: Meaning, call_link: Link) -> Meaning:
        caller, callee = call_link.caller, call_link.callee
        size = max(len(meaning.parts) - 1, 1)  # `self.scheduler` of `self.scheduler.step`
        argument = Meaning(meaning.file, meaning.scope, meaning.parts[:size])
        parameter = Meaning(callee.file, callee.scope, argument.parts[-1:])
        seen = _meaning_at(caller.file, call_link.call, meaning.parts).scope
        if meaning.scope not in (seen, caller.scope) or bindings(callee.scope, parameter.name):
            return meaning
        if parameter not in self._passed:
            self._passed[parameter] = argument
            self.edits += call_link.passing(parameter.name, ".".join(argument.parts))
        if self._passed[parameter] != argument:
            return meaning
        return Meaning(callee.file, callee.scope, meaning.parts[size - 1 :])

    def _visible(self, meaning: Meaning) -> Dotted:
        frame = self._slot.path.frame
        here = _meaning_at(frame.file, frame.statement, meaning.parts)
        is_passed = meaning.scope is frame.scope and meaning.name in self.optional
        if is_passed or here.scope is meaning.scope:
            return meaning.parts
        if line := meaning.import_line:
            if is_same_import(line, here.import_line):
                return meaning.parts
            if not bindings(frame.scope, meaning.name):
                self.edits += [] if line in self._imports else [add_import(frame.file, line)]
                self._imports.add(line)
                return meaning.parts
        if meaning.constant:
            return (meaning.constant, *meaning.parts[1:])
        raise NotApplicable(f"`{meaning.name}` is out of scope where the statement would go")


# Code that binds a name in one of these ways does not need it from outside.
_BINDS_FIRST = (cst.For, cst.CompFor, cst.Element, cst.AsName, cst.Parameters, cst.NamedExpr)


class _Renamer(cst.CSTTransformer):
    def __init__(self, renamed: dict[cst.CSTNode, cst.BaseExpression]) -> None:
        self._renamed = renamed

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._renamed.get(original_node, updated_node)


def _check_same_value(meaning: Meaning, origin: CallPath, slot: Slot, common: int) -> None:
    """Refuse a move to where the variable is not set yet, or has another value."""
    name, file = meaning.name, meaning.file
    old, new = origin.frames[common], slot.path.frames[common]
    if meaning.scope is not old.scope or meaning.scope is not new.scope:
        return
    at = slot.position if new is slot.path.frame else file.start(new.node)
    was = file.start(old.statement if old is origin.frame else old.node)
    own = [b.node for b in bindings(old.scope, name) if file.scope_of(b.node) is old.scope]
    if own and not any(_bound_at(file, n) <= at and not _leaves_branch(old, new, n) for n in own):
        raise NotApplicable(f"`{name}` has no value yet where the statement would go")
    # `weight -= step` works in place, so `weight.grad` still refers to the same tensor.
    is_object = len(meaning.parts) > 1
    changes = [n for n in own if not (is_object and isinstance(file.parent(n), cst.AugAssign))]
    changes += [
        read
        for read in reads(file, old.function or file.module, name)
        if isinstance(file.statement_of(read), cst.Del) and not _is_owner(file, read)
    ]
    moving = old.statement if old is origin.frame else None
    for node in changes:
        if file.statement_of(node) is not moving and (
            min(at, was) < _bound_at(file, node) <= max(at, was)
        ):
            raise NotApplicable(f"`{name}` has another value where the statement would go")


def _is_owner(file: SourceFile, name: cst.Name) -> bool:
    return isinstance(file.parent(name), cst.Attribute | cst.Subscript)


def _bound_at(file: SourceFile, node: cst.CSTNode) -> Position:
    """An assignment binds when its statement ends; a loop or a `with` binds in its header."""
    statement = file.statement_of(node)
    is_small = isinstance(statement, cst.BaseSmallStatement)
    return file.end(statement) if is_small else file.start(node)


def _leaves_branch(old: Frame, new: Frame, binding: cst.CSTNode) -> bool:
    """Whether the variable is set in a branch that the statement moves out of."""
    blocks = branches_around(old.file, binding)
    return any(old.file.holds(b, old.node) and not old.file.holds(b, new.node) for b in blocks)


def branches_around(file: SourceFile, node: cst.CSTNode) -> list[cst.CSTNode]:
    """The bodies of the `if` and `else` branches that contain the node."""
    blocks = (outer for outer in file.outward(node) if isinstance(outer, cst.BaseSuite))
    return [block for block in blocks if isinstance(file.parent(block), cst.If | cst.Else)]
