"""The set-up in which an evaluation sums its losses as tensors."""

import libcst as cst

from buglab.mutation.change import NotApplicable
from buglab.mutation.scalar_reads import Reading, readings
from buglab.source.edits import Edit, Insert, parse_line
from buglab.source.names import Dotted, bound_in, called_name, dotted, reads, receiver
from buglab.source.place import Place
from buglab.source.script import Script
from buglab.trace.events import Loss, Update

_COUNTING = ("argmax", "eq", "topk")


def summing_tensors(script: Script, passes: list[Place]) -> list[Edit]:
    """For the evaluation that makes these passes. Empty if it sums tensors already."""
    updates = script.places(script.run.of(Update))

    def in_batch_loop(place: Place) -> bool:
        with_training = max((place.shared(update) for update in updates), default=0)
        loops = (depth for each in passes for depth in place.shared_loops(each))
        return any(depth >= with_training for depth in loops)

    losses = [place for place in passes if Loss in script.kinds_at(place.statement)]
    undone: dict[cst.CSTNode, Edit] = {}
    restored: dict[cst.CSTNode, list[Edit]] = {}
    for reading in readings(script):
        if reading.graph or not _may_be_loss(reading, losses):
            continue
        for use in reading.uses:
            if use.kind == "summed" and in_batch_loop(use.place):
                undone[reading.number] = reading.undone()
                restored[use.place.statement] = _back_to_numbers(reading, use.place)
    if not undone and not any(in_batch_loop(place) and _sums_tensor(place) for place in losses):
        raise NotApplicable("the evaluation sums no losses over batches")
    return [*undone.values(), *(edit for edits in restored.values() for edit in edits)]


def _may_be_loss(reading: Reading, losses: list[Place]) -> bool:
    """A count of right answers has no graph to keep."""
    file = reading.place.file
    if reading.of_loss:
        return True
    if losses:
        named = set().union(*(bound_in(place.file, place.statement) for place in losses))
        return any(name.value in named for name in reads(file, reading.tensor))
    nodes = file.walk(reading.tensor)
    counts = any(isinstance(n, cst.Comparison) or called_name(n) in _COUNTING for n in nodes)
    return reading.is_scalar and not counts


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
    outer = (s for s in file.statements_around(statement)[1:] if not isinstance(s, cst.With))
    loop = next(outer, None)
    if not isinstance(loop, cst.For | cst.While) or called_name(reading.number) == "detach":
        return []
    if any(isinstance(node, cst.BaseComp) for node in file.outward(use.frame.node)):
        return []
    value = getattr(statement, "value", None)
    if isinstance(statement, cst.Expr) and called_name(value) == "append":
        kept = ".".join(dotted(receiver(value)))
        line = kept and f"{kept}[:] = [x.item() if hasattr(x, 'item') else x for x in {kept}]"
    else:
        total = _total(statement)
        code = file.walk(use.frame.function or file.module)
        was_tensor = any(dotted(n.value) == total for n in code if isinstance(n, cst.Attribute))
        line = "" if was_tensor or not total else "{0} = {0}.item()".format(".".join(total))
    return [Insert(file, loop, [parse_line(file, line)], after=True)] if line else []


def _total(statement: cst.CSTNode) -> Dotted:
    if isinstance(statement, cst.Assign):
        return dotted(statement.targets[0].target)
    return dotted(statement.target) if isinstance(statement, cst.AugAssign) else ()
