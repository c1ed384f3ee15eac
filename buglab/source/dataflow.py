"""Follows a value through variables, containers and returns."""

from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst
from libcst.metadata import ComprehensionScope

from buglab.source.calls import class_around, link
from buglab.source.file import SourceFile, statements_in
from buglab.source.script import CallPath, Frame
from buglab.source.syntax import (
    argument,
    assigned_value,
    binding_scope,
    bindings,
    bound_in,
    called_name,
    calls_within,
    dotted,
    key_of,
    reads,
    receiver,
    target_of,
)

COLLECTING = ("append", "appendleft", "extend", "add", "insert")
SPAWNERS = ("spawn", "start_processes")  # torch.multiprocessing's, which pass the rank
PARAMETER_METHODS = ("parameters", "named_parameters")


def reached_by(
    path: CallPath, node: cst.CSTNode, by_comparison: bool = False
) -> Iterator[CallPath]:
    """The path to this expression, then to each read of a value that is computed from it."""
    pending, seen = [(path.frames[:-1], Frame(path.file, node))], set()
    while pending:
        callers, frame = pending.pop()
        if frame.node in seen:
            continue
        seen.add(frame.node)
        file, statement = frame.file, frame.statement
        around = [n for n in file.outward(frame.node) if file.holds(statement, n)]
        if not by_comparison and any(isinstance(outer, cst.Comparison) for outer in around):
            continue
        yield CallPath((*callers, frame))
        if any(isinstance(outer, cst.Dict) for outer in around):
            continue  # the dict's other values do not depend on it
        parts = getattr(getattr(statement, "value", None), "elements", ())
        position = next((i for i, part in enumerate(parts) if part in around), None)
        if isinstance(statement, cst.Return):
            if not callers or not (call_link := link(callers[-1], frame)):
                continue
            callers, file = callers[:-1], callers[-1].file
            if position is None or file.parent(call_link.call) is not file.statement_of(
                call_link.call
            ):
                pending.append((callers, Frame(file, call_link.call)))
                continue
            statement = file.statement_of(call_link.call)
        for holder in _holders(statement, position):
            pending += ((callers, Frame(file, read)) for read in _reads_of(file, holder))


def reached_in_place(path: CallPath, tensor: cst.BaseExpression) -> Iterator[CallPath]:
    """As `reached_by`, for the later reads of a tensor that the code at `path` changes in place."""
    for read in _reads_of(path.file, tensor):
        yield from reached_by(path, read)


def _holders(statement: cst.CSTNode, position: int | None) -> list[cst.BaseExpression]:
    """The targets that receive the statement's value, or the item at `position` of that value."""
    targets: list[cst.BaseExpression]
    match statement:
        case cst.Assign():
            targets = [each.target for each in statement.targets]
        case cst.AugAssign() | cst.AnnAssign() | cst.For():
            targets = [statement.target]
        case cst.Expr(value=call) if called_name(call) in COLLECTING and (box := receiver(call)):
            targets = [box]
        case _:
            targets = []
    holders = []
    for target in targets:
        items = [each.value for each in getattr(target, "elements", ())]
        holders += (items if position is None else items[position : position + 1]) or [target]
    return list(map(_container, holders))


def _container(node: cst.BaseExpression) -> cst.BaseExpression:
    """Treat `values[i]` as all of `values`, but `record["loss"]` as a variable of its own."""
    while isinstance(node, cst.Subscript) and key_of(node) is None:
        node = node.value
    return node


def _reads_of(file: SourceFile, holder: cst.BaseExpression) -> Iterator[cst.CSTNode]:
    if isinstance(holder, cst.Name):
        yield from _reads_of_variable(file, holder)
        return
    first = next((node for node in file.walk(holder) if isinstance(node, cst.Name)), None)
    if first is None:
        return
    owner, scope = class_around(file, first), binding_scope(file.scope_of(first), first.value)
    for name in file.named(first.value):
        is_same = binding_scope(file.scope_of(name), name.value) is scope
        if is_same or (owner and owner == class_around(file, name)):
            yield from (n for n in file.outward(name) if n is not holder and n.deep_equals(holder))


