"""Checks that a move leaves no variable read before it is set, or after it has changed."""

from collections.abc import Iterator

import libcst as cst
from libcst.metadata import ClassScope

from buglab.source.edits import NotApplicable
from buglab.source.file import Position, SourceFile
from buglab.source.moving.name_resolution import Meaning
from buglab.source.moving.slots import Slot
from buglab.source.names import bindings, bound_in, dependents, reads
from buglab.source.place import Frame, Place, Span
from buglab.source.script import Script


def check_bound(meaning: Meaning, origin: Place, slot: Slot, common: int) -> None:
    """Refuse a move after which the name is unset, or has another value."""
    name, file = meaning.name, meaning.file
    old, new = origin.frames[common], slot.place.frames[common]
    if meaning.scope is not old.scope or meaning.scope is not new.scope:
        return
    at = slot.position if new is slot.place.frame else file.start(new.node)
    was = file.start(old.statement if old is origin.frame else old.node)
    own = [b.node for b in bindings(old.scope, name) if file.scope_of(b.node) is old.scope]
    if own and not any(_bound_at(file, n) <= at and not _left(old, new, n) for n in own):
        raise NotApplicable(f"`{name}` has no value yet where the statement would go")
    # `weight -= step` leaves `weight.grad` the same thing.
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


def check_results(span: Span, slot: Slot) -> None:
    """Refuse a move that takes a variable from its readers, or shadows another."""
    file = span.file
    same_scope = slot.place.frame.scope is span.place.frame.scope
    left = set(_branches(file, span.statements[0]))
    entered = set(_branches(slot.file, slot.place.statement)) - left
    for read in dependents(file, span.statements):
        in_time = same_scope and file.start(read) >= slot.position
        if not in_time or not all(file.holds(block, read) for block in entered):
            raise NotApplicable(f"other code needs `{read.value}`, which the statement sets")
    for name in sorted(set().union(*(bound_in(file, each) for each in span.statements))):
        if not same_scope and is_in_use(slot, name):
            raise NotApplicable(f"`{name}` means something else where the statement would go")


def check_attributes(script: Script, span: Span, slot: Slot) -> None:
    """Refuse to move code above the place in the loop that first sets an attribute it reads."""
    loops = span.place.shared_loops(slot.place)
    if not loops or not slot.place.precedes(span.place):
        return
    loop = span.place.levels[loops[0]]
    looping: set[cst.CSTNode | None] = {loop.statement}
    for place in script.all_places:
        if place.shared(span.place) > loops[0]:
            looping.update(frame.function for frame in place.frames[loop.frame + 1 :])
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


def is_in_use(slot: Slot, name: str) -> bool:
    """Is the name read in the slot's function, outside other loops that bind it?"""
    file, frame = slot.file, slot.place.frame
    own = [file.statement_of(b.node) for b in bindings(frame.scope, name) if b.scope is frame.scope]
    apart = [s for s in own if isinstance(s, cst.For) and not file.holds(s.body, frame.statement)]
    return any(
        file.scope_of(read) is frame.scope and not any(file.holds(loop, read) for loop in apart)
        for read in reads(file, frame.function or file.module, name)
    )


def _is_owner(file: SourceFile, name: cst.Name) -> bool:
    return isinstance(file.parent(name), cst.Attribute | cst.Subscript)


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


def _bound_at(file: SourceFile, node: cst.CSTNode) -> Position:
    """An assignment binds when its statement ends; a loop or a `with` binds in its header."""
    statement = file.statement_of(node)
    is_small = isinstance(statement, cst.BaseSmallStatement)
    return file.end(statement) if is_small else file.start(node)


def _left(old: Frame, new: Frame, binding: cst.CSTNode) -> bool:
    """Is the binding in a branch that the statement moves out of?"""
    blocks = _branches(old.file, binding)
    return any(old.file.holds(b, old.node) and not old.file.holds(b, new.node) for b in blocks)


def _branches(file: SourceFile, node: cst.CSTNode) -> list[cst.CSTNode]:
    blocks = (outer for outer in file.outward(node) if isinstance(outer, cst.BaseSuite))
    return [block for block in blocks if isinstance(file.parent(block), cst.If | cst.Else)]
