"""Moves statements across loops, branches and functions, unless that would break a variable.

`beside`, `near` and `between` list the slots that a statement could go to, best first.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import libcst as cst
from libcst.metadata import ClassScope

from buglab.source.edits import Edit, Insert, NotApplicable, Remove, as_line
from buglab.source.file import SourceFile, Statement, statements_in
from buglab.source.renaming import Carrier, branches_around
from buglab.source.roles import applies_gradient, check_separable
from buglab.source.script import CallPath, Level, Script, Slot, Span
from buglab.source.syntax import bindings, bound_in, called_name, dependents, dotted, reads

Header: TypeAlias = cst.If | cst.For
_NO_GAP = "it would have to go into the middle of another statement"


def move(script: Script, span: Span, slots: Sequence[Slot], as_often: bool = True) -> list[Edit]:
    """Move the statements to the first slot where their variables keep their meaning.

    With `as_often`, an `if` or inner `for` that they leave is copied around them at the slot.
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
                    _check_attributes(script, span, slot)
                    return _moved(span, slot, choice, may_pass)
                except NotApplicable as error:
                    refusal = refusal or error
    raise refusal or NotApplicable(_NO_GAP)


def deletion(script: Script, span: Span) -> list[Edit]:
    """Delete the statements, unless they also do other work or set a variable that is needed."""
    check_separable(script, span)
    if used := dependents(span.file, span.statements):
        raise NotApplicable(f"other code needs `{used[0].value}`, which the statement sets")
    return [Remove(span.file, statement) for statement in span.statements]


def beside(anchor: CallPath, depths: list[int], after: bool) -> list[Slot]:
    """The slots next to the anchor's statement at each of these depths, except unreachable ones."""
    slots = []
    for depth in depths:
        level = anchor.levels[depth]
        if not (after and _jumps_over(anchor, depth)):
            slots.append(Slot(anchor.up_to(depth, _edge(level, after)), after))
    return slots


def near(anchor: CallPath, mover: CallPath, after: bool) -> list[Slot]:
    """The slots directly before or after `anchor` that put `mover` inside no further loop."""
    depth = anchor.shared(mover)
    if depth == len(mover.levels):
        return []
    depths = _inward(anchor, min(depth, len(anchor.levels) - 1))
    # Under the anchor's own conditions, the mover runs exactly when the anchor does.
    best = next((d for d in depths if not isinstance(anchor.levels[d].statement, cst.If)), depth)
    return beside(anchor, sorted(depths, key=lambda d: d != best), after)


def between(first: CallPath, second: CallPath, mover: CallPath) -> list[Slot]:
    """The slots after `first` and before `second`, those nearest to `mover`'s own block first."""
    depth = first.shared(second)
    slots = beside(first, _inward(first, depth, mover), after=True)
    if depth < len(first.levels):
        slots += beside(second, _inward(second, depth, mover), after=False)

    def distance(slot: Slot) -> tuple[int, int]:
        levels = len(slot.path.levels)
        return -min(slot.path.shared(mover), levels - 1), levels

    return sorted(slots, key=distance)


def loop_edge(path: CallPath, loop: int, after: bool) -> Slot:
    """The start of the body of the loop at this depth, or with `after` its end."""
    level = path.levels[loop]
    assert isinstance(level.statement, cst.For | cst.While)
    statement = statements_in(level.statement.body)[-1 if after else 0]
    return Slot(path.up_to(loop, statement), after)


def _inward(path: CallPath, start: int, mover: CallPath | None = None) -> list[int]:
    """The depths from `start` to the first loop that does not already contain `mover`."""
    depths = []
    for depth in range(start, len(path.levels)):
        depths.append(depth)
        if path.levels[depth].repeats and not (mover and path.shared(mover) > depth):
            break
    return depths


def _jumps_over(anchor: CallPath, depth: int) -> bool:
    """Whether a `return`, `raise`, `break` or `continue` skips the slot after this level."""
    level = anchor.levels[depth]
    in_loop = False
    for inner in anchor.levels[depth:]:
        if inner.frame != level.frame:
            break
        last = inner.statement if inner is level else inner.file.siblings(inner.statement)[-1]
        if isinstance(last, cst.Return | cst.Raise):
            return True
        if isinstance(last, cst.Break | cst.Continue) and not in_loop:
            return True
        in_loop |= inner.repeats
    return False


def _edge(level: Level, after: bool) -> Statement:
    """The statement to put a slot beside. A manual update of several lines is never split."""
    file, statement = level.file, level.statement
    siblings = file.siblings(statement)[:: 1 if after else -1]
    for neighbour in siblings[siblings.index(statement) + 1 :]:
        if not (applies_gradient(file, statement) and applies_gradient(file, neighbour)):
            break
        statement = neighbour
    return statement


