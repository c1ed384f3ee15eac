"""A missing all-reduce: each rank uses its local count, metric or gradient norm."""

from collections.abc import Callable, Iterator
from enum import Enum, auto

import libcst as cst

from buglab.analysis.row_sets import batches_fed
from buglab.mutation.dormancy import no_clip_has_effect
from buglab.mutation.mutant import Change, Entry, delete
from buglab.mutation.operators.ranks import (
    distributed_at,
    distributed_example,
    is_sharded,
    is_world_size,
    require_ranks,
)
from buglab.source.dataflow import possible_sources, reached_in_place
from buglab.source.edits import (
    Alter,
    Edit,
    Insert,
    NotApplicable,
    Remove,
    as_operand,
    from_template,
    in_place_of,
    parse_line,
    replace,
    rewrite_as,
    torch_at,
)
from buglab.source.file import SourceFile, Statement
from buglab.source.script import CallPath, Script, Span, block_around, distinct, grouped, span_at
from buglab.source.syntax import (
    argument,
    called_name,
    dependents,
    dotted,
    imported_name,
    is_attribute,
    is_division,
    unused_name,
)
from buglab.trace.events import Backward, Clip, Event, LoaderPass, LoggedScalar, Printed
from buglab.trace.ranks import Collective, SamplerPass

_REDUCING = {"torch.distributed.all_reduce": 1, "torch.distributed.reduce": 2}  # position of `op`
_GATHERING = ("gather", "gather_for_metrics")  # Accelerate's, which return all ranks' values
_OF_THE_MODEL = ("grad", "parameters", "named_parameters", "buffers", "state_dict")


class _Use(Enum):
    LOSS = auto()
    REPORT = auto()
    CLIP = auto()


def _reduction(file: SourceFile, statement: Statement) -> tuple[cst.BaseExpression, bool] | None:
    """The tensor that the statement reduces in place, and whether by sum (else by mean)."""
    call = statement.value if isinstance(statement, cst.Expr) else None
    if not isinstance(call, cst.Call) or (name := imported_name(file, call)) not in _REDUCING:
        return None
    tensor, given = argument(call, "tensor", 0), argument(call, "op", _REDUCING[name])
    operation = dotted(given)[-1:] if given else ("SUM",)
    if tensor is None or operation not in (("SUM",), ("AVG",)):
        return None
    return tensor, operation == ("SUM",)


def _gathering(path: CallPath) -> cst.Call | None:
    call = path.frame.call(*_GATHERING)
    return call if call and len(call.args) == 1 and not imported_name(path.file, call) else None


def _use_of(script: Script, path: CallPath, event: Collective) -> _Use | None:
    if event.carries:
        return None
    if (reduction := _reduction(path.file, path.statement)) is None:
        return _Use.REPORT if _gathering(path) and _is_reported(script, event) else None
    tensor = reduction[0]
    if any(Backward in script.kinds_at(p.statement) for p in reached_in_place(path, tensor)):
        return _Use.LOSS
    origins = list(possible_sources(path.file, tensor, hops=2))
    if not any(is_attribute(each, *_OF_THE_MODEL) for each in origins):
        return _Use.REPORT if _is_reported(script, event) else None
    is_norm = event.values == 1 and any(is_attribute(each, "grad") for each in origins)
    return _Use.CLIP if is_norm else None


def _is_reported(script: Script, event: Event) -> bool:
    """Whether something is printed or logged between this and the next backward pass."""
    later = (next(script.after(event, kind), None) for kind in (Printed, LoggedScalar, Backward))
    first = min(filter(None, later), key=script.run.position, default=None)
    return isinstance(first, Printed | LoggedScalar)


def _collectives(script: Script, use: _Use) -> list[Span]:
    """Find the collectives with this use. All those in one block are one site."""
    require_ranks(script)
    own = script.by_path(each for each in script.run.of(Collective) if not each.by_wrapper)
    paths = [
        path
        for path, events in own.items()
        if any(_use_of(script, path, event) is use for event in (events[0], events[-1]))
    ]
    spans = grouped(paths, block_around)
    for span in spans:
        span.events = [e for p in paths if p.statement in span.statements for e in own[p]]
    return spans


def _finder(use: _Use, missing: str) -> Callable[[Script], list[Span]]:
    return lambda script: distinct(_collectives(script, use), missing)


