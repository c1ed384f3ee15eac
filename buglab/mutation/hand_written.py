"""Finds learning rates that a script sets by hand, and gradient clipping that it does by hand.

The trace has no event for either. It shows where to look, and the source shows the statement.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from buglab.analysis.run import Run
from buglab.source.calls import search, with_helpers
from buglab.source.dataflow import reached_by
from buglab.source.file import SourceFile, Statement
from buglab.source.roles import last_backward
from buglab.source.script import CallPath, Script, Span, path_to
from buglab.source.syntax import (
    called_name,
    calls_within,
    dotted,
    is_attribute,
    key_of,
    latest_value,
    reads,
    receiver,
    updated_by,
)
from buglab.trace.events import Backward, Clear, Clip, Forward, ScheduleStep, Update

_CLAMPS = ("clamp", "clip")
_SCALINGS = ("mul", "div", "_foreach_mul", "_foreach_div")
_NORMS = ("norm", "vector_norm", "_foreach_norm", "get_total_norm", "pow", "square", "abs")


@dataclass(frozen=True)
class RateWrite:
    """A statement such as `group["lr"] = value`."""

    file: SourceFile
    statement: cst.Assign | cst.AugAssign

    @property
    def is_relative(self) -> bool:
        """Whether the new rate is computed from the optimizer's own."""
        return isinstance(self.statement, cst.AugAssign) or any(
            (key_of(node) in ("lr", "initial_lr") and _is_of_optimizer(self.file, node))
            or _is_any_field_of_group(self.file, node)
            for node in _sources(self.file, self.statement.value)
        )


def rates_set_by_hand(run: Run) -> list[Update]:
    """The updates whose learning rate has changed without a scheduler's step."""
    left: dict[int | None, tuple[float, ...]] = {}
    found = []
    for event in run.trace.events:
        if isinstance(event, ScheduleStep):
            left[event.optimizer] = event.after
        elif isinstance(event, Update) and event.lrs:
            if left.get(event.optimizer, event.lrs) != event.lrs:
                found.append(event)
            left[event.optimizer] = event.lrs
    return found


def rate_writes(script: Script) -> list[RateWrite]:
    """Find the assignments that ran and that set a parameter group's learning rate.

    One whose key is a variable counts if the run shows that something set the rate by hand.
    """
    by_hand = bool(rates_set_by_hand(script.run))

    def sets_rate(file: SourceFile, node: Statement) -> bool:
        target = updated_by(node) if isinstance(node, cst.Assign | cst.AugAssign) else None
        if target and key_of(target) == "lr":
            return _is_of_optimizer(file, target)
        return by_hand and _is_any_field_of_group(file, target)

    return [
        RateWrite(path.file, path.statement)
        for path in search(script, b"param_groups", sets_rate)
        if isinstance(path.statement, cst.Assign | cst.AugAssign)
    ]


def _is_any_field_of_group(file: SourceFile, node: cst.CSTNode | None) -> bool:
    """Whether it is `group[key]`, for a parameter group and a key that is not written out."""
    if not isinstance(node, cst.Subscript) or key_of(node) is not None:
        return False
    if isinstance(node.value, cst.Subscript):
        return is_attribute(node.value.value, "param_groups")
    loop = _loop_that_binds(file, node.value) if isinstance(node.value, cst.Name) else None
    return loop is not None and any(is_attribute(n, "param_groups") for n in file.walk(loop.iter))


def _is_of_optimizer(file: SourceFile, node: cst.CSTNode) -> bool:
    return any(is_attribute(each, "param_groups", "defaults") for each in _sources(file, node))


def hand_clips(script: Script) -> list[Span]:
    """The statements between a backward pass and its update that limit the gradient.

    A site's events are the updates that follow it.
    """
    spans = []
    for update, events in script.by_path(script.run.of(Update)).items():
        backward = script.usual(events, lambda each: last_backward(script, each, each.params))
        for path in _between(backward, update) if backward else ():
            if not _does_other_work(script, path) and _clips(script, path):
                spans.append(Span(path, [path.statement], list(events)))
    return spans


def with_its_norm(span: Span) -> Span:
    """Add the statements above a hand-written clip that measure the gradient for it."""
    file, clip = span.file, span.statements[0]
    siblings = file.siblings(clip)
    first = last = siblings.index(clip)
    while first and _feeds(file, siblings[first - 1], siblings[first : last + 1]):
        first -= 1
    return Span(span.path.at(siblings[first]), siblings[first : last + 1], span.events)


