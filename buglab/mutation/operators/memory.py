"""Mistakes that keep autograd graphs alive: a missing `no_grad`, and losses kept as tensors."""

from functools import partial

import libcst as cst

from buglab.mutation.mutant import Change, Entry, Group, example_from
from buglab.mutation.scalar_reads import Reading, is_stop_gradient, readings
from buglab.source.edits import (
    Alter,
    Edit,
    Insert,
    NotApplicable,
    Remove,
    Unwrap,
    parse_line,
    replace,
    torch_at,
)
from buglab.source.script import CallPath, Script, Span, distinct, sites_of, span_at
from buglab.source.syntax import (
    bound_in,
    called_name,
    dotted,
    dotted_name,
    reads,
    receiver,
    updated_by,
)
from buglab.trace.events import Backward, Forward, GradGuard, Loss, Read, Update

_GRAD_MODES = ("no_grad", "inference_mode", "set_grad_enabled")
_COUNTING = ("argmax", "eq", "topk")
_NO_LOSS_READ = {
    "summed": "the training loop keeps no sum or list of its losses as numbers",
    "logged": "no call prints or logs a training loss as a number",
}


def _no_grads(script: Script) -> list[Span]:
    """Find each `no_grad` around a forward pass. One around a manual update does not count."""
    missing = "no forward pass runs under `no_grad`"
    spans = sites_of(
        script, (e for e in script.run.of(GradGuard) if e.name in _GRAD_MODES), missing
    )
    return distinct((span for span in spans if _passes_under(script, span)), missing)


def _passes_under(script: Script, span: Span) -> list[CallPath]:
    passes: list[Forward | Loss] = [*script.run.of(Forward), *script.run.of(Loss)]
    paths = script.by_path(event for event in passes if not event.graph)
    statement = span.statements[0]
    if isinstance(statement, cst.With | cst.FunctionDef):
        # Inside the script's own context manager, it covers the `with` blocks that use that.
        callers = (frame for path in script.by_path(span.events) for frame in path.frames[:-1])
        blocks = [statement, *(f.statement for f in callers if isinstance(f.statement, cst.With))]
        found = [path for path in paths if any(map(path.inside, blocks))]
        if found or any(map(_writes_in_place, span.file.walk(statement.body))):
            return found
        # A model made of plain tensors has no forward event, so look for reads of its result.
        return [path for path in script.by_path(script.run.of(Read)) if path.inside(statement)]
    call = span.path.frame.call(*_GRAD_MODES)
    if call is None or (call.args and dotted(call.args[0].value) == ("True",)):
        return []
    # A call such as `set_grad_enabled(False)`, or a context manager that is entered later.
    function = span.path.frame.function
    return [path for path in paths if function is None or path.inside(function)]


def _writes_in_place(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.AugAssign) or called_name(node).endswith("_")


def _decorator_or_item(span: Span) -> cst.CSTNode | None:
    """The decorator or `with` item that consists of the `no_grad` alone."""
    frame = span.path.frame
    for node in span.file.outward(frame.node):
        if isinstance(node, cst.Decorator | cst.WithItem):
            guard = node.decorator if isinstance(node, cst.Decorator) else node.item
            return node if guard in frame.calls or dotted(guard) else None
    return None


def _removal(span: Span) -> list[Edit]:
    file, statement, part = span.file, span.statements[0], _decorator_or_item(span)
    if isinstance(statement, cst.FunctionDef) and isinstance(part, cst.Decorator):
        index = list(statement.decorators).index(part)
        return [Alter(file, statement, lambda node: _undecorated(node, index))]
    if isinstance(statement, cst.With) and isinstance(part, cst.WithItem) and not part.asname:
        if len(statement.items) == 1:
            return [Unwrap(file, statement)]
        items = [item for item in statement.items if item is not part]
        items[-1] = items[-1].with_changes(comma=statement.items[-1].comma)
        return [Alter(file, statement, lambda node: node.with_changes(items=items))]
    call = span.path.frame.call(*_GRAD_MODES)
    if call is None:
        raise NotApplicable("the `no_grad` comes from a helper function")
    if isinstance(statement, cst.Expr) and statement.value is call:
        return [Remove(file, statement)]
    torch, imports = torch_at(file, statement)
    return [*imports, replace(file, call, cst.parse_expression(f"{torch}.enable_grad()"))]


