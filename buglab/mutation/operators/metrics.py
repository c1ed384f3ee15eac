"""Mistakes in the numbers that a script logs: epoch averages, the learning rate and the loss."""

import libcst as cst

from buglab.analysis.run import Run, by_call_site
from buglab.mutation.dormancy import rate_never_moves
from buglab.mutation.mutant import STEP_EXAMPLE, Change, Entry, example_from
from buglab.mutation.operators.optimizer import schedule_steps
from buglab.mutation.scalar_reads import readings
from buglab.source.edits import (
    Edit,
    Insert,
    NotApplicable,
    parse_line,
    reduce_to,
    replace,
    rewrite_as,
)
from buglab.source.file import SourceFile, Statement, earlier_statements
from buglab.source.moves import move, near
from buglab.source.roles import loss_of_backward
from buglab.source.script import CallPath, Script, Span, distinct, sites_of, span_at
from buglab.source.syntax import (
    called_name,
    dotted,
    dotted_name,
    innermost_loop,
    is_division,
    key_of,
    latest_value,
)
from buglab.trace.events import Backward, LoaderPass, Loss, Printed, Read


def _size_in(file: SourceFile, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The batch size that the expression gives, as `len(y)` does, directly or by a variable."""
    if isinstance(node, cst.Name):
        return _size_in(file, value) if (value := latest_value(file, node)) else None
    is_shape = dotted(node.value if isinstance(node, cst.Subscript) else node)[-1:] == ("shape",)
    return node if is_shape or called_name(node) in ("len", "size", "numel") else None


def _weighted_loss(file: SourceFile, statement: Statement) -> cst.BaseExpression | None:
    """The `loss` of `total += loss * len(y)`."""
    product = getattr(statement, "value", None) if _adds(statement) else None
    if not isinstance(product, cst.BinaryOperation):
        return None
    pairs = (product.left, product.right), (product.right, product.left)
    found = (loss for loss, weight in pairs if _size_in(file, weight))
    return next(found, None) if isinstance(product.operator, cst.Multiply) else None


def _adds(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.AugAssign) and isinstance(node.operator, cst.AddAssign)


def _weighted_sums(script: Script) -> list[Span]:
    """Find sums of losses weighted by batch size. A site's events are its loop's losses."""
    losses, spans = script.by_path(script.run.of(Loss)), []
    for reading in readings(script):
        for path in (use.path for use in reading.uses if reading.is_scalar):
            loops = path.loops[-1:]
            if loops and _weighted_loss(path.file, path.statement):
                own = (e for p, e in losses.items() if loops[0] in path.shared_loops(p))
                spans.append(span_at(path, next(own, [])))
    uneven = [s for s in spans if len({loss.rows for loss in s.of(Loss)}) > 1]
    return distinct(uneven or spans, "no sum of losses is weighted by the size of each batch")


def _drop_weight(script: Script, span: Span) -> Change:
    file, statement = span.file, span.statements[0]
    loss = _weighted_loss(file, statement)
    assert isinstance(statement, cst.AugAssign) and loss is not None
    if (loop := innermost_loop(file, statement)) is None:
        raise NotApplicable("the loop over batches is in another function than the sum")
    means = [
        node
        for node in file.walk(span.path.frame.function or file.module)
        if is_division(node)
        if file.start(node) > file.end(loop) and file.scope_of(node) is span.path.frame.scope
        if any(part.deep_equals(statement.target) for part in file.walk(node.left))
    ]
    if not means:
        raise NotApplicable("the sum is not divided after its loop, in the same function")
    edits = [reduce_to(file, statement.value, loss)]
    return Change([*edits, *_divide_by_batches(script, span.path, loop, means[0])])


def _divide_by_batches(
    script: Script, path: CallPath, loop: Statement, mean: cst.BinaryOperation
) -> list[Edit]:
    file = path.file
    counters = [
        node
        for node in file.walk(loop)
        if isinstance(node, cst.AugAssign) and _adds(node) and node.target.deep_equals(mean.right)
    ]
    if len(counters) == 1:
        code = file.walk(path.frame.function or file.module)
        divisors = (node.right for node in code if isinstance(node, cst.BinaryOperation))
        # If something else, such as an accuracy, is divided by the counter, it must not change.
        if sum(each.deep_equals(mean.right) for each in divisors) == 1:
            return [replace(file, counters[0].value, cst.Integer("1"))]
    batches = loop.iter if isinstance(loop, cst.For) else None
    while isinstance(batches, cst.Call) and called_name(batches) == "enumerate" and batches.args:
        batches = batches.args[0].value
    passes = script.by_path(each for each in script.run.of(LoaderPass) if each.length)
    if not dotted(batches) or not any(each.statement is loop for each in passes):
        raise NotApplicable(
            "the loop has no counter or DataLoader that gives the number of batches"
        )
    return [replace(file, mean.right, cst.parse_expression(f"len({dotted_name(batches)})"))]


def _batches_are_even(run: Run) -> str | None:
    sizes = [{loss.rows for loss in losses} for losses in by_call_site(run.of(Loss))]
    if not sizes or any(len(each) > 1 for each in sizes):
        return None
    return "no batch is shorter than the others, so both means are the same"


def _means_over_batches(script: Script) -> list[Span]:
    """Find each `total / len(loader)` after the training loop. A site points at its `loader`."""
    spans = []
    for path in script.by_path(script.run.of(LoaderPass)):
        file, loop = path.file, path.statement
        block = file.parent(loop)
        if not isinstance(loop, cst.For) or not isinstance(block, cst.IndentedBlock | cst.Module):
            continue
        if not any(file.holds(loop, p.statement) for p in script.by_path(script.run.of(Backward))):
            continue
        loaders = {dotted(node) for node in file.walk(loop.iter)} - {()}
        for line in block.body[list(block.body).index(loop) + 1 :]:
            for sized in _lengths_divided_by(file, line):
                if dotted(sized) in loaders:
                    spans.append(span_at(path.at(sized)))
    return distinct(spans, "no total is divided by the length of the training loader")


def _lengths_divided_by(file: SourceFile, within: cst.CSTNode) -> list[cst.BaseExpression]:
    """Find the `x` of each `... / len(x)`."""
    divisors = (node.right for node in file.walk(within) if is_division(node))
    calls = (node for node in divisors if isinstance(node, cst.Call) and node.args)
    return [call.args[0].value for call in calls if called_name(call) == "len"]


def _divide_by_rows(script: Script, span: Span) -> Change:
    loader = span.path.frame.node
    assert isinstance(loader, cst.Name | cst.Attribute)
    return Change([rewrite_as(span.file, loader, "{old}.dataset")])


def _validation_sums(script: Script) -> list[Span]:
    spans = [
        span
        for span in _weighted_sums(script)
        if span.of(Loss) and not any(loss.consumed for loss in span.of(Loss))
    ]
    return distinct(spans, "no validation loss is summed over batches")


def _overwrite(script: Script, span: Span) -> Change:
    added = span.statements[0]
    assert isinstance(added, cst.AugAssign)
    assigned = cst.Assign([cst.AssignTarget(added.target)], added.value)
    return Change([replace(span.file, added, assigned)])


AVERAGES = (
    Entry(
        "total-overwritten",
        loops=("onecycle",),
        what="The validation loop assigns each batch's loss to the total, instead of adding it.",
        why="Only the last batch is left in the total, which is still divided by all the rows.",
        fix="Write `total += ...`.",
        rule="metric-from-last-batch",
        find=_validation_sums,
        edit=_overwrite,
        example="""
             total, count = 0.0, 0
             with torch.no_grad():
                 for x, y in val_loader:
            -        total += criterion(model(x), y).item() * len(y)
            +        total = criterion(model(x), y).item() * len(y)
                     count += len(y)
             print(f"val {total / count:.4f}")
        """,
    ),
    Entry(
        "mean-of-batch-means",
        loops=("onecycle",),
        what="An epoch's loss is the plain mean of its batches' losses.",
        why="A short last batch counts as much as a full one, so each of its rows counts more.",
        fix="Sum `loss * len(batch)`, and divide by the number of rows.",
        find=_weighted_sums,
        edit=_drop_weight,
        dormant=_batches_are_even,
        example="""
             total, count = 0.0, 0
             with torch.no_grad():
                 for x, y in val_loader:
            -        total += criterion(model(x), y).item() * len(y)
            -        count += len(y)
            +        total += criterion(model(x), y).item()
            +        count += 1
             print(f"val {total / count:.4f}")
        """,
    ),
    Entry(
        "loss-divided-by-rows",
        rule="printed-loss-miscounted",
        loops=("accumulation",),
        what="A sum of the batches' mean losses is divided by the number of rows.",
        why="Each loss is already a mean over its rows, so the log is too low by the batch size.",
        fix="Divide by the number of batches, or weight each batch's loss by its rows.",
        find=_means_over_batches,
        edit=_divide_by_rows,
        example="""
             batches = torch.utils.data.DataLoader(loader, batch_size=None)
             total = 0.0
             for x, y in batches:
                 optimizer.zero_grad()
                 loss = criterion(model(x), y)
                 loss.backward()
                 optimizer.step()
                 total += loss.item()
            -print(total / len(batches))
            +print(total / len(batches.dataset))
        """,
    ),
)


def _is_rate(file: SourceFile, node: cst.CSTNode) -> bool:
    """`get_last_lr()` or `param_groups[i]["lr"]`, being read."""
    if not isinstance(node, cst.Subscript) or not isinstance(node.value, cst.Subscript):
        return called_name(node) == "get_last_lr"
    is_read = getattr(file.parent(node), "target", None) is not node
    return is_read and key_of(node) == "lr" and dotted(node.value.value)[-1:] == ("param_groups",)


def _only_reports_rate(script: Script, file: SourceFile, statement: Statement) -> bool:
    nodes = list(file.walk(statement))
    if not isinstance(statement, cst.Assign | cst.AnnAssign | cst.Expr | cst.If):
        return False
    inner = (node for node in nodes if isinstance(node, Statement))
    return any(_is_rate(file, node) for node in nodes) and all(
        script.kinds_at(each) <= {Printed, Read}
        and not isinstance(each, cst.Break | cst.Continue | cst.Return)
        for each in inner
    )


def _rate_readings(script: Script) -> list[Span]:
    """Find reads of the learning rate. A site's events are the scheduler steps after it."""
    spans = []
    for step in schedule_steps(script):
        file, path = step.file, step.path
        around = file.statements_around(path.statement)[1:]
        loop = innermost_loop(file, around[0]) if around else None
        spans += [
            span_at(path.at(statement), step.events)
            for statement in earlier_statements(file, path.statement)
            if loop is None or file.holds(loop, statement)
            if _only_reports_rate(script, file, statement)
        ]
    return distinct(spans, "no statement reads the learning rate before `scheduler.step()`")


def _after_schedule(script: Script, span: Span) -> Change:
    step = script.locate(span.events[0])
    assert step is not None
    return Change(move(script, span, near(step, span.path, after=True)))


def _backward_passes(script: Script) -> list[Span]:
    passes = (each for each in script.run.of(Backward) if each.loss is not None)
    return sites_of(script, passes, "no statement calls `backward` on a loss")


def _is_read_each_time(script: Script, backward: CallPath) -> bool:
    loop, passes = backward.loops[-1], script.all_paths[backward]
    times = sum(isinstance(event, Backward) for event in passes)
    reads = script.by_path(each for each in script.run.of(Read) if each.method != "detach")
    return any(
        loop in path.shared_loops(backward) and 2 * sum(each.count for each in own) > times
        for path, own in reads.items()
    )


def _read_each_step(script: Script, span: Span) -> Change:
    path, loss = span.path, loss_of_backward(script, span.path)
    if not path.loops:
        raise NotApplicable("the backward pass is not inside a loop")
    if _is_read_each_time(script, path):
        raise NotApplicable("the script already reads a tensor's value on most steps")
    if is_division(loss):
        loss = loss.left
    if not dotted(loss) or path.frame.detached or not isinstance(path.statement, cst.Expr):
        raise NotApplicable("the loss is not in a variable that can be read after `backward`")
    line = parse_line(span.file, f"{dotted_name(loss)}.item()")
    return Change([Insert(span.file, path.statement, [line], after=True)])


LOGGING = (
    Entry(
        "lr-logged-after-step",
        loops=("accumulation",),
        what="The learning rate is read for the log after `scheduler.step()`.",
        why="The step has already set the next rate, so the log runs one step ahead of training.",
        fix="Read the rate before `scheduler.step()`.",
        find=_rate_readings,
        edit=_after_schedule,
        dormant=rate_never_moves,
        example="""
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
                 optimizer.step()
            -    lr = scheduler.get_last_lr()[0]
                 scheduler.step()
            +    lr = scheduler.get_last_lr()[0]
                 print(f"lr {lr:.4f}")
        """,
    ),
    Entry(
        "item-every-step",
        loops=("onecycle",),
        what="The loss is read with `.item()` on every step, as a progress bar would.",
        why="On a GPU, each read makes the host wait for all queued work. No result changes.",
        fix="Sum `loss.detach()` on the device, and call `.item()` when the sum is logged.",
        find=_backward_passes,
        edit=_read_each_step,
        example=example_from(STEP_EXAMPLE, {"backward": "{old}\nloss.item()"}),
    ),
)