def _moved(span: Span, slot: Slot, header: Header | None, may_pass: bool) -> list[Edit]:
    file = span.file
    if any(slot.path.inside(statement) for statement in span.statements):
        raise NotApplicable(_NO_GAP)
    _check_results(span, slot)
    carrier = Carrier(span.path.at(header) if header else span.path, slot, may_pass)
    own = _variables(span, header) if isinstance(header, cst.For) else set()
    # Variables that the statements set for each other keep their names.
    kept = own.union(*(bound_in(file, each) for each in span.statements[:-1]))
    lines: list[Any] = [carrier.carry(each, as_line(file, each), kept) for each in span.statements]
    removed = span.statements
    if isinstance(header, cst.For):
        if any(_is_in_use(slot, name) for name in own):
            raise NotApplicable(
                "the variable of its loop is already in use where the statement would go"
            )
        lines = [cst.For(header.target, carrier.carry(header.iter), cst.IndentedBlock(lines))]
    elif header is not None:
        lines = [cst.If(carrier.carry(header.test), cst.IndentedBlock(lines))]
        if not header.orelse and statements_in(header.body) == span.statements:
            removed, lines = [header], [carrier.carry(header, as_line(file, header))]
    if header is not None:  # refuse if they need a variable that is set after the header
        for statement in span.statements:
            Carrier(span.path, slot, may_pass).carry(statement, own=kept)
    if carrier.optional:
        test = " and ".join(f"{name} is not None" for name in carrier.optional)
        lines = [cst.If(cst.parse_expression(test), cst.IndentedBlock(lines))]
    insert = Insert(slot.file, slot.path.statement, lines, slot.after)
    return [*(Remove(file, statement) for statement in removed), *carrier.edits, insert]


def _header_left(span: Span, slot: Slot) -> Header | None:
    """The `if` or `for` that the statements would leave, if it should be copied with them."""
    file, first = span.file, span.statements[0]
    outer = next(iter(file.statements_around(first)[1:]), None)
    if not isinstance(outer, Header) or file.block_of(first) is not outer.body:
        return None
    if any(frame.file.holds(outer.body, frame.node) for frame in slot.path.frames):
        return None
    if isinstance(outer, cst.For):
        read = {name.value for each in span.statements for name in reads(file, each)}
        return outer if dotted(outer.iter) and read & _variables(span, outer) else None
    entered = slot.path.levels[slot.path.shared(span.path) : -1]
    if any(isinstance(level.statement, cst.If) for level in entered):
        return None  # the slot has a condition of its own
    is_alone = not outer.orelse and statements_in(outer.body) == span.statements
    return outer if is_alone or not any(map(_has_effect, file.walk(outer.test))) else None


def _variables(span: Span, loop: cst.For) -> set[str]:
    return {node.value for node in span.file.walk(loop.target) if isinstance(node, cst.Name)}


def _has_effect(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call | cst.NamedExpr) and called_name(node) != "len"


def _check_results(span: Span, slot: Slot) -> None:
    """Refuse a move that hides a variable from code that reads it, or overwrites another."""
    file = span.file
    same_scope = slot.path.frame.scope is span.path.frame.scope
    left = set(branches_around(file, span.statements[0]))
    entered = set(branches_around(slot.file, slot.path.statement)) - left
    for read in dependents(file, span.statements):
        in_time = same_scope and file.start(read) >= slot.position
        if not in_time or not all(file.holds(block, read) for block in entered):
            raise NotApplicable(f"other code needs `{read.value}`, which the statement sets")
    for name in sorted(set().union(*(bound_in(file, each) for each in span.statements))):
        if not same_scope and _is_in_use(slot, name):
            raise NotApplicable(f"`{name}` means something else where the statement would go")


def _check_attributes(script: Script, span: Span, slot: Slot) -> None:
    """Refuse to move code above the statement in the loop that first sets an attribute it reads."""
    loops = span.path.shared_loops(slot.path)
    if not loops or not slot.path.precedes(span.path):
        return
    loop = span.path.levels[loops[0]]
    looping: set[cst.CSTNode | None] = {loop.statement}
    for path in script.all_paths:
        if path.shared(span.path) > loops[0]:
            looping.update(frame.function for frame in path.frames[loop.frame + 1 :])
    nodes = (node for statement in span.statements for node in span.file.walk(statement))
    for name in sorted({node.attr.value for node in nodes if isinstance(node, cst.Attribute)}):
        stores = [(file, node) for file in script.files.values() for node in _stores(file, name)]
        others = [(f, n) for f, n in stores if not any(f.holds(s, n) for s in span.statements)]
        if (
            name not in ("grad", "data")
            and others
            and all(not looping.isdisjoint(file.outward(node)) for file, node in others)
        ):
            raise NotApplicable(f"`.{name}` has no value yet where the statement would go")


def _is_in_use(slot: Slot, name: str) -> bool:
    """Whether the slot's function reads the variable, other than in separate loops that set it."""
    file, frame = slot.file, slot.path.frame
    own = [file.statement_of(b.node) for b in bindings(frame.scope, name) if b.scope is frame.scope]
    apart = [s for s in own if isinstance(s, cst.For) and not file.holds(s.body, frame.statement)]
    return any(
        file.scope_of(read) is frame.scope and not any(file.holds(loop, read) for loop in apart)
        for read in reads(file, frame.function or file.module, name)
    )


def _stores(file: SourceFile, name: str) -> Iterator[cst.CSTNode]:
    for node in file.named(name):
        parent = file.parent(node)
        is_member = isinstance(parent, cst.Attribute) and parent.attr is node
        target = parent if is_member else node
        while isinstance(outer := file.parent(target), cst.Element | cst.Tuple):
            target = outer
        in_class = not is_member and isinstance(file.scope_of(node), ClassScope)
        if (is_member or in_class) and getattr(outer, "target", None) is target:
            yield node
