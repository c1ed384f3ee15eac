"""Mistakes in a Dataset, and in the arguments of a DataLoader."""

from collections.abc import Iterable, Iterator
from itertools import count

import libcst as cst

from buglab.analysis.row_sets import batches_fed, evaluated_series
from buglab.analysis.run import Run
from buglab.mutation.mutant import Change, Entry, example_from
from buglab.mutation.operators.seeding import OWN_GENERATORS
from buglab.source.calls import (
    called_definitions,
    class_around,
    executed,
    library_bases,
    with_helpers,
)
from buglab.source.edits import (
    Alter,
    Edit,
    Insert,
    NotApplicable,
    Remove,
    drop_keyword,
    replace,
    rewrite_as,
    set_keyword,
)
from buglab.source.file import SourceFile
from buglab.source.script import Script, Span, distinct, path_to, span_at
from buglab.source.syntax import (
    argument,
    assigned_value,
    bindings,
    called_name,
    calls_within,
    dotted,
    dotted_name,
    imported_name,
    reads,
    receiver,
    target_of,
)
from buglab.trace.events import Batch, LoaderPass

_IN_PLACE: dict[type, type[cst.BaseAugOp]] = {
    cst.Add: cst.AddAssign,
    cst.Subtract: cst.SubtractAssign,
    cst.Multiply: cst.MultiplyAssign,
    cst.Divide: cst.DivideAssign,
}
# A loader without workers refuses these.
_NEED_WORKERS = ("persistent_workers", "prefetch_factor", "timeout", "multiprocessing_context")


def _first_transforms(script: Script) -> list[Span]:
    """Find the first transform in the `__getitem__` of each Dataset class."""
    if not script.run.of(Batch):
        raise NotApplicable("no DataLoader is used")
    spans = []
    for called in dict.fromkeys(d for p in executed(script) for d in called_definitions(script, p)):
        is_dataset = any(b.startswith("torch.utils.data.") for b in library_bases(script, called))
        if is_dataset and (method := called.method("__getitem__")):
            nodes = list(_transforms(called.file, method))[:1]
            spans += [span_at(path_to(called.file, node)) for node in nodes]
    return distinct(spans, "no Dataset's `__getitem__` does arithmetic on a stored row")


def _transforms(file: SourceFile, method: cst.FunctionDef) -> Iterator[cst.CSTNode]:
    """Arithmetic on a stored row, and copies of one that are then changed in place."""
    for node in file.walk(method.body):
        row = None
        if isinstance(node, cst.BinaryOperation) and type(node.operator) in _IN_PLACE:
            row = node.left if _can_hoist(file, node) else None
        elif called_name(node) in ("clone", "copy") and _is_changed_later(file, method, node):
            row = receiver(node)
        if _is_stored_row(file, method, row):
            yield node


def _is_stored_row(file: SourceFile, method: cst.FunctionDef, node: cst.CSTNode | None) -> bool:
    """`self.table[index]`, or a variable that was last set to that."""
    if isinstance(node, cst.Name):
        start = file.start(file.statement_of(node))
        earlier = (b.node for b in bindings(file.scope_of(node), node.value))
        last = max((n for n in earlier if file.start(n) < start), key=file.start, default=None)
        node = assigned_value(file, last) if isinstance(last, cst.Name) else None
    owner = dotted(node.value) if isinstance(node, cst.Subscript) else ()
    return len(owner) > 1 and owner[0] in [p.name.value for p in method.params.params[:1]]


def _can_hoist(file: SourceFile, node: cst.CSTNode) -> bool:
    """Whether the expression always runs, so that it can move to a line above its statement."""
    statement = file.statement_of(node)
    barriers = cst.IfExp | cst.BooleanOperation | cst.Lambda | cst.BaseComp | cst.Subscript
    guarded = any(isinstance(outer, barriers) for outer in file.outward(node))
    return isinstance(statement, cst.Assign | cst.Return) and not guarded


