"""`no_grad` and its relatives, around passes that need no gradient."""

import libcst as cst

from buglab.mutation.change import Change, NotApplicable
from buglab.mutation.entry import Entry
from buglab.mutation.place import Place, Span
from buglab.mutation.readings import Reading, readings
from buglab.mutation.roles import distinct, sites_of
from buglab.mutation.script import Script
from buglab.mutation.source.edits import Alter, Edit, Insert, Remove, Unwrap, parse_line, replace
from buglab.mutation.source.file import SourceFile
from buglab.mutation.source.names import bound_in, called_name, dotted, reads, torch_at
from buglab.trace.events import Forward, GradGuard, Loss, Update

_GUARDS = ("no_grad", "inference_mode", "set_grad_enabled")
_COUNTING = ("argmax", "eq", "topk")


def guards(script: Script) -> list[Span]:
    """Those around a forward pass. One around an update by hand is there for another reason."""
    missing = "no forward pass runs under `no_grad`"
    spans = sites_of(script, (e for e in script.run.of(GradGuard) if e.name in _GUARDS), missing)
    return distinct((span for span in spans if _guarded(script, span)), missing)


def _guarded(script: Script, span: Span) -> list[Place]:
    passes: list[Forward | Loss] = [*script.run.of(Forward), *script.run.of(Loss)]
    places = script.places(event for event in passes if not event.graph)
    statement = span.statements[0]
    if isinstance(statement, cst.With | cst.FunctionDef):
        return [place for place in places if place.inside(statement)]
    call = span.place.frame.call(*_GUARDS)
    if call is None or (call.args and dotted(call.args[0].value) == ("True",)):
        return []
    # A switch, or a guard that is stored and entered later.
    function = span.place.frame.function
    return [place for place in places if function is None or place.inside(function)]


def _part(span: Span) -> cst.CSTNode | None:
    """The decorator, or the item of the `with`, that is nothing but the guard."""
    frame = span.place.frame
    for node in span.file.outward(frame.node):
        if isinstance(node, cst.Decorator | cst.WithItem):
            guard = node.decorator if isinstance(node, cst.Decorator) else node.item
            return node if guard in frame.calls or dotted(guard) else None
    return None


def _removal(span: Span) -> list[Edit]:
    file, statement, part = span.file, span.statements[0], _part(span)
    if isinstance(statement, cst.FunctionDef) and isinstance(part, cst.Decorator):
        index = list(statement.decorators).index(part)
        return [Alter(file, statement, lambda node: _undecorated(node, index))]
    if isinstance(statement, cst.With) and isinstance(part, cst.WithItem) and not part.asname:
        if len(statement.items) == 1:
            return [Unwrap(file, statement)]
        items = [item for item in statement.items if item is not part]
        items[-1] = items[-1].with_changes(comma=statement.items[-1].comma)
        return [Alter(file, statement, lambda node: node.with_changes(items=items))]
    call = span.place.frame.call(*_GUARDS)
    if call is None:
        raise NotApplicable("the guard is made by a helper, not where it is used")
    if isinstance(statement, cst.Expr) and statement.value is call:
        return [Remove(file, statement)]
    torch, imports = torch_at(file, statement)
    return [*imports, replace(file, call, cst.parse_expression(f"{torch}.enable_grad()"))]


def _undecorated(function: cst.FunctionDef, index: int) -> cst.FunctionDef:
    kept = list(function.decorators)
    comments = kept.pop(index).leading_lines
    below = [*comments, *function.lines_after_decorators]
    return function.with_changes(decorators=kept, lines_after_decorators=below)


def _remove(script: Script, span: Span) -> Change:
    return Change(_removal(span))


def _remove_and_retain(script: Script, span: Span) -> Change:
    updates = script.places(script.run.of(Update))
    passes = _guarded(script, span)

    def batch_loop(place: Place) -> int | None:
        """The outermost loop over evaluation batches that holds the place."""
        trains = max((place.shared(update) for update in updates), default=0)
        loops = (depth for each in passes for depth in place.shared_loops(each) if depth >= trains)
        return min(loops, default=None)

    losses = [place for place in passes if Loss in script.kinds_at(place.statement)]
    setup: dict[cst.CSTNode, list[Edit]] = {}
    for reading in readings(script):
        if reading.graph or not _may_be_loss(reading, losses):
            continue
        for use in reading.uses:
            if use.kind == "summed" and batch_loop(use.place) is not None:
                setup.setdefault(reading.number, [reading.undone()])
                setup.setdefault(use.place.statement, _back_to_numbers(reading, use.place))
    if not setup and not any(batch_loop(p) is not None and _sums_tensor(p) for p in losses):
        raise NotApplicable("the evaluation sums no losses over batches")
    edits = [edit for group in setup.values() for edit in group]
    return Change([*edits, *_removal(span)], edits)