def _undecorated(function: cst.FunctionDef, index: int) -> cst.FunctionDef:
    kept = list(function.decorators)
    comments = kept.pop(index).leading_lines
    below = [*comments, *function.lines_after_decorators]
    return function.with_changes(decorators=kept, lines_after_decorators=below)


def _remove_and_retain(script: Script, span: Span) -> Change:
    setup = _summing_tensors(script, _passes_under(script, span))
    return Change([*setup, *_removal(span)], setup)


def _inference_mode(script: Script, span: Span) -> Change:
    name = span.of(GradGuard)[0].name
    if name == "inference_mode":
        raise NotApplicable("the script already uses `inference_mode`")
    file, frame, part = span.file, span.path.frame, _decorator_or_item(span)
    guard = frame.calls[0].func if frame.calls else getattr(part, "decorator", None)
    if name != "no_grad" or guard is None:
        raise NotApplicable(f"the script uses `{name}` here, not a plain `no_grad`")
    if isinstance(guard, cst.Attribute):
        return Change([replace(file, guard.attr, cst.Name("inference_mode"))])
    torch, imports = torch_at(file, span.statements[0])
    return Change([*imports, replace(file, guard, cst.parse_expression(f"{torch}.inference_mode"))])


def _summing_tensors(script: Script, passes: list[CallPath]) -> list[Edit]:
    """Edits that make the evaluation sum its losses as tensors. Empty if it already does."""
    updates = script.by_path(script.run.of(Update))

    def in_batch_loop(path: CallPath) -> bool:
        with_training = max((path.shared(update) for update in updates), default=0)
        loops = (depth for each in passes for depth in path.shared_loops(each))
        return any(depth >= with_training for depth in loops)

    losses = [path for path in passes if Loss in script.kinds_at(path.statement)]
    undone: dict[cst.CSTNode, Edit] = {}
    restored: dict[cst.CSTNode, list[Edit]] = {}
    for reading in readings(script):
        if reading.graph or not _may_be_loss(reading, losses):
            continue
        for use in reading.uses:
            if use.kind == "summed" and in_batch_loop(use.path):
                undone[reading.number] = reading.keep_tensor()
                restored[use.path.statement] = _back_to_numbers(reading, use.path)
    if not undone and not any(in_batch_loop(path) and _sums_tensor(path) for path in losses):
        raise NotApplicable("the evaluation does not sum its losses over batches")
    return [*undone.values(), *(edit for edits in restored.values() for edit in edits)]


def _may_be_loss(reading: Reading, losses: list[CallPath]) -> bool:
    """Whether the value may be a loss. A count of correct predictions has no graph to retain."""
    file = reading.path.file
    if reading.of_loss:
        return True
    if losses:
        named = set().union(*(bound_in(path.file, path.statement) for path in losses))
        return any(name.value in named for name in reads(file, reading.tensor))
    nodes = file.walk(reading.tensor)
    counts = any(isinstance(n, cst.Comparison) or called_name(n) in _COUNTING for n in nodes)
    return reading.is_scalar and not counts


def _sums_tensor(loss: CallPath) -> bool:
    file, named = loss.file, bound_in(loss.file, loss.statement)
    blocks = (file.siblings(outer) for outer in file.statements_around(loss.statement))
    return any(
        statement is loss.statement or any(n.value in named for n in reads(file, statement.value))
        for block in blocks
        for statement in block
        if isinstance(statement, cst.AugAssign)
    )


