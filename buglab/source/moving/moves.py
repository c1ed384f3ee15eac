"""Moving statements across loops, branches and functions, and deleting them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import libcst as cst

from buglab.source.edits import Edit, Insert, NotApplicable, Remove, as_line
from buglab.source.file import statements_in
from buglab.source.moving.liveness import check_attributes, check_results, is_in_use
from buglab.source.moving.rename_for_scope import Carrier
from buglab.source.moving.slots import Slot
from buglab.source.names import bound_in, called_name, dependents, dotted, reads
from buglab.source.place import Span
from buglab.source.roles import check_separable
from buglab.source.script import Script

Header: TypeAlias = cst.If | cst.For

_NO_GAP = "one statement does both, so no gap lies between"


def move(script: Script, span: Span, slots: Sequence[Slot], as_often: bool = True) -> list[Edit]:
    """Move the statements to the first slot where their names still mean the same.

    With `as_often`, the `if` or the small loop that they leave is repeated around them.
    """
    check_separable(script, span)
    refusal = None
    for may_pass in (False, True):
        for slot in slots:
            header = _header_left(span, slot) if as_often else None
            # Outside its loop, a loop's variable would stand for the last item alone.
            choices = [header] if isinstance(header, cst.For) else dict.fromkeys([header, None])
            for choice in choices:
                try:
                    check_attributes(script, span, slot)
                    return _moved(span, slot, choice, may_pass)
                except NotApplicable as error:
                    refusal = refusal or error
    raise refusal or NotApplicable(_NO_GAP)


def deletion(script: Script, span: Span) -> list[Edit]:
    check_separable(script, span)
    if used := dependents(span.file, span.statements):
        raise NotApplicable(f"other code needs `{used[0].value}`, which the statement sets")
    return [Remove(span.file, statement) for statement in span.statements]


def _moved(span: Span, slot: Slot, header: Header | None, may_pass: bool) -> list[Edit]:
    file = span.file
    if any(slot.place.inside(statement) for statement in span.statements):
        raise NotApplicable(_NO_GAP)
    check_results(span, slot)
    carrier = Carrier(span.place.at(header) if header else span.place, slot, may_pass)
    own = _variables(span, header) if isinstance(header, cst.For) else set()
    # What one of the statements sets for the next travels with them.
    kept = own.union(*(bound_in(file, each) for each in span.statements[:-1]))
    lines: list[Any] = [carrier.carry(each, as_line(file, each), kept) for each in span.statements]
    removed = span.statements
    if isinstance(header, cst.For):
        if any(is_in_use(slot, name) for name in own):
            raise NotApplicable("its loop's variable is in use where the statement would go")
        lines = [cst.For(header.target, carrier.carry(header.iter), cst.IndentedBlock(lines))]
    elif header is not None:
        lines = [cst.If(carrier.carry(header.test), cst.IndentedBlock(lines))]
        if not header.orelse and statements_in(header.body) == span.statements:
            removed, lines = [header], [carrier.carry(header, as_line(file, header))]
    if header is not None:  # what is set between the header and the statements stays behind
        for statement in span.statements:
            Carrier(span.place, slot, may_pass).carry(statement, own=kept)
    if carrier.optional:
        test = " and ".join(f"{name} is not None" for name in carrier.optional)
        lines = [cst.If(cst.parse_expression(test), cst.IndentedBlock(lines))]
    insert = Insert(slot.file, slot.place.statement, lines, slot.after)
    return [*(Remove(file, statement) for statement in removed), *carrier.edits, insert]


def _header_left(span: Span, slot: Slot) -> Header | None:
    file, first = span.file, span.statements[0]
    outer = next(iter(file.statements_around(first)[1:]), None)
    if not isinstance(outer, Header) or file.block_of(first) is not outer.body:
        return None
    if any(frame.file.holds(outer.body, frame.node) for frame in slot.place.frames):
        return None
    if isinstance(outer, cst.For):
        read = {name.value for each in span.statements for name in reads(file, each)}
        return outer if dotted(outer.iter) and read & _variables(span, outer) else None
    entered = slot.place.levels[slot.place.shared(span.place) : -1]
    if any(isinstance(level.statement, cst.If) for level in entered):
        return None  # the slot has a condition of its own
    is_alone = not outer.orelse and statements_in(outer.body) == span.statements
    return outer if is_alone or not any(map(_has_effect, file.walk(outer.test))) else None


def _variables(span: Span, loop: cst.For) -> set[str]:
    return {node.value for node in span.file.walk(loop.target) if isinstance(node, cst.Name)}


def _has_effect(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call | cst.NamedExpr) and called_name(node) != "len"
