"""Moving statements, across loops, branches and functions."""

from collections.abc import Sequence

import libcst as cst

from buglab.mutation.carrier import Carrier
from buglab.mutation.change import NotApplicable
from buglab.mutation.place import Span
from buglab.mutation.roles import check_separable
from buglab.mutation.script import Script
from buglab.mutation.slots import Slot
from buglab.mutation.source.edits import Edit, Insert, Remove, as_line
from buglab.mutation.source.file import SourceFile, Statement, statements_in
from buglab.mutation.source.names import bindings, bound_in, dependents, reads


def move(script: Script, span: Span, slots: Sequence[Slot], keep_if: bool = True) -> list[Edit]:
    """To the first slot where the statements still mean the same.

    An `if` that holds nothing else goes along, unless the slot has a condition of its own.
    """
    check_separable(script, span)
    refusals = []
    for may_pass in (False, True):
        for slot in slots:
            guarded = _with_its_if(span) if keep_if and not _enters_branch(span, slot) else None
            for chosen in filter(None, (guarded, span)):
                try:
                    return _moved(chosen, slot, may_pass)
                except NotApplicable as refusal:
                    refusals.append(refusal)
    raise (
        refusals[0]
        if refusals
        else NotApplicable("one statement does both, so no gap lies between")
    )


def _moved(span: Span, slot: Slot, may_pass: bool) -> list[Edit]:
    file = span.file
    if any(slot.place.inside(statement) for statement in span.statements):
        raise NotApplicable("one statement does both, so no gap lies between")
    _check_results(span, slot)
    carrier = Carrier(span.place, slot, may_pass)
    lines = [carrier.carry(each, as_line(file, each)) for each in span.statements]
    if carrier.optional:
        test = " and ".join(f"{name} is not None" for name in carrier.optional)
        lines = [cst.If(cst.parse_expression(test), cst.IndentedBlock(lines))]  # type: ignore[arg-type]
    removals = [Remove(file, statement) for statement in span.statements]
    return [*removals, *carrier.edits, Insert(slot.file, slot.place.statement, lines, slot.after)]  # type: ignore[arg-type]


def _check_results(span: Span, slot: Slot) -> None:
    """What the statements assign must still be there for its readers, and must hide nothing."""
    file, target = span.file, slot.place.statement
    scope = slot.file.scope_of(target)
    same_scope = scope is file.scope_of(span.statements[0])
    left = _branches(file, span.statements[0])
    entered = [block for block in _branches(slot.file, target) if block not in left]
    for read in dependents(file, span.statements):
        in_time = same_scope and file.start(read) >= slot.position
        if not in_time or not all(file.holds(block, read) for block in entered):
            raise NotApplicable(f"other code needs `{read.value}`, which the statement sets")
    for name in sorted(set().union(*(bound_in(file, each) for each in span.statements))):
        if not same_scope and _in_use(slot, name):
            raise NotApplicable(f"`{name}` means something else where the statement would go")


def _in_use(slot: Slot, name: str) -> bool:
    """The variable of a loop that is over is free again."""
    file, target = slot.file, slot.place.statement
    scope = file.scope_of(target)
    loops = [file.statement_of(b.node) for b in bindings(scope, name) if b.scope is scope]
    over = [s for s in loops if isinstance(s, cst.For) and not file.holds(s.body, target)]
    return any(
        read.value == name
        and file.scope_of(read) is scope
        and not any(file.holds(loop, read) for loop in over)
        for read in reads(file, slot.place.frame.function or file.module)
    )


def _branches(file: SourceFile, statement: Statement) -> list[cst.CSTNode]:
    blocks = (node for node in file.outward(statement) if isinstance(node, cst.BaseSuite))
    return [block for block in blocks if isinstance(file.parent(block), cst.If | cst.Else)]


def _enters_branch(span: Span, slot: Slot) -> bool:
    own = slot.place.levels[slot.place.shared(span.place) : -1]
    return any(isinstance(level.statement, cst.If) for level in own)


def _with_its_if(span: Span) -> Span | None:
    outer = span.file.statements_around(span.statements[0])[1:2]
    if not outer or not isinstance(guard := outer[0], cst.If) or guard.orelse:
        return None
    if statements_in(guard.body) != span.statements:
        return None
    return Span(span.place.at(guard), [guard], span.events)