def _back_to_numbers(reading: Reading, use: CallPath) -> list[Edit]:
    """Turn the sum back into numbers after the loop, because `round` and `json` refuse tensors."""
    file, statement = use.file, use.statement
    outer = (s for s in file.statements_around(statement)[1:] if not isinstance(s, cst.With))
    loop = next(outer, None)
    if not isinstance(loop, cst.For | cst.While) or called_name(reading.number) == "detach":
        return []
    if any(isinstance(node, cst.BaseComp) for node in file.outward(use.frame.node)):
        return []
    value = getattr(statement, "value", None)
    if isinstance(statement, cst.Expr) and called_name(value) == "append":
        kept = dotted_name(receiver(value))
        line = kept and f"{kept}[:] = [x.item() if hasattr(x, 'item') else x for x in {kept}]"
    else:
        total = dotted(updated_by(statement))
        code = file.walk(use.frame.function or file.module)
        was_tensor = any(dotted(n.value) == total for n in code if isinstance(n, cst.Attribute))
        line = "" if was_tensor or not total else "{0} = {0}.item()".format(".".join(total))
    return [Insert(file, loop, [parse_line(file, line)], after=True)] if line else []


NO_GRAD = (
    Entry(
        "no-grad-missing",
        Group.CORE,
        what="The `no_grad` block or decorator around a forward pass is removed.",
        why="Each forward pass builds an autograd graph, which lives as long as its output does.",
        fix="Evaluate under `torch.no_grad()` or `torch.inference_mode()`.",
        find=_no_grads,
        edit=lambda script, span: Change(_removal(span)),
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
        Group.CORE,
        what="The `no_grad` is removed from an evaluation that sums its losses as tensors.",
        why="The sum refers to each batch's graph, and no backward pass frees the activations.",
        fix="Evaluate under `torch.no_grad()`, and sum `loss.item()`.",
        find=_no_grads,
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
        Group.CONTROL,
        what="`inference_mode` replaces `no_grad`.",
        why="It builds no graph either, but autograd refuses to save the tensors made under it.",
        fix="None is needed, as long as no tensor made under it is used in training.",
        find=_no_grads,
        edit=_inference_mode,
        example="""
            -with torch.no_grad():
            +with torch.inference_mode():
                 for x, y in val_loader:
                     print(criterion(model(x), y).item())
        """,
    ),
)


def _loss_reads(script: Script, kind: str) -> list[Reading]:
    passes = script.by_path(script.run.of(Backward))
    found = []
    for reading in readings(script):
        in_loop = any(reading.path.shared_loops(each) for each in passes)
        if not reading.graph or not reading.is_scalar or not (reading.of_loss or in_loop):
            continue
        uses = reading.uses
        summed = any(
            use.kind == "summed" and any(use.path.shared_loops(each) for each in passes)
            for use in uses
        )
        logged = not summed and any(use.kind == "logged" for use in uses)
        if (summed if kind == "summed" else logged) and not is_stop_gradient(script, reading):
            found.append(reading)
    return found


def _loss_read_sites(script: Script, kind: str) -> list[Span]:
    spans = (span_at(each.path) for each in _loss_reads(script, kind))
    return distinct(spans, _NO_LOSS_READ[kind])


def _keep_tensor(script: Script, span: Span, kind: str) -> Change:
    own = {r.number: r for r in _loss_reads(script, kind) if r.path.statement is span.statements[0]}
    return Change([reading.keep_tensor() for reading in own.values()])


_LOGGING_EXAMPLE = """
    total = 0.0
    for x, y in loader:
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.item()
        print(f"loss {loss.item():.4f}")
"""
RETAINED_LOSSES = (
    Entry(
        "loss-accumulated",
        Group.CORE,
        loops=("transformer",),
        what="The training loss is summed as a tensor, without `.item()` or `.detach()`.",
        why="The sum refers to each step's autograd graph, so none of them can be freed.",
        fix="Sum `loss.item()`, or `loss.detach()` to avoid a host sync.",
        find=partial(_loss_read_sites, kind="summed"),
        edit=partial(_keep_tensor, kind="summed"),
        example=example_from(_LOGGING_EXAMPLE, {"total +=": "total += loss"}),
    ),
    Entry(
        "loss-logged",
        Group.CORE,
        what="The logging call is given the loss tensor, not a number.",
        why="The graph lives as long as the logger holds the tensor.",
        fix="Log `loss.item()`.",
        find=partial(_loss_read_sites, kind="logged"),
        edit=partial(_keep_tensor, kind="logged"),
        example=example_from(_LOGGING_EXAMPLE, {"print": 'print(f"loss {loss:.4f}")'}),
    ),
)