def _is_changed_later(file: SourceFile, method: cst.FunctionDef, copy: cst.CSTNode) -> bool:
    statement = file.statement_of(copy)
    names = (name for name in file.walk(statement) if isinstance(name, cst.Name))
    variable = next((name.value for name in names if assigned_value(file, name) is copy), None)
    for name in reads(file, method.body, variable) if variable else ():
        user = file.parent(name)
        if isinstance(user, cst.Attribute) and user.attr.value.endswith("_"):
            return True
        changed = user if isinstance(user, cst.Subscript) and user.value is name else name
        outer = file.parent(changed)
        if isinstance(outer, cst.AugAssign | cst.AssignTarget) and outer.target is changed:
            return True
    return False


def _transform_in_place(script: Script, span: Span) -> Change:
    edits = _in_place(span)
    if any(start.workers for start in script.run.of(LoaderPass)):
        # Workers are not traced, so count the mutant as having run once the dataset is built.
        owner = class_around(span.file, span.path.statement)
        assert owner is not None
        built = next(p for p in executed(script) if owner in called_definitions(script, p))
        edits.append(Alter(built.file, built.statement, lambda same: same))
    return Change(edits)


def _in_place(span: Span) -> list[Edit]:
    file, node, statement = span.file, span.path.frame.node, span.path.statement
    if not isinstance(node, cst.BinaryOperation):
        original = receiver(node)
        assert original is not None
        return [replace(file, node, original)]
    target = target_of(statement)
    steps: list[cst.BaseSmallStatement] = []
    if isinstance(node.left, cst.Name):
        row = cst.Name(node.left.value)
    else:
        row = cst.Name(_free_name(span, target))
        steps.append(cst.Assign([cst.AssignTarget(row)], node.left))
    steps.append(cst.AugAssign(row, _IN_PLACE[type(node.operator)](), node.right))
    edits: list[Edit] = [Insert(file, statement, [cst.SimpleStatementLine([s]) for s in steps])]
    if target and file.parent(node) is statement and row.deep_equals(target):
        return [*edits, Remove(file, statement)]
    return [*edits, replace(file, node, row)]


def _free_name(span: Span, target: cst.CSTNode | None) -> str:
    file, statement = span.file, span.path.statement
    if isinstance(target, cst.Name) and not any(reads(file, statement, target.value)):
        return target.value
    names = (f"row{number or ''}" for number in count())
    return next(name for name in names if name not in file.scope_of(statement))


def _never_read_again(run: Run) -> str | None:
    here = [start.loader for start in run.of(LoaderPass) if not start.workers]
    if len(here) > len(set(here)):
        return None
    if any(start.workers for start in run.of(LoaderPass)):
        return "each worker changes only its own copy of the dataset, which lasts for one epoch"
    return "no loader is iterated a second time"


DATASET = (
    Entry(
        "dataset-row-in-place",
        loops=("regression",),
        what="The dataset's `__getitem__` transforms a row in place.",
        why="Indexing a tensor or an array gives a view, so the transform is written into the "
        "dataset, and applied once more on every pass.",
        fix="Write `row = row - mean`, or copy the row first.",
        rule="dataset-altered",
        find=_first_transforms,
        edit=_transform_in_place,
        dormant=_never_read_again,
        example="""
             class Rows(torch.utils.data.Dataset):
                 def __init__(self):
                     self.x, self.y = torch.rand(16, 4), torch.randint(3, (16,))
                 def __len__(self):
                     return len(self.y)
                 def __getitem__(self, index):
                     row = self.x[index]
            -        row = row - 0.5
            +        row -= 0.5
                     return row, self.y[index]
             loader = torch.utils.data.DataLoader(Rows(), batch_size=8)
        """,
    ),
)


def _built(script: Script, passes: Iterable[LoaderPass]) -> list[Span]:
    """Find the calls that built the loaders of these epochs."""
    paths = dict.fromkeys(script.resolve(start.built_at) for start in passes)
    return [span_at(path) for path in paths if path and path.frame.calls]


def _call(span: Span) -> cst.Call:
    return span.path.frame.calls[0]


def _loaders_given(script: Script, passes: Iterable[LoaderPass], keyword: str) -> list[Span]:
    return [span for span in _built(script, passes) if _option(span, keyword)]


def _plain_loaders(script: Script, passes: Iterable[LoaderPass], missing: str) -> list[Span]:
    """Find the loaders that the script builds by calling `DataLoader` itself."""
    spans = _built(script, passes)
    return distinct((span for span in spans if called_name(_call(span)) == "DataLoader"), missing)


