"""`no_grad` and its relatives, around passes that need no gradient."""

import libcst as cst

from buglab.mutation.change import Change, NotApplicable
from buglab.mutation.entry import Entry
from buglab.mutation.operators.tensor_sums import summing_tensors
from buglab.source.edits import Alter, Edit, Remove, Unwrap, replace
from buglab.source.imports import torch_at
from buglab.source.names import called_name, dotted
from buglab.source.place import Place, Span
from buglab.source.roles import distinct, sites_of
from buglab.source.script import Script
from buglab.trace.events import Forward, GradGuard, Loss, Read

_GUARDS = ("no_grad", "inference_mode", "set_grad_enabled")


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
        # A context manager of the script's own guards the blocks that enter it.
        callers = (frame for place in script.places(span.events) for frame in place.frames[:-1])
        blocks = [statement, *(f.statement for f in callers if isinstance(f.statement, cst.With))]
        found = [place for place in places if any(map(place.inside, blocks))]
        if found or any(map(_writes_in_place, span.file.walk(statement.body))):
            return found
        # A model that is made of bare tensors shows only when its result is read.
        return [place for place in script.places(script.run.of(Read)) if place.inside(statement)]
    call = span.place.frame.call(*_GUARDS)
    if call is None or (call.args and dotted(call.args[0].value) == ("True",)):
        return []
    # A switch, or a guard that is stored and entered later.
    function = span.place.frame.function
    return [place for place in places if function is None or place.inside(function)]


def _writes_in_place(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.AugAssign) or called_name(node).endswith("_")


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
    setup = summing_tensors(script, _guarded(script, span))
    return Change([*setup, *_removal(span)], setup)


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