def _reads_of_variable(file: SourceFile, name: cst.Name) -> Iterator[cst.Name]:
    """The reads that no other assignment comes before, further down or in the next iteration."""
    scope, (statement, *outer) = file.scope_of(name), file.statements_around(name)
    here = file.end(statement.iter if isinstance(statement, cst.For) else statement)
    resets = [
        file.end(assignment)
        for binding in bindings(scope, name.value)
        if binding.node is not name and isinstance(binding.node, cst.Name)
        for assignment in file.statements_around(binding.node)[:1]
        if isinstance(assignment, cst.Assign)
    ]
    loops = [each for each in outer if isinstance(each, cst.For | cst.While)]
    for read in reads(file, file.module, name.value):
        if binding_scope(file.scope_of(read), name.value) is not binding_scope(scope, name.value):
            continue
        at = file.start(read)
        loop = next((each for each in loops if file.holds(each, read)), None)
        if file.function_of(read) is not file.function_of(name):
            yield read
        elif at >= here:
            if not any(here < reset <= at for reset in resets):
                yield read
        elif loop and not any(
            here < reset <= file.end(loop) or file.start(loop) < reset <= at for reset in resets
        ):
            yield read


def where_received(path: CallPath) -> CallPath:
    """Follow an object that a function builds and returns out to the caller that receives it."""
    while len(path.frames) > 1 and (function := path.frame.function) is not None:
        statement, last = path.statement, statements_in(function.body)[-1]
        name = dotted(target_of(statement))
        is_handed_on = isinstance(last, cst.Return) and name and dotted(last.value) == name
        is_returned = isinstance(statement, cst.Return) and statement.value in path.frame.calls
        if not is_handed_on and not is_returned:
            break
        path = path.caller
    return path


class ParameterListing(NamedTuple):
    """A statement that calls `model.parameters()`, and the `model` in it."""

    path: CallPath
    model: cst.BaseExpression


def parameter_listing(path: CallPath) -> ParameterListing | None:
    """The first statement that lists a module's parameters for the optimizer built here."""
    file, found = path.file, None
    siblings = file.siblings(path.statement)
    wanted: set[str] = set()
    for statement in reversed(siblings[: siblings.index(path.statement) + 1]):
        if statement is not path.statement and not wanted & bound_in(file, statement):
            continue
        owners = map(receiver, calls_within(file, statement, *PARAMETER_METHODS))
        model = next((each for each in owners if each and _is_repeatable(path, each)), None)
        if model is not None and (found is None or model.deep_equals(found.model)):
            found = ParameterListing(path.at(statement), model)
        wanted |= {name.value for name in reads(file, statement)}
        wanted -= {name.value for name in reads(file, found.model)} if found else set()
    return found


def _is_repeatable(path: CallPath, model: cst.BaseExpression) -> bool:
    """Whether the expression can be repeated in a separate statement."""
    file = path.file
    scopes = (binding_scope(file.scope_of(name), name.value) for name in reads(file, model))
    in_comprehension = any(isinstance(scope, ComprehensionScope) for scope in scopes)
    return not in_comprehension and not calls_within(file, model)


def possible_sources(file: SourceFile, node: cst.CSTNode, hops: int = 4) -> Iterator[cst.CSTNode]:
    """Walk the code, and every expression that may be assigned to its variables and attributes."""
    yield from file.walk(node)
    if not hops:
        return
    bound = [
        b.node for name in reads(file, node) for b in bindings(file.scope_of(name), name.value)
    ]
    for attribute in (each for each in file.walk(node) if isinstance(each, cst.Attribute)):
        uses = map(file.parent, file.named(attribute.attr.value))
        bound += (use for use in uses if isinstance(file.parent(use), cst.AssignTarget))
    for target in dict.fromkeys(bound):
        for value in _values(file, target):
            yield from possible_sources(file, value, hops - 1)


def _values(file: SourceFile, target: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if isinstance(target, cst.Param):
        yield from _arguments(file, target)
    elif isinstance(target, cst.FunctionDef):
        yield from (each for each in file.walk(target) if isinstance(each, cst.Return))
    elif isinstance(target, cst.Name) and (value := assigned_value(file, target)):
        yield value
    elif isinstance(target, cst.Name | cst.Attribute):
        match file.statement_of(target):
            case cst.Assign(value=given) | cst.AugAssign(value=given) | cst.For(iter=given):
                yield given


def _arguments(file: SourceFile, parameter: cst.Param) -> Iterator[cst.CSTNode]:
    """The values that calls in this file pass for it. For `mp.spawn`'s rank, the spawn call."""
    listed = file.parent(parameter)
    function = file.parent(listed)
    if not isinstance(function, cst.FunctionDef) or parameter not in function.params.params:
        return
    position, name = function.params.params.index(parameter), function.name.value
    if owner := class_around(file, function):
        position, name = position - 1, owner.node.name.value if name == "__init__" else name
    for use in file.named(name):
        call = next((each for each in file.outward(use) if isinstance(each, cst.Call)), None)
        if call and dotted(call.func)[-1:] == (name,):
            yield from filter(None, [argument(call, parameter.name.value, position)])
        elif call and called_name(call) in SPAWNERS and not position:
            yield call