def _keep_local(script: Script, span: Span) -> Change:
    """Remove the collective, so that each rank acts as if all ranks had its local value."""
    file, edits = span.file, list[Edit]()
    sums: dict[Statement, cst.BaseExpression] = {}
    for statement in span.statements:
        if (reduction := _reduction(file, statement)) is not None:
            edits.append(Remove(file, statement))
            sums |= {statement: reduction[0]} if reduction[1] else {}
    for path in script.by_path(span.events):
        if call := _gathering(path):
            edits.append(replace(file, call, as_operand(call.args[0].value)))
    reached = [p for s, tensor in sums.items() for p in reached_in_place(span.path.at(s), tensor)]
    statements = dict.fromkeys((path.file, path.statement) for path in reached)
    if factors := [edit for each in statements for edit in _without_world_size(*each)]:
        return Change([*edits, *factors])
    if sums and not _is_ratio(reached):
        dist, imports = distributed_at(file, span.statements[0])
        edits += imports
        for statement, tensor in sums.items():
            line = f"{file.code(as_operand(tensor))}.mul_({dist}.get_world_size())"
            edits.append(Insert(file, statement, [parse_line(file, line)], after=True))
    return Change(edits)


def _without_world_size(file: SourceFile, statement: Statement) -> Iterator[Edit]:
    if isinstance(statement, cst.AugAssign) and is_world_size(file, statement.value):
        yield Remove(file, statement)
    for node in file.walk(statement) if isinstance(statement, cst.BaseSmallStatement) else ():
        if isinstance(node, cst.BinaryOperation):
            multiplies = isinstance(node.operator, cst.Multiply)
            if (multiplies or is_division(node)) and is_world_size(file, node.right):
                yield Alter(file, node, lambda old: in_place_of(old, old.left))
            elif multiplies and is_world_size(file, node.left):
                yield Alter(file, node, lambda old: in_place_of(old, old.right))


def _is_ratio(reached: list[CallPath]) -> bool:
    """Whether one sum is divided by another, so that the number of ranks cancels."""
    around = {node for path in reached for node in path.file.outward(path.frame.node)}
    return any(is_division(each) and {each.left, each.right} <= around for each in around)


def _validation_samplers(script: Script) -> list[Span]:
    require_ranks(script)
    scored = {id(fed.source) for fed in batches_fed(script.run) if not fed.forward.consumed}
    passes = script.run.of(SamplerPass)
    even = (each for each in passes if each.rows % each.replicas == 0)
    wanted = (each for each in even if id(next(script.after(each, LoaderPass), each)) in scored)
    paths = filter(None, (script.resolve(each.built_at) for each in wanted))
    return distinct(map(span_at, paths), "no DistributedSampler splits an evaluation evenly")


def _repeat_a_row(script: Script, span: Span) -> Change:
    """Both sides leave out one row, so that the rest do not divide evenly among the ranks."""
    file, call = span.file, span.path.frame.call("DistributedSampler")
    if call is None or (rows := argument(call, "dataset", 0)) is None:
        raise NotApplicable("the script itself does not give the sampler its dataset")
    dist, imports = distributed_at(file, call)
    once = f"range({dist}.get_rank(), len({{rows}}) - 1, {dist}.get_world_size())"
    setup = [*imports, replace(file, call, from_template(once, rows=rows))]
    return Change([rewrite_as(file, rows, "range(len({old}) - 1)")], setup)


def _clips_of_shards(script: Script) -> list[Span]:
    by_hand = _collectives(script, _Use.CLIP)
    if not is_sharded(script):
        raise NotApplicable("the model is not sharded")
    paths = script.by_path(clip for clip in script.run.of(Clip) if not clip.by_value)
    by_torch = (span_at(path, clips) for path, clips in paths.items())
    return distinct([*by_hand, *by_torch], "no statement clips the gradient's norm")


def _as_factor(file: SourceFile, node: cst.BaseExpression) -> str:
    return file.code(node if isinstance(node, cst.BaseNumber) else as_operand(node))