def _may_be_loss(reading: Reading, losses: list[Place]) -> bool:
    """A count of right answers has no graph to keep."""
    file = reading.place.file
    if reading.of_loss:
        return True
    if losses:
        named = set().union(*(bound_in(place.file, place.statement) for place in losses))
        return any(name.value in named for name in reads(file, reading.tensor))
    nodes = file.walk(reading.tensor)
    return not any(isinstance(n, cst.Comparison) or called_name(n) in _COUNTING for n in nodes)


def _sums_tensor(loss: Place) -> bool:
    file, named = loss.file, bound_in(loss.file, loss.statement)
    blocks = (file.siblings(outer) for outer in file.statements_around(loss.statement))
    return any(
        statement is loss.statement or any(n.value in named for n in reads(file, statement.value))
        for block in blocks
        for statement in block
        if isinstance(statement, cst.AugAssign)
    )


def _back_to_numbers(reading: Reading, use: Place) -> list[Edit]:
    """Code after the loop may need what it had before: `round` and `json` refuse a tensor."""
    file, statement = use.file, use.statement
    loops = [s for s in file.statements_around(statement) if isinstance(s, cst.For | cst.While)]
    if not loops or called_name(reading.number) not in ("item", "float", "round"):
        return []
    line = _converting(file, statement)
    return [Insert(file, loops[0], [parse_line(file, line)], after=True)] if line else []


def _converting(file: SourceFile, statement: cst.CSTNode) -> str:
    if isinstance(statement, cst.AugAssign | cst.Assign):
        is_sum = isinstance(statement, cst.AugAssign)
        total = ".".join(dotted(statement.target if is_sum else statement.targets[0].target))  # type: ignore[union-attr]
        return total and f"{total} = {total}.item()"
    call = getattr(statement, "value", None)
    if isinstance(call, cst.Call) and dotted(call.func)[1:] == ("append",):
        kept = dotted(call.func)[0]
        return f"{kept}[:] = [each.item() if hasattr(each, 'item') else each for each in {kept}]"
    return ""


def _inference_mode(script: Script, span: Span) -> Change:
    name = next(event.name for event in span.events if isinstance(event, GradGuard))
    if name == "inference_mode":
        raise NotApplicable("the script already uses `inference_mode`")
    file, frame, part = span.file, span.place.frame, _part(span)
    guard = frame.calls[0].func if frame.calls else getattr(part, "decorator", None)
    if name != "no_grad" or guard is None:
        raise NotApplicable(f"the guard is `{name}`, not `no_grad`")
    if isinstance(guard, cst.Attribute):
        return Change([replace(file, guard.attr, cst.Name("inference_mode"))])
    torch, imports = torch_at(file, span.statements[0])
    return Change([*imports, replace(file, guard, cst.parse_expression(f"{torch}.inference_mode"))])


ENTRIES = (
    Entry(
        "no-grad-missing",
        "core",
        what="The `no_grad` around a forward pass is removed, be it a `with` or a decorator.",
        why="Each forward pass builds an autograd graph, which lives as long as its output does.",
        fix="Evaluate under `torch.no_grad()` or `torch.inference_mode()`.",
        find=guards,
        edit=_remove,
        example="""
            -with torch.no_grad():
            -    for x, y in val_loader:
            -        print(criterion(model(x), y).item())
            +for x, y in val_loader:
            +    print(criterion(model(x), y).item())
        """,
    ),
    Entry(
        "no-grad-missing-retained",
        "core",
        what="The `no_grad` is removed from an evaluation that sums its losses as tensors.",
        why="The sum refers to each batch's graph, and no backward pass frees the activations.",
        fix="Evaluate under `torch.no_grad()`, and sum `loss.item()`.",
        find=guards,
        edit=_remove_and_retain,
        example="""
             total = 0.0
            -with torch.no_grad():
            -    for x, y in val_loader:
            -        total += criterion(model(x), y)
            +for x, y in val_loader:
            +    total += criterion(model(x), y)
        """,
    ),
    Entry(
        "inference-mode",
        "control",
        what="`inference_mode` takes the place of `no_grad`.",
        why="It builds no graph either, but autograd refuses to save the tensors made under it.",
        fix="None is needed, as long as no tensor made under it is used in training.",
        find=guards,
        edit=_inference_mode,
        example="""
            -with torch.no_grad():
            +with torch.inference_mode():
                 for x, y in val_loader:
                     print(criterion(model(x), y).item())
        """,
    ),
)