def _with_workers(script: Script) -> list[LoaderPass]:
    if passes := [start for start in script.run.of(LoaderPass) if start.workers]:
        return passes
    raise NotApplicable("no loader has workers")


def _option(span: Span, keyword: str) -> cst.BaseExpression | None:
    """The value of the loader's keyword argument, unless that is None or False."""
    given = argument(_call(span), keyword)
    return None if dotted_name(given) in ("None", "False") else given


def _loaders_with_drop_last(script: Script) -> list[Span]:
    normalised = [forward for forward in script.run.training if forward.norm_on]
    if not normalised:
        raise NotApplicable("no BatchNorm layer runs in training")
    batches = (next(script.before(forward, Batch), None) for forward in normalised)
    feeding = {batch.loader for batch in batches if batch}
    passes = (start for start in script.run.of(LoaderPass) if start.loader in feeding)
    return distinct(
        _loaders_given(script, passes, "drop_last"), "no training loader sets `drop_last`"
    )


def _parallel_loaders(script: Script) -> list[Span]:
    """Find loaders with workers. Prefer those that have no `worker_init_fn` to lose."""
    spans = _loaders_given(script, _with_workers(script), "num_workers")
    plain = [span for span in spans if not _option(span, "worker_init_fn")]
    return distinct(plain or spans, "no loader is given `num_workers` as a keyword")


def _no_workers(script: Script, span: Span) -> Change:
    file, call = span.file, _call(span)
    if any(each.star == "**" for each in call.args):
        raise NotApplicable("the loader's `**` arguments may include some that need workers")
    dropped = (drop_keyword(file, call, keyword) for keyword in _NEED_WORKERS)
    return Change([set_keyword(file, call, "num_workers", "0"), *dropped])


def _loaders_with_worker_init(script: Script) -> list[Span]:
    spans = _loaders_given(script, _with_workers(script), "worker_init_fn")
    return distinct(spans, "no loader with workers has a `worker_init_fn`")


def _drop_worker_init(script: Script, span: Span) -> Change:
    function = _option(span, "worker_init_fn")
    assert function is not None
    code = with_helpers(script, span.file, function, hops=3)
    if not any(_seeds_own_generator(f, call) for f, body in code for call in calls_within(f, body)):
        raise NotApplicable(
            "`worker_init_fn` seeds no generator of the script's own, and torch seeds the global "
            "ones in each worker by itself"
        )
    return Change([drop_keyword(span.file, _call(span), "worker_init_fn")])


def _seeds_own_generator(file: SourceFile, call: cst.Call) -> bool:
    if name := imported_name(file, call):
        return name == "torch.Generator" or any(name in each for each in OWN_GENERATORS.values())
    return called_name(call) in ("seed", "manual_seed")


def _validation_loaders(script: Script) -> list[Span]:
    passes = [series[0].source for series in evaluated_series(script.run) if series[0].source]
    return _plain_loaders(script, passes, "the script builds no DataLoader for evaluation")


def training_loaders(script: Script) -> list[Span]:
    passes = [fed.source for fed in batches_fed(script.run) if fed.source and fed.forward.consumed]
    return _plain_loaders(script, passes, "the script builds no DataLoader for training")


def _train_on_both(script: Script, span: Span) -> Change:
    validation, frame = _validation_loaders(script)[0], span.path.frame
    train_set, val_set = (argument(_call(each), "dataset", 0) for each in (span, validation))
    if not (train_set and isinstance(val_set, cst.Name)) or train_set is val_set:
        raise NotApplicable("the validation set is not held in a variable of its own")
    if train_set.deep_equals(val_set) or argument(_call(span), "sampler", 3):
        raise NotApplicable("the two loaders share one dataset, or a sampler picks the rows")
    made = bindings(frame.scope, val_set.value)
    if validation.path.frame.scope is not frame.scope or not all(
        span.file.start(each.node) < span.file.start(frame.statement) for each in made
    ):
        raise NotApplicable("the validation set does not exist where the training loader is built")
    return Change([rewrite_as(span.file, train_set, "{old} + {val_set}", val_set=val_set)])


