"""Finds where a script turns a tensor into a number, and whether it sums or logs that number."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import libcst as cst

from buglab.source.calls import link
from buglab.source.dataflow import COLLECTING, reached_by
from buglab.source.edits import Edit, replace
from buglab.source.file import SourceFile
from buglab.source.script import CallPath, Frame, Script
from buglab.source.syntax import bound_in, called_name, dependents, dotted, reads, receiver
from buglab.trace.events import Backward, Loss, Read

_DETACHING = ("item", "detach", "tolist", "numpy", "cpu")


@dataclass(frozen=True)
class Use:
    kind: Literal["summed", "logged"]
    path: CallPath  # of the statement that does it


@dataclass(frozen=True)
class Reading:
    """An expression that takes a tensor's value without its graph, such as `loss.item()`."""

    path: CallPath
    number: cst.BaseExpression  # such as `float(loss.detach().cpu())`
    tensor: cst.BaseExpression  # the `loss` in it
    graph: bool  # the tensor had an autograd graph
    of_loss: bool

    @property
    def is_scalar(self) -> bool:
        """Whether a metric is read. False for `hidden.detach()`, which only cuts a graph."""
        calls = (called_name(node) for node in self.path.file.walk(self.number))
        return self.of_loss or not {"item", "float"}.isdisjoint(calls)

    def keep_tensor(self) -> Edit:
        return replace(self.path.file, self.number, self.tensor)

    @property
    def uses(self) -> list[Use]:
        return list(_uses(self.path, self.number, hops=4))


def is_stop_gradient(script: Script, reading: Reading) -> bool:
    """Whether the number feeds a training loss, as an RL baseline or a target does."""
    trained = [*script.run.of(Backward), *(each for each in script.run.of(Loss) if each.consumed)]
    statements = {path.statement for path in script.by_path(trained)}
    return any(path.statement in statements for path in reached_by(reading.path, reading.number))


def readings(script: Script) -> list[Reading]:
    found: dict[tuple[cst.CSTNode, tuple[Frame, ...]], Reading] = {}
    for path, events in script.by_path(e for e in script.run.of(Read) if e.direct).items():
        if call := path.frame.call(*{event.method for event in events}):
            graph, of_loss = any(e.graph for e in events), any(e.of_loss for e in events)
            reading = _reading(path, call, graph, of_loss)
            found.setdefault((reading.number, path.frames[:-1]), reading)
    for reading in _floats(script):
        found[reading.number, reading.path.frames[:-1]] = reading
    return list(found.values())


def _floats(script: Script) -> Iterator[Reading]:
    """Find `float(loss)` and `loss.data`, which have no event, near where the loss is computed."""
    for path, events in script.by_path([*script.run.of(Loss), *script.run.of(Backward)]).items():
        file, statement = path.file, path.statement
        blocks = [file.siblings(outer) for outer in file.statements_around(statement)]
        beside = [s for block in blocks for s in block if isinstance(s, cst.BaseSmallStatement)]
        graph = any(not isinstance(event, Loss) or event.graph for event in events)
        losses = bound_in(file, statement)
        if isinstance(events[0], Backward):
            fresh = set().union(*(bound_in(file, each) for each in blocks[0]))
            losses = fresh & {name.value for name in reads(file, statement)}
        for name in (
            name for each in beside if each is not statement for name in reads(file, each)
        ):
            outer = _wrapper(file, name) if name.value in losses else None
            if called_name(outer) == "float" or dotted(outer):
                yield _reading(path.at(name), name, graph, of_loss=True)


def _reading(path: CallPath, node: cst.BaseExpression, graph: bool, of_loss: bool) -> Reading:
    number = tensor = node
    while (outer := _wrapper(path.file, number)) is not None:
        number = outer
    while (inner := _wrapped(tensor)) is not None:
        tensor = inner
    return Reading(path, number, tensor, graph, of_loss)


def _wrapped(node: cst.CSTNode) -> cst.BaseExpression | None:
    if isinstance(node, cst.Attribute) and node.attr.value == "data":
        return node.value
    if isinstance(node, cst.Call) and dotted(node.func) in (("float",), ("round",)) and node.args:
        inner = node.args[0].value
        return inner if isinstance(inner, cst.Name | cst.Attribute | cst.Call) else None
    return receiver(node) if called_name(node) in _DETACHING else None


def _wrapper(file: SourceFile, node: cst.CSTNode) -> cst.BaseExpression | None:
    parent = file.parent(node)
    for outer in (parent, file.parent(parent)):
        if isinstance(outer, cst.BaseExpression) and _wrapped(outer) is node:
            return outer
    return None


def _uses(path: CallPath, node: cst.CSTNode, hops: int) -> Iterator[Use]:
    """Find where the number is summed or logged, following it through variables and returns."""
    file = path.file
    statement = file.statement_of(node)
    here = path.at(node)
    around = [n for n in file.outward(node) if n is not node and file.holds(statement, n)]
    if any(isinstance(outer, cst.Comparison) for outer in around):
        return
    value = getattr(statement, "value", None)
    if any(isinstance(outer, cst.FormattedString) for outer in around):
        yield Use("logged", here)
    elif isinstance(statement, cst.AugAssign):
        yield Use("summed", here)
    elif isinstance(statement, cst.Expr) and isinstance(value, cst.Call) and value is not node:
        yield Use("summed" if called_name(value) in COLLECTING else "logged", here)
    elif any(isinstance(o, cst.BaseComp) for o in around) and not _only_converts(path, node):
        yield Use("summed", here)
    elif isinstance(statement, cst.Assign):
        target = statement.targets[0].target
        again = any(n.deep_equals(target) for n in file.walk(statement.value))
        if again or isinstance(target, cst.Subscript):
            yield Use("summed", here)
        elif hops:
            for read in dependents(file, [statement]):
                if file.function_of(read) is path.frame.function:
                    yield from _uses(path, read, hops - 1)
    elif isinstance(statement, cst.Return) and hops and len(path.frames) > 1:
        call_link = link(path.frames[-2], path.frame)
        yield from _uses(path.caller, call_link.call, hops - 1) if call_link else ()


def _only_converts(path: CallPath, node: cst.CSTNode) -> bool:
    """`{k: v.item() for k, v in terms.items()}` converts values, and accumulates nothing."""
    return not any(
        isinstance(inner, cst.Call) and _wrapped(inner) is None for inner in path.file.walk(node)
    )
