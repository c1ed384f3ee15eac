"""Works out what each statement does in the training loop (forward, backward, `zero_grad`, ...)."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import libcst as cst

from buglab.source.edits import NotApplicable
from buglab.source.file import SourceFile, Statement, statements_in, work_of
from buglab.source.script import CallPath, Script, Span, distinct, span_at
from buglab.source.syntax import (
    argument,
    bound_in,
    called_name,
    calls_within,
    dependents,
    receiver,
    variables_read,
)
from buglab.trace import events as ev
from buglab.trace.events import Backward, Clear, Event, Params, ScalerCall, Update

_REDUCTIONS = ("item", "norm", "sum", "mean", "max", "min", "std")
_WORK = {
    ev.Forward: "the forward pass",
    ev.Backward: "the backward pass",
    ev.Clear: "`zero_grad`",
    ev.Clip: "the gradient clipping",
    ev.Update: "the update",
    ev.ScheduleStep: "the scheduler's step",
}
ROLES = (
    "forward",
    "loss",
    "backward",
    "unscale",
    "clip",
    "step",
    "update",
    "schedule",
    "zero_grad",
)
COMPUTING = frozenset({"forward", "loss"})
_ROLE_OF = {
    ev.Backward: "backward",
    ev.Clear: "zero_grad",
    ev.Clip: "clip",
    ev.Update: "step",
    ev.ScheduleStep: "schedule",
}


def roles_of(script: Script, events: Sequence[Event], missing: str) -> list[Span]:
    """As `sites_of`, but widen each span to the loop, `with` or helper call that does only this."""
    paths = script.by_path(events)
    own = {path.statement for path in paths if not _other_work(script, path, paths[path][0])}
    by_hand = any(isinstance(event, Clear) and event.by_hand for event in events)

    def plays(file: SourceFile, statement: Statement) -> bool:
        if statement not in own and (inner := _plain_body(statement)):
            return all(plays(file, each) for each in inner)
        is_role = statement in own or (by_hand and wipes_gradient(statement))
        return is_role and not file.is_skipped(statement)

    spans = (_widened(span_at(p, e), plays) for p, e in paths.items())
    return distinct(spans, missing)


def _other_work(script: Script, path: CallPath, event: Event) -> str:
    """Name another part of the training step that the same statement does, or return ""."""
    kinds = script.kinds_at(path.statement)
    if isinstance(event, Clear) and event.by_hand:
        return ""
    return next((w for kind, w in _WORK.items() if kind in kinds and kind is not type(event)), "")


def check_separable(script: Script, span: Span) -> None:
    """Raise `NotApplicable` if moving or deleting the span would affect other code."""
    if work := _other_work(script, span.path, span.events[0]):
        raise NotApplicable(f"the same statement also does {work}")
    for statement in span.statements:
        simple = isinstance(
            statement, cst.Expr | cst.Assign | cst.AnnAssign | cst.AugAssign | cst.Del
        )
        # If a block itself caused an event, that came from its header: `if clip(...) > limit:`.
        lifted = isinstance(statement, cst.For | cst.With | cst.If) and not (
            script.kinds_at(statement) & {*_WORK, ev.ScalerCall}
        )
        yields = any(isinstance(node, cst.Yield | cst.Await) for node in span.file.walk(statement))
        if span.path.frame.detached or yields or not (simple or lifted):
            raise NotApplicable("the call is inside a larger statement, which must stay")


def wipes_gradient(statement: Statement) -> bool:
    """Whether it clears a gradient by hand, as `p.grad = None` and `p.grad.zero_()` do."""
    if isinstance(statement, cst.Assign):
        value = statement.value
        empty = getattr(value, "value", "") == "None" or called_name(value).startswith("zeros")
        return empty and all(_is_gradient(each.target) for each in statement.targets)
    if isinstance(statement, cst.Del):
        return _is_gradient(statement.target)
    call = statement.value if isinstance(statement, cst.Expr) else None
    return called_name(call) in ("zero_", "fill_", "detach_") and _is_gradient(receiver(call))


def applies_gradient(file: SourceFile, statement: Statement) -> bool:
    """Whether it is a manual update, such as `w -= lr * w.grad` or `w.add_(w.grad, alpha=-lr)`."""
    call = statement.value if isinstance(statement, cst.Expr) else None
    target = statement.target if isinstance(statement, cst.AugAssign) else receiver(call)
    in_place = isinstance(statement, cst.AugAssign) or called_name(call).endswith("_")
    if not in_place or _is_gradient(target) or wipes_gradient(statement):
        return False
    # `total += w.grad.norm()` only measures the gradient.
    return any(
        all(called_name(outer) not in _REDUCTIONS for outer in file.outward(node))
        for node in filter(_is_gradient, file.walk(statement))
    )


def _is_gradient(node: cst.CSTNode | None) -> bool:
    if isinstance(node, cst.Attribute):
        return node.attr.value == "grad" or (node.attr.value == "data" and _is_gradient(node.value))
    return called_name(node).startswith("detach") and _is_gradient(receiver(node))


def _widened(span: Span, plays: Callable[[SourceFile, Statement], bool]) -> Span:
    path, file = span.path, span.file
    if path.frame.detached or not plays(file, path.statement):
        return span
    best, statement = path.statement, path.statement
    # Never stop at an `if`, because a move may have to leave the condition behind.
    for outer in file.statements_around(statement)[1:]:
        if not plays(file, outer) or dependents(file, [outer]):
            break
        statement = outer
        best = best if isinstance(outer, cst.If) else outer
    function = path.frame.function
    if function is not None and len(path.frames) > 1:
        caller = path.caller
        call = caller.frame.call(function.name.value)
        is_bare = call is not None and isinstance(caller.file.parent(call), cst.Expr)
        if is_bare and all(plays(file, each) for each in work_of(function.body)):
            return Span(caller, [caller.statement], span.events)
    statements = _with_neighbours(file, best) if _only_wipes(best) else [best]
    lifted = path if statements == [path.statement] else path.at(statements[0])
    return Span(lifted, statements, span.events)


def _plain_body(statement: Statement) -> list[Statement]:
    """The body of a `for`, `with` or `if` that has no `else`. Empty for any other statement."""
    if isinstance(statement, cst.For | cst.With | cst.If) and not getattr(
        statement, "orelse", None
    ):
        return statements_in(statement.body)
    return []


def _only_wipes(statement: Statement) -> bool:
    inner = _plain_body(statement)
    return all(map(_only_wipes, inner)) if inner else wipes_gradient(statement)


def _with_neighbours(file: SourceFile, statement: Statement) -> list[Statement]:
    """Add adjacent lines such as `b.grad = None`: the probe watches only one parameter."""
    siblings = file.siblings(statement)
    first = last = siblings.index(statement)
    while first and _only_wipes(siblings[first - 1]):
        first -= 1
    while last + 1 < len(siblings) and _only_wipes(siblings[last + 1]):
        last += 1
    return siblings[first : last + 1]


class Roles:
    """Finds the roles of every statement in a block. `roles_of` does the reverse."""

    def __init__(self, script: Script) -> None:
        self._script = script
        # Everything that happened while the statement ran, however deep inside it.
        self.events: dict[Statement, list[ev.Event]] = defaultdict(list)
        self.files: dict[Statement, SourceFile] = {}
        relevant = (e for e in script.run.trace.events if self.of(e) or isinstance(e, ev.Forward))
        for path, events in script.by_path(relevant).items():
            for level in path.levels:
                self.events[level.statement] += events
                self.files[level.statement] = level.file

    def of(self, event: ev.Event) -> str | None:
        """The role that this event shows, if any."""
        if isinstance(event, ev.Forward):
            return "forward" if id(event) in self._script.run.training_ids else None
        if isinstance(event, ev.Loss):
            return "loss" if event.consumed else None
        if isinstance(event, ev.ScalerCall):
            return None if event.implicit or event.method == "scale" else event.method
        return _ROLE_OF.get(type(event))

    def in_block(self, file: SourceFile, block: Sequence[Statement]) -> list[set[str]]:
        roles = [set(filter(None, map(self.of, self.events[each]))) for each in block]
        events = [event for each in block for event in self.events[each]]
        # The probe watches one parameter, so manual code for the others leaves no event.
        clears = any(isinstance(e, ev.Clear) and e.by_hand for e in events)
        steps = any(isinstance(e, ev.Update) and e.optimizer is None for e in events)
        for statement, own in zip(block, roles, strict=True):
            if clears and wipes_gradient(statement):
                own.add("zero_grad")
            elif steps and not own and applies_gradient(file, statement):
                own.add("step")
        for index, own in enumerate(roles):
            if "backward" in own:
                self._add_arithmetic(file, block[: index + 1], roles)
        return roles

    def _add_arithmetic(
        self, file: SourceFile, block: Sequence[Statement], roles: list[set[str]]
    ) -> None:
        """Label tensor arithmetic, which has no events, by tracing the loss's variables."""
        read = [variables_read(file, statement) for statement in block]
        bound = [bound_in(file, statement) for statement in block]
        needed = set(read[-1])
        feeding: list[int] = []
        for index in reversed(range(len(block) - 1)):
            if bound[index] & needed:
                feeding.insert(0, index)
                needed -= bound[index] if isinstance(block[index], cst.Assign) else set()
                needed |= read[index]

        has_module = any("forward" in own for own in roles)
        derived = set() if has_module else self._weights()
        for index in feeding:
            if any(isinstance(event, ev.Forward) for event in self.events[block[index]]):
                roles[index].add("forward")  # includes a teacher model's forward pass
            elif not roles[index] and read[index] & derived:
                roles[index].add("loss" if has_module else "forward")
            if roles[index] & COMPUTING:
                derived |= bound[index]
        computing = [index for index in feeding if roles[index] & COMPUTING]
        if feeding and not computing and not has_module and not roles[feeding[-1]]:
            roles[feeding[-1]].add("forward")  # the weights are hidden in a function
        for index in feeding:
            # This is a term of the loss, unless it only rebinds its input, as `x = x.to(d)` does.
            is_within = computing and computing[0] < index < computing[-1]
            if is_within and not roles[index] and not bound[index] <= read[index]:
                roles[index].add("loss")

    def _weights(self) -> set[str]:
        """The names that hold the weights, in a script that trains bare tensors."""
        run, names = self._script.run, set()
        for path in self._script.by_path(run.of(ev.OptimizerBuilt)):
            for call in path.frame.calls[:1]:
                names |= variables_read(path.file, call.args[0] if call.args else call)
        for path in self._script.by_path(u for u in run.of(ev.Update) if u.optimizer is None):
            names |= variables_read(path.file, path.statement)
            for outer in path.file.statements_around(path.statement):
                if isinstance(outer, cst.For) and not self._holds_backward(outer):
                    names |= variables_read(path.file, outer.iter)
        return names

    def _holds_backward(self, statement: Statement) -> bool:
        return any(isinstance(event, ev.Backward) for event in self.events[statement])


