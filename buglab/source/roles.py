"""From events to the statements that play their role, and to the events that they belong with."""

from collections.abc import Callable, Iterable, Sequence

import libcst as cst

from buglab.mutation.change import Change, NotApplicable
from buglab.source.edits import Edit, Remove
from buglab.source.file import SourceFile, Statement, statements_in, work_of
from buglab.source.names import called_name, dependents, receiver
from buglab.source.place import Place, Span
from buglab.source.script import Script
from buglab.trace import events as ev
from buglab.trace.events import Backward, Clear, Event, Params, Update

_WORK = {
    ev.Forward: "the forward pass",
    ev.Backward: "the backward pass",
    ev.Clear: "the clearing of gradients",
    ev.Clip: "the clip",
    ev.Update: "the update",
    ev.ScheduleStep: "the schedule's step",
}


def sites_of(script: Script, events: Iterable[Event], missing: str) -> list[Span]:
    """One span for each statement that caused such events, however many paths lead to it."""
    return distinct(
        (Span(place, [place.statement], list(own)) for place, own in script.places(events).items()),
        missing,
    )


def roles_of(script: Script, events: Sequence[Event], missing: str) -> list[Span]:
    """As `sites_of`, lifted to the small loop, `with` or helper that does nothing else."""
    places = script.places(events)
    own = {place.statement for place in places if not other_work(script, place, places[place][0])}
    by_hand = any(isinstance(event, Clear) and event.by_hand for event in events)

    def plays(file: SourceFile, statement: Statement) -> bool:
        if isinstance(statement, cst.For | cst.With | cst.If) and statement not in own:
            inner = statements_in(statement.body)
            return not getattr(statement, "orelse", None) and all(plays(file, s) for s in inner)
        is_role = statement in own or (by_hand and wipes_gradient(statement))
        return is_role and not file.is_skipped(statement)

    spans = (_lifted(Span(p, [p.statement], list(e)), plays) for p, e in places.items())
    return distinct(spans, missing)


def distinct(spans: Iterable[Span], missing: str) -> list[Span]:
    """Where several paths lead to one statement, the busiest stands for them all."""
    found: dict[Statement, Span] = {}
    for span in sorted(spans, key=lambda span: -len(span.events)):
        first = found.setdefault(span.statements[0], span)
        if first is not span:
            first.events += span.events
    if not found:
        raise NotApplicable(missing)
    return list(found.values())


def other_work(script: Script, place: Place, event: Event) -> str:
    """What else the statement does, as a library's call may."""
    kinds = script.kinds_at(place.statement)
    if isinstance(event, Clear) and event.by_hand:
        return ""
    return next((w for kind, w in _WORK.items() if kind in kinds and kind is not type(event)), "")


def check_separable(script: Script, span: Span) -> None:
    """Can the span be taken from its place without taking anything else along?"""
    if work := other_work(script, span.place, span.events[0]):
        raise NotApplicable(f"the same statement also does {work}")
    for statement in span.statements:
        simple = isinstance(
            statement, cst.Expr | cst.Assign | cst.AnnAssign | cst.AugAssign | cst.Del
        )
        # An event of the block's own comes from its header, as in `if clip(...) > limit:`.
        lifted = isinstance(statement, cst.For | cst.With | cst.If) and not (
            script.kinds_at(statement) & {*_WORK, ev.ScalerCall}
        )
        yields = any(isinstance(node, cst.Yield | cst.Await) for node in span.file.walk(statement))
        if span.place.frame.detached or yields or not (simple or lifted):
            raise NotApplicable("the call is a part of a statement that must stay")


def deletion(script: Script, span: Span) -> list[Edit]:
    check_separable(script, span)
    if used := dependents(span.file, span.statements):
        raise NotApplicable(f"other code needs `{used[0].value}`, which the statement sets")
    return [Remove(span.file, statement) for statement in span.statements]


def delete(script: Script, span: Span) -> Change:
    return Change(deletion(script, span))


def wipes_gradient(statement: Statement) -> bool:
    """`p.grad = None`, `p.grad.zero_()` and their relatives."""
    if isinstance(statement, cst.Assign):
        value = statement.value
        empty = getattr(value, "value", "") == "None" or called_name(value).startswith("zeros")
        return empty and all(_is_gradient(each.target) for each in statement.targets)
    if isinstance(statement, cst.Del):
        return _is_gradient(statement.target)
    call = statement.value if isinstance(statement, cst.Expr) else None
    return called_name(call) in ("zero_", "fill_", "detach_") and _is_gradient(receiver(call))


def next_update(script: Script, event: Event, params: Params) -> Update | None:
    return next((each for each in script.after(event, Update) if each.params & params), None)


def last_backward(script: Script, event: Event | None, params: Params) -> Backward | None:
    passes = script.before(event, Backward) if event else ()
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def next_backward(script: Script, event: Event, params: Params) -> Backward | None:
    passes = script.after(event, Backward)
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def in_loop_with(span: Span, anchor: Place | None, what: str) -> Place:
    if anchor is None:
        raise NotApplicable(f"no {what} was seen that it belongs to")
    if anchor.loops and not span.place.shared_loops(anchor):
        raise NotApplicable(f"it is outside the loop that holds the {what}")
    return anchor


def _is_gradient(node: cst.CSTNode | None) -> bool:
    if isinstance(node, cst.Attribute):
        return node.attr.value == "grad" or (node.attr.value == "data" and _is_gradient(node.value))
    return called_name(node).startswith("detach") and _is_gradient(receiver(node))


def _lifted(span: Span, plays: Callable[[SourceFile, Statement], bool]) -> Span:
    place, file = span.place, span.file
    if place.frame.detached or not plays(file, place.statement):
        return span
    best, statement = place.statement, place.statement
    # An `if` is taken only on the way to something larger: a move may have to leave it behind.
    for outer in file.statements_around(statement)[1:]:
        if not plays(file, outer) or dependents(file, [outer]):
            break
        statement = outer
        best = best if isinstance(outer, cst.If) else outer
    function = place.frame.function
    if function is not None and len(place.frames) > 1:
        caller = Place(place.frames[:-1])
        call = caller.frame.call(function.name.value)
        is_bare = call is not None and isinstance(caller.file.parent(call), cst.Expr)
        if is_bare and all(plays(file, each) for each in work_of(function.body)):
            return Span(caller, [caller.statement], span.events)
    statements = _with_neighbours(file, best) if _only_wipes(best) else [best]
    lifted = place if statements == [place.statement] else place.at(statements[0])
    return Span(lifted, statements, span.events)


def _only_wipes(statement: Statement) -> bool:
    if isinstance(statement, cst.For | cst.With | cst.If):
        inner = statements_in(statement.body)
        return not getattr(statement, "orelse", None) and all(map(_only_wipes, inner))
    return wipes_gradient(statement)


def _with_neighbours(file: SourceFile, statement: Statement) -> list[Statement]:
    """The probe watches one parameter, so it sees one line of `w.grad = None; b.grad = None`."""
    siblings = file.siblings(statement)
    first = last = siblings.index(statement)
    while first and _only_wipes(siblings[first - 1]):
        first -= 1
    while last + 1 < len(siblings) and _only_wipes(siblings[last + 1]):
        last += 1
    return siblings[first : last + 1]
