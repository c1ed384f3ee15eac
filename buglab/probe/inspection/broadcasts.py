"""A column of N values and a flat vector of N, which broadcast to a table of all N by N pairs.

Scripts build such tables on purpose, to search, rank or mask them. It is a mistake where the table
compares predictions with targets, and is then only averaged.
"""

import math
from collections.abc import Iterator

from buglab.probe.inspection.experiment import Scene, When, experiment
from buglab.probe.inspection.tape import LAYERS, MOVES, Operation, Value, ancestors, same_line
from buglab.probe.inspection.trials import Blocked
from buglab.trace.experiments import Evidence, Experiment, Obstacle

_COMPARISONS = {"sub", "rsub", "subtract", "eq", "ne"}
_PRODUCTS = {"mul", "multiply"}  # of a log-probability and its target, or of a table and weights
_SUMS = {"sum", "mean", "nansum", "nanmean", "linalg_vector_norm", "norm", "count_nonzero"}
# These treat a table's rows as lists of candidates, and return as many values.
_ALONG_ROWS = {"_softmax", "_log_softmax", "softmax", "log_softmax", "sort", "triu", "tril"}


@experiment(Experiment.BROADCASTS, When.END)
def broadcasts(scene: Scene) -> Iterator[Evidence]:
    forward = [each for each in scene.tape.operations if not each.in_backward]
    tables = list(filter(_makes_table, forward))
    in_loss = set(ancestors(scene.tape.losses)) if tables else set()
    for table in tables:
        uses = _uses_of(table)
        sums = [each for each in uses if each.name in _SUMS or each.name.endswith("_loss")]
        if table not in in_loss:  # outside a loss, a sum for each row is a count or a rank
            sums = [each for each in sums if _size(each.outputs[0]) == 1]
        if sums and any(_compares(each, table) for each in uses) and not _is_meant(table, forward):
            shapes = " and ".join(str(each.shape) for each in table.inputs)
            names = {"shapes": shapes, "in": "loss" if table in in_loss else "metric"}
            yield Evidence("loss-broadcast", table.stack, names=names, related=(sums[0].stack,))
    if scene.plan.evaluation_calls and not any(each.in_evaluation for each in forward):
        raise Blocked(Obstacle.EVALUATION_TOO_LATE, "those of training were examined")


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _makes_table(operation: Operation) -> bool:
    if len(operation.inputs) != 2 or len(operation.outputs) != 1:
        return False
    flat, column = sorted((each.shape for each in operation.inputs), key=len)
    is_square = operation.outputs[0].shape[-2:] == flat[-1:] * 2
    return column == (*flat, 1) and is_square and flat[-1] > 1


def _uses_of(table: Operation) -> list[Operation]:
    """The table, the operations that work on it value by value, and those that then reduce it."""
    uses, size = [table], _size(table.outputs[0])
    for use in uses:
        if use.name in LAYERS or use.name in _ALONG_ROWS or not use.outputs:
            continue
        selects_rows = use.name == "index" and len(use.outputs[0].shape) > 1
        if _size(use.outputs[0]) >= size or selects_rows:
            uses += (e for e in use.outputs[0].read_by if not e.in_backward and e not in uses)
    return uses


def _compares(operation: Operation, table: Operation) -> bool:
    """Whether it sets a prediction against data, of which one has a value for each row."""
    names = _COMPARISONS | _PRODUCTS if operation is table else _COMPARISONS
    if operation.name not in names or len(operation.inputs) != 2:
        return False
    one, other = operation.inputs
    if min(_size(one), _size(other)) != _size(table.inputs[0]):
        return False
    return one.requires_grad != other.requires_grad or _is_learnt(one) != _is_learnt(other)


def _is_learnt(value: Value) -> bool:
    earlier = ancestors([value.made_by] if value.made_by else [])
    return any(each.parameter for operation in earlier for each in operation.inputs)


def _is_meant(table: Operation, forward: list[Operation]) -> bool:
    sources = {each.source for each in table.inputs}
    if any(each.parameter or _is_grid(each) for each in sources):
        return True  # it is as long as the batch by chance
    if len(sources) == 1:
        return table.name != "add"  # two columns of one output may add up to a prediction
    distances = (each for each in forward if each.name in ("_pdist_forward", "_cdist_forward"))
    if any({value.source for value in each.inputs} < sources for each in distances):
        return True  # one side is also compared with itself, as in an energy distance
    column = max(table.inputs, key=lambda each: len(each.shape)).made_by
    if column is None or column.name not in (*MOVES, "reshape"):
        return False
    # A mistake adapts the targets to a shape that the model lacks, as in `pred - y.unsqueeze(1)`.
    adds_axis = len(column.inputs[0].shape) < len(column.outputs[0].shape)
    if adds_axis and same_line(column, table) and _is_learnt(column.outputs[0]):
        return True
    # The script shaped the column itself. Does it show elsewhere that it is working with pairs?
    weighed_by = {parent for use in _uses_of(table) for parent in ancestors([use], _is_on_tables)}
    for other in (each for each in forward if each.step == table.step and len(each.inputs) == 2):
        others = {each.source for each in other.inputs}
        if not _makes_table(other):
            if (other.name, others) == (table.name, sources) and same_line(column, table):
                return True  # it also compares the two row by row
        elif len(others) == 1 and (others < sources or other in weighed_by):
            return True
    return False


def _is_grid(value: Value) -> bool:
    return value.made_by is not None and value.made_by.name in ("arange", "linspace", "logspace")


def _is_on_tables(operation: Operation) -> bool:
    return any(
        len(each.shape) > 1 and each.shape[-1] == each.shape[-2] for each in operation.inputs
    )