def next_update(script: Script, event: Event, params: Params) -> Update | None:
    return next((each for each in script.after(event, Update) if each.params & params), None)


def last_backward(script: Script, event: Event | None, params: Params) -> Backward | None:
    passes = script.before(event, Backward) if event else ()
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def next_backward(script: Script, event: Event, params: Params) -> Backward | None:
    passes = script.after(event, Backward)
    return next((each for each in passes if each.accumulates and each.reached & params), None)


def in_loop_with(span: Span, anchor: CallPath | None, what: str) -> CallPath:
    """Return `anchor`, the path to `what`, after checking that it shares a loop with the span."""
    if anchor is None:
        raise NotApplicable(f"the run shows no {what} that goes with this statement")
    if anchor.loops and not span.path.shared_loops(anchor):
        raise NotApplicable(f"the statement is outside the loop that contains the {what}")
    return anchor


def updates_of(script: Script, params: Params) -> tuple[CallPath, list[Update]] | None:
    """The call path that updates these parameters most often, and its updates."""
    paths = script.by_path(each for each in script.run.of(Update) if each.params & params)
    return max(paths.items(), key=lambda item: len(item[1]), default=None)


def accumulating_pass(script: Script, updates: list[Update]) -> CallPath | None:
    """The backward pass that a loop runs several times for one of these updates."""

    def repeated(update: Update) -> Backward | None:
        sources = (each.backward for each in script.run.ledger.use_of(update).sources)
        passes = [each for each in sources if each.accumulates and not each.in_closure]
        counts = Counter(id(each.stack) for each in passes)
        return next((each for each in passes if counts[id(each.stack)] > 1), None)

    path = script.usual(updates, repeated)
    return path if path and path.loops else None


