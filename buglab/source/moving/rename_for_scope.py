"""Taking code to another place, so that each name in it still means the same object."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any, TypeVar, cast

import libcst as cst

from buglab.source.edits import Edit, NotApplicable
from buglab.source.imports import add_import, is_same_import
from buglab.source.moving.liveness import check_bound
from buglab.source.moving.name_resolution import Link, Meaning, link, meaning_at
from buglab.source.moving.slots import Slot
from buglab.source.names import Dotted, bindings, chain_of, dotted, reads
from buglab.source.place import Place

ANode = TypeVar("ANode", bound=cst.CSTNode)


class Carrier:
    def __init__(self, origin: Place, slot: Slot, may_pass: bool = False) -> None:
        """With `may_pass`, what the slot's function lacks is handed to it as a new parameter."""
        self._origin, self._slot, self._may_pass = origin, slot, may_pass
        pairs = list(zip(origin.frames[:-1], slot.place.frames[:-1], strict=False))
        self._common = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        self._imports: set[str] = set()
        self._passed: dict[Meaning, Meaning] = {}  # each new parameter, and its argument
        self.edits: list[Edit] = []  # the imports and parameters that the carried code needs

    @property
    def optional(self) -> list[str]:
        """The new parameters at the slot, which the function's other callers leave at None."""
        return [each.name for each in self._passed if each.scope is self._slot.place.frame.scope]

    def carry(self, node: ANode, copy: ANode | None = None, own: Collection[str] = ()) -> ANode:
        """Rename the variables in `node`, or in its `copy`, for the slot. Names in `own` stay."""
        file, spelt = self._origin.file, {}
        for name in reads(file, node):
            inner = (b.node for b in bindings(file.scope_of(name), name.value))
            binders = (file.parent(each) for each in inner if file.holds(node, each))
            if name.value in own or any(isinstance(b, _BINDS_FIRST) for b in binders):
                continue
            parts = dotted(chain := chain_of(file, name, node))
            if (text := self.spell(parts)) != ".".join(parts):
                spelt[chain] = cst.parse_expression(text)
        return cast(ANode, (copy or node).visit(_Respelling(spelt)))

    def spell(self, parts: Dotted) -> str:
        """What is called `parts` at the origin, as it is called at the slot."""
        origin, target = self._origin.frames, self._slot.place.frames
        meaning = meaning_at(origin[-1].file, origin[-1].statement, parts)
        for caller, callee in reversed(list(pairwise(origin[self._common :]))):
            if meaning.scope is callee.scope and (joint := link(caller, callee)):
                meaning = meaning.in_caller(joint)
        check_bound(meaning, self._origin, self._slot, self._common)
        for caller, callee in pairwise(target[self._common :]):
            if joint := link(caller, callee):
                meaning = self._in_callee(meaning, joint)
        return ".".join(self._visible(meaning))

    def _in_callee(self, meaning: Meaning, joint: Link) -> Meaning:
        callee = joint.callee
        for parameter, argument in joint.arguments.items():
            if dotted(argument) and joint.caller.file.holds(joint.caller.statement, argument):
                given = meaning_at(joint.caller.file, argument, dotted(argument))
                for spelling in (meaning, meaning.unaliased()):
                    if (rest := spelling.within(given)) is not None:
                        return Meaning(callee.file, callee.scope, (parameter, *rest))
        at_hand = meaning_at(callee.file, callee.statement, meaning.parts).scope is meaning.scope
        if at_hand or meaning.import_line or meaning.constant or not self._may_pass:
            return meaning
        return self._pass(meaning, joint)

    def _pass(self, meaning: Meaning, joint: Link) -> Meaning:
        caller, callee = joint.caller, joint.callee
        size = max(len(meaning.parts) - 1, 1)  # `self.scheduler` of `self.scheduler.step`
        argument = Meaning(meaning.file, meaning.scope, meaning.parts[:size])
        parameter = Meaning(callee.file, callee.scope, argument.parts[-1:])
        seen = meaning_at(caller.file, joint.call, meaning.parts).scope
        if meaning.scope not in (seen, caller.scope) or bindings(callee.scope, parameter.name):
            return meaning
        if parameter not in self._passed:
            self._passed[parameter] = argument
            self.edits += joint.passing(parameter.name, ".".join(argument.parts))
        if self._passed[parameter] != argument:
            return meaning
        return Meaning(callee.file, callee.scope, meaning.parts[size - 1 :])

    def _visible(self, meaning: Meaning) -> Dotted:
        frame = self._slot.place.frame
        here = meaning_at(frame.file, frame.statement, meaning.parts)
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


class _Respelling(cst.CSTTransformer):
    def __init__(self, spelt: dict[cst.CSTNode, cst.BaseExpression]) -> None:
        self._spelt = spelt

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._spelt.get(original_node, updated_node)