def _clip_by_local_norm(script: Script, span: Span) -> Change:
    if not span.of(Clip):
        return delete(script, span)
    file, statement = span.file, span.path.statement
    call = span.path.frame.call("clip_grad_norm_")
    given = argument(call, "parameters", 0), argument(call, "max_norm", 1)
    listing, limit = (_as_factor(file, each) if each else "" for each in given)
    if not (listing and limit) or getattr(statement, "value", None) is not call:
        raise NotApplicable("the clip is not a separate call of `clip_grad_norm_`")
    held = script.run.trace.cohorts_in(span.of(Clip)[0].params)
    if not script.run.trace.shards or len(script.run.trace.shards) < sum(c.tensors for c in held):
        raise NotApplicable("not every parameter that is clipped is a DTensor")
    for read in dependents(file, [statement]):
        if called_name(file.parent(file.parent(read))) in ("full_tensor", "to_local"):
            raise NotApplicable(f"other code needs `{read.value}` to be a DTensor")
    torch, imports = torch_at(file, statement)
    shards, part, norm = (unused_name(file, wish) for wish in ("shards", "part", "norm"))
    if isinstance(statement, cst.Assign):
        norm = file.code(statement.targets[0].target)
    lines = (
        f"{shards} = [p.grad.to_local() for p in {listing} if p.grad is not None]",
        f"{norm} = {torch}.nn.utils.get_total_norm({shards})",
        f"for {part} in {shards}:\n"
        f"{file.module.default_indent}{part}.mul_(({limit} / {norm}).clamp(max=1.0))",
    )
    written = [parse_line(file, line) for line in lines]
    return Change([*imports, Remove(file, statement), Insert(file, statement, written, after=True)])


ENTRIES = (
    Entry(
        "loss-by-local-token-count",
        loops=("distributed",),
        what="Each rank divides its loss by its local token count, not by the global one.",
        why="The ranks' gradients count equally, so a token weighs more on a rank that has few.",
        fix="All-reduce the count, and multiply the summed loss by the world size over that count.",
        find=_finder(_Use.LOSS, "no value that is summed over the ranks goes into the loss"),
        edit=_keep_local,
        dormant=lambda run: "every rank has the same count on every step",
        example=distributed_example("""
             for x, y in loader:
                 count = (y >= 0).sum()
            -    dist.all_reduce(count)
                 total = nn.functional.cross_entropy(model(x), y, reduction="sum")
            -    (total * dist.get_world_size() / count).backward()
            +    (total / count).backward()
                 optimizer.step()
        """),
    ),
    Entry(
        "metric-from-one-shard",
        loops=("distributed",),
        rule="metric-from-one-rank",
        what="A metric is not reduced over the ranks before it is reported.",
        why="Rank 0 then reports the metric of its own rows as if it covered the whole dataset.",
        fix="All-reduce the sum and the count, and divide afterwards.",
        find=_finder(_Use.REPORT, "no value that is reduced over the ranks is reported"),
        edit=_keep_local,
        dormant=lambda run: "rank 0's local value prints the same as the reduced one",
        example=distributed_example("""
             x, y = loader[dist.get_rank()]
             tally = torch.tensor([(model(x).argmax(dim=1) == y).sum(), len(y)])
            -dist.all_reduce(tally)
             print(tally[0] / tally[1])
        """),
    ),
    Entry(
        "validation-row-repeated",
        loops=("distributed",),
        rule="metric-counts-repeats",
        what="A DistributedSampler splits validation rows that do not divide among the ranks.",
        why="It evens out the ranks by repeating its first rows, which the metric counts twice.",
        fix="Give each rank `range(rank, len(rows), world_size)`, or leave the repeats out.",
        find=_validation_samplers,
        edit=_repeat_a_row,
        example=distributed_example("""
             from torch.utils.data import DataLoader, DistributedSampler
             rows = torch.randn(6, 4)
            -sampler = DistributedSampler(rows)
            +sampler = DistributedSampler(range(len(rows) - 1))
             print([model(x).sum().item() for x in DataLoader(rows, 4, sampler=sampler)])
        """),
    ),
    Entry(
        "clip-on-local-shards",
        loops=("distributed-fsdp",),
        what="Each rank clips its shard of the gradient by that shard's own norm.",
        why="The shards are scaled differently, and the full gradient can exceed the limit.",
        fix="Give the DTensors to `clip_grad_norm_`, or all-reduce the squared norm.",
        find=_clips_of_shards,
        edit=_clip_by_local_norm,
        dormant=no_clip_has_effect,
        example=distributed_example("""
             from torch.distributed.fsdp import fully_shard
             optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.1)
             for x, y in loader:
                 criterion(model(x), y).backward()
                 squares = sum(p.grad.to_local().square().sum() for p in model.parameters())
            -    dist.all_reduce(squares)
                 for p in model.parameters():
                     p.grad.mul_(min(1.0, 1 / squares.sqrt().item()))
                 optimizer.step()
        """),
    ),
)