def batch_loops(script: Script, path: CallPath, updates: list[Update]) -> list[int]:
    """The depths of the loops around both the update and its backward pass, outermost first."""
    backward = script.usual(updates, lambda update: last_backward(script, update, update.params))
    return path.shared_loops(backward or path)


def epoch_loop(script: Script, path: CallPath, updates: list[Update]) -> int:
    """The depth of the loop directly around the loop over batches."""
    outer = batch_loops(script, path, updates)[:-1]
    if not outer:
        raise NotApplicable("the batch loop is not inside a loop over epochs")
    if not hasattr(path.levels[outer[-1]].statement, "body"):
        raise NotApplicable("the loop over epochs is a comprehension, so nothing can be inserted")
    return outer[-1]


def loss_of_backward(script: Script, backward: CallPath) -> cst.BaseExpression | None:
    """The `x` of `x.backward()`, `scaler.scale(x).backward()` and `library.backward(x)`."""
    call = next(iter(calls_within(backward.file, backward.statement, "backward")), None)
    loss = argument(call, "tensors", 0) or receiver(call)
    is_scaled = ScalerCall in script.kinds_at(backward.statement) and called_name(loss) == "scale"
    return loss.args[0].value if is_scaled and isinstance(loss, cst.Call) and loss.args else loss