def _add_drop_last(script: Script, span: Span) -> Change:
    call = _call(span)
    is_set = argument(call, "drop_last") or argument(call, "batch_sampler")
    if is_set or any(each.star for each in call.args):
        raise NotApplicable("the loader already has `drop_last`, `batch_sampler` or `*` arguments")
    return Change([set_keyword(span.file, call, "drop_last", "True")])


_LOADER_EXAMPLE = """
    from torch.utils.data import DataLoader, TensorDataset
    train_set = TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
    val_set = TensorDataset(torch.randn(12, 4), torch.randint(3, (12,)))
    loader = DataLoader(train_set, 8)
    val = DataLoader(val_set, 8)
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in loader:
        criterion(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        print([criterion(model(x), y).item() for x, y in val])
"""


DATALOADER = (
    Entry(
        "tiny-last-batch",
        loops=("regression",),
        what="`drop_last` is removed from a loader that feeds BatchNorm.",
        why="BatchNorm computes noisy statistics from the few leftover rows, and they count as "
        "much as a full batch's in the update and in the running statistics.",
        fix="Pass `drop_last=True` to the training loader.",
        find=_loaders_with_drop_last,
        edit=lambda script, span: Change([drop_keyword(span.file, _call(span), "drop_last")]),
        dormant=lambda run: "the run never reaches a short last batch",
        example="""
             rows = torch.utils.data.TensorDataset(torch.randn(18, 4), torch.randint(3, (18,)))
            -loader = torch.utils.data.DataLoader(rows, batch_size=8, drop_last=True)
            +loader = torch.utils.data.DataLoader(rows, batch_size=8)
             model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))
             optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
    ),
    Entry(
        "loader-without-workers",
        loops=("regression",),
        what="A loader gets `num_workers=0`.",
        why="The main process loads each batch itself, and does nothing else meanwhile.",
        fix="Give the loader workers where loading is slow.",
        find=_parallel_loaders,
        edit=_no_workers,
        example="""
             rows = torch.utils.data.TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
            -loader = torch.utils.data.DataLoader(rows, batch_size=8, num_workers=1)
            +loader = torch.utils.data.DataLoader(rows, batch_size=8, num_workers=0)
        """,
    ),
    Entry(
        "workers-unseeded",
        loops=("regression",),
        what="The `worker_init_fn` that seeds the dataset's own generator is removed.",
        why="torch seeds only the global generators in a worker. One that the dataset holds is "
        "copied, so every worker draws the same numbers from it, and again on every epoch.",
        fix="Seed the dataset's generator from `get_worker_info().seed` in a `worker_init_fn`.",
        find=_loaders_with_worker_init,
        edit=_drop_worker_init,
        dormant=lambda run: "no batch depends on the generator that `worker_init_fn` seeds",
        unseeded=True,
        example="""
             from torch.utils.data import DataLoader, TensorDataset
             rows = TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
             rows.noise = torch.Generator()
             def seed_worker(worker_id):
                 rows.noise.manual_seed(torch.initial_seed())
            -loader = DataLoader(rows, 8, num_workers=1, worker_init_fn=seed_worker)
            +loader = DataLoader(rows, 8, num_workers=1)
        """,
    ),
    Entry(
        "validation-rows-trained-on",
        loops=("transformer",),
        what="The training loader is given the validation set too.",
        why="The validation score is then measured on rows that the model was trained on.",
        fix="Give the training loader only the training split.",
        find=training_loaders,
        edit=_train_on_both,
        example=example_from(
            _LOADER_EXAMPLE, {"loader =": "loader = DataLoader(train_set + val_set, 8)"}
        ),
    ),
    Entry(
        "validation-drops-last",
        loops=("onecycle",),
        what="The validation loader gets `drop_last=True`.",
        why="The rows that do not fill a batch are never scored.",
        fix="Pass `drop_last=False` to a loader that evaluates.",
        find=_validation_loaders,
        edit=_add_drop_last,
        dormant=lambda run: (
            "every validation batch is full"
            if all(len({f.rows for f in each.forwards}) == 1 for each in run.evaluations)
            else None
        ),
        example=example_from(
            _LOADER_EXAMPLE, {"val =": "val = DataLoader(val_set, 8, drop_last=True)"}
        ),
    ),
)