def _feeds(file: SourceFile, statement: Statement, later: list[Statement]) -> bool:
    if calls_within(file, statement, "backward", "unscale_"):
        return False
    needed = {name.value for each in later for name in reads(file, each)}
    return any(needed.intersection(dotted(updated_by(node))[:1]) for node in file.walk(statement))


def _between(first: CallPath, second: CallPath) -> Iterator[CallPath]:
    fork = first.shared(second)
    if not first.precedes(second):
        return
    for path, is_first in ((first, True), (second, False)):
        for depth, level in list(enumerate(path.levels))[fork + is_first :]:
            siblings = level.file.siblings(level.statement)
            index = siblings.index(level.statement)
            start = first.levels[fork].statement
            after = siblings.index(start) + 1 if start in siblings else 0
            chosen = siblings[index + 1 :] if is_first else siblings[after:index]
            yield from (path.up_to(depth, statement) for statement in chosen)


def _does_other_work(script: Script, path: CallPath) -> bool:
    work = Forward, Backward, Clear, Clip, Update
    return any(
        other.inside(path.statement) and any(isinstance(event, work) for event in events)
        for other, events in script.all_paths.items()
    )


def _clips(script: Script, path: CallPath) -> bool:
    """Whether the statement clamps the gradient, or scales it depending on its norm."""
    for file, code in with_helpers(script, path.file, path.statement):
        for node in file.walk(code):
            operation = _gradient_edit(file, node)
            if operation in _CLAMPS or (operation and _depends_on_norm(script, file, node)):
                return True
    return False


def _gradient_edit(file: SourceFile, node: cst.CSTNode) -> str:
    """The clamp or scaling that this node applies to `.grad`, or ""."""
    name = called_name(node)
    if isinstance(node, cst.Call) and name.endswith("_") and name[:-1] in (*_CLAMPS, *_SCALINGS):
        edited = filter(None, (receiver(node), *(each.value for each in node.args[:1])))
        return name[:-1] if any(_reads_gradient(file, each) for each in edited) else ""
    if isinstance(node, cst.AugAssign) and _reads_gradient(file, node.target):
        return "mul" if isinstance(node.operator, cst.MultiplyAssign | cst.DivideAssign) else ""
    if isinstance(node, cst.Assign) and "grad" in dotted(updated_by(node))[1:]:
        return "clamp" if called_name(node.value) in _CLAMPS else "mul"
    return ""


def _depends_on_norm(script: Script, file: SourceFile, edit: cst.CSTNode) -> bool:
    """Whether the edit's factor or its condition is computed from the gradient's norm."""
    statement, *outer = file.statements_around(edit)
    tests = [each.test for each in outer if isinstance(each, cst.If)]
    function = file.function_of(edit)
    for call in file.walk(function or file.module):
        if isinstance(call, cst.Call | cst.BinaryOperation) and _computes_gradient_norm(
            script, file, call
        ):
            for path in reached_by(path_to(file, call), call, by_comparison=True):
                node = path.frame.node
                is_here = any(file.holds(each, node) for each in (statement, *tests))
                if is_here and "grad" not in dotted(node)[1:]:  # not by way of an earlier clip
                    return True
    return False


def _computes_gradient_norm(script: Script, file: SourceFile, node: cst.CSTNode) -> bool:
    if _is_norm(node):
        return _reads_gradient(file, node)
    helpers = list(with_helpers(script, file, node, hops=1))[1:] if called_name(node) else []
    return any(_is_norm(n) and _reads_gradient(f, n) for f, code in helpers for n in f.walk(code))


def _is_norm(node: cst.CSTNode) -> bool:
    return called_name(node) in _NORMS or isinstance(getattr(node, "operator", None), cst.Power)


def _reads_gradient(file: SourceFile, node: cst.CSTNode) -> bool:
    return any(is_attribute(each, "grad") for each in _sources(file, node))


def _sources(file: SourceFile, node: cst.CSTNode, hops: int = 2) -> Iterator[cst.CSTNode]:
    """Walk the code, and the expressions that its variables were last assigned or loop over."""
    yield from file.walk(node)
    for name in reads(file, node) if hops else ():
        loop = _loop_that_binds(file, name)
        if (source := loop.iter if loop else latest_value(file, name)) is not None:
            yield from _sources(file, source, hops - 1)


def _loop_that_binds(file: SourceFile, name: cst.Name) -> cst.For | cst.CompFor | None:
    outer = (getattr(each, "for_in", each) for each in file.outward(name))
    for loop in (each for each in outer if isinstance(each, cst.For | cst.CompFor)):
        if any(getattr(node, "value", None) == name.value for node in file.walk(loop.target)):
            return loop
    return None
