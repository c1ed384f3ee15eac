"""Mistakes in a job of several ranks: DDP and FSDP wrappers, `if rank == 0`, samplers and seeds."""

import textwrap
from collections import Counter
from collections.abc import Iterator

import libcst as cst
from libcst.metadata import Assignment

from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run
from buglab.mutation.dormancy import no_clip_has_effect
from buglab.mutation.mutant import Change, Entry, remove_statement
from buglab.mutation.operators.data import training_loaders
from buglab.mutation.operators.gradients import clips
from buglab.mutation.operators.optimizer import optimizers
from buglab.source.calls import search
from buglab.source.dataflow import SPAWNERS, possible_sources
from buglab.source.edits import (
    Alter,
    Edit,
    Insert,
    NotApplicable,
    Remove,
    Unwrap,
    as_line,
    drop_keyword,
    import_line,
    in_place_of,
    is_same_import,
    keyword_argument,
    reduce_to,
    replace,
    rewrite_as,
    torch_at,
    with_arguments,
)
from buglab.source.file import SourceFile, earlier_statements, statements_in
from buglab.source.moves import move
from buglab.source.roles import check_separable
from buglab.source.script import (
    CallPath,
    Script,
    Slot,
    Span,
    distinct,
    first_call,
    sites_of,
    span_at,
)
from buglab.source.syntax import (
    argument,
    bindings,
    bound_in,
    called_name,
    dependents,
    dotted,
    dotted_name,
    imported_name,
    is_addition,
    is_attribute,
    reads,
    receiver,
    text_of,
    variables_read,
)
from buglab.trace.events import Backward, Checkpoint, GeneratorSeeded, Seed, Update
from buglab.trace.ranks import Collective, SamplerPass, Wrapped, WrapperCall

# The functions, attributes and environment variables of torch, Accelerate and Fabric.
_GIVE_RANK = {"get_rank", "RANK", "LOCAL_RANK", "process_index", "local_process_index"}
_GIVE_RANK |= {"is_main_process", "is_local_main_process", "is_global_zero", "global_rank"}
_GIVE_SIZE = {"get_world_size", "WORLD_SIZE", "num_processes"}
_SEEDING = ("manual_seed", "seed", "default_rng", "RandomState")


def require_ranks(script: Script) -> None:
    if len(script.run.ranks) < 2:
        raise NotApplicable("the script runs as one process")


def is_sharded(script: Script) -> bool:
    return bool(script.run.trace.shards) or any(each.shards for each in script.run.of(Wrapped))


def distributed_at(file: SourceFile, node: cst.CSTNode) -> tuple[str, list[Edit]]:
    """The name of `torch.distributed` at a node, and the import to add if it has none."""
    for binding in file.scope_of(node).globals.assignments:
        line = import_line(file, binding) if isinstance(binding, Assignment) else None
        if is_same_import("from torch import distributed", line):
            return binding.name, []
    torch, imports = torch_at(file, node)
    return f"{torch}.distributed", imports


def depends_on_rank(file: SourceFile, node: cst.CSTNode) -> bool:
    return any(
        _word(n) in _GIVE_RANK or called_name(n) in SPAWNERS for n in possible_sources(file, node)
    )


def is_world_size(file: SourceFile, node: cst.CSTNode) -> bool:
    found = list(possible_sources(file, node))
    is_computed = any(isinstance(each, cst.BinaryOperation | cst.For) for each in found)
    return not is_computed and any(_word(each) in _GIVE_SIZE for each in found)


def _word(node: cst.CSTNode) -> str | bytes | None:
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return called_name(node) or text_of(node)


def distributed_example(loop: str) -> str:
    """Turn an entry's example into a distributed script."""
    start = ' import torch.distributed as dist\n dist.init_process_group("gloo")\n'
    return start + textwrap.dedent(loop).lstrip("\n")


def _wrapper_calls(script: Script) -> list[Span]:
    require_ranks(script)
    calls = (each for each in script.run.of(WrapperCall) if each.averages)
    return sites_of(script, calls, "training does not go through DDP")


def _call_inner_module(script: Script, span: Span) -> Change:
    file, call = span.file, first_call(span.path)
    does_more = script.kinds_at(span.path.statement) >= {Backward, Update}
    if call is None or not dotted(call.func) or imported_name(file, call) or does_more:
        raise NotApplicable("a library calls the DDP model, not the script")
    wrapper = call.func
    if isinstance(wrapper, cst.Attribute) and wrapper.attr.value in ("forward", "__call__"):
        wrapper = wrapper.value
    return Change([rewrite_as(file, wrapper, "{old}.module")])


def _sharding_before(script: Script, built: Span) -> CallPath | None:
    """The first statement that shards a module, if it runs before this optimizer is built."""
    paths = script.by_path(each for each in script.run.of(Wrapped) if each.shards)
    return next((path for path in paths if path.precedes(built.path)), None)


def _optimizers_of_shards(script: Script) -> list[Span]:
    require_ranks(script)
    if spans := [span for span in optimizers(script) if _sharding_before(script, span)]:
        return spans
    raise NotApplicable("no optimizer is built over a model that FSDP has sharded")


def _optimizer_first(script: Script, span: Span) -> Change:
    sharding = _sharding_before(script, span)
    assert sharding is not None
    depth = sharding.shared(span.path)
    path = span.path.up_to(depth)  # a function that builds the optimizer moves as one call
    file, built, wrapping = path.file, path.statement, sharding.levels[depth].statement
    if built not in file.siblings(wrapping):
        raise NotApplicable("the optimizer is not built in the block that shards the model")
    # Not `move`, which would refuse `model = FSDP(model)`: here the unsharded model is wanted.
    siblings = file.siblings(built)
    between = siblings[siblings.index(wrapping) + 1 : siblings.index(built)]
    needed = variables_read(file, built)
    if late := needed & {name for each in between for name in bound_in(file, each)}:
        raise NotApplicable(f"the optimizer needs `{min(late)}`, which is set after the sharding")
    earlier = {name for each in earlier_statements(file, wrapping) for name in bound_in(file, each)}
    if new := (needed & bound_in(file, wrapping)) - earlier - variables_read(file, wrapping):
        raise NotApplicable(f"`{min(new)}` does not exist before it is sharded")
    return Change([Remove(file, built), Insert(file, wrapping, [as_line(file, built)])])


WRAPPERS = (
    Entry(
        "unwrapped-model-trained",
        loops=("distributed",),
        what="Training calls the module inside DDP's wrapper.",
        why="DDP averages gradients only after its own forward pass has run, so each rank "
        "trains a model of its own.",
        fix="Call the wrapper in training, and keep `.module` for saving.",
        find=_wrapper_calls,
        edit=_call_inner_module,
        dormant=lambda run: "every rank computes the same gradient, so the average changes nothing",
        example=distributed_example("""
             model = nn.parallel.DistributedDataParallel(model)
             for x, y in loader:
                 optimizer.zero_grad()
            -    criterion(model(x), y).backward()
            +    criterion(model.module(x), y).backward()
                 optimizer.step()
        """),
    ),
    Entry(
        "optimizer-before-fully-shard",
        loops=("distributed-fsdp",),
        what="The optimizer is built before the model is sharded.",
        why="`fully_shard` replaces every parameter, and the optimizer keeps the old ones.",
        fix="Shard the model first, and build the optimizer afterwards.",
        find=_optimizers_of_shards,
        edit=_optimizer_first,
        example=distributed_example("""
             from torch.distributed.fsdp import fully_shard
            +optimizer = torch.optim.Adam(model.parameters())
             fully_shard(model)
            -optimizer = torch.optim.Adam(model.parameters())
        """),
    ),
)


def _guards_around(file: SourceFile, node: cst.CSTNode) -> list[cst.If]:
    """The `if` statements that let only some ranks get to this code, innermost first."""
    holding = (s for s in file.statements_around(node) if isinstance(s, cst.If))
    return [s for s in holding if file.holds(s.body, node) and depends_on_rank(file, s.test)]


def _clips_of_replicas(script: Script) -> list[Span]:
    require_ranks(script)
    if is_sharded(script):
        raise NotApplicable("the gradient is sharded, so the ranks can only clip it together")
    return clips(script)


def _clip_on_rank_0(script: Script, span: Span) -> Change:
    file, first = span.file, span.statements[0]
    check_separable(script, span)
    if any(path.inside(first) for path in script.by_path(script.run.of(Collective))):
        raise NotApplicable("the clip calls a collective, which would hang with only rank 0")
    for read in dependents(file, span.statements):
        if not _guards_around(file, read):
            raise NotApplicable(f"every rank needs `{read.value}`, which the statement sets")
    dist, imports = distributed_at(file, first)
    body = cst.IndentedBlock([as_line(file, statement) for statement in span.statements])
    guarded = cst.If(cst.parse_expression(f"{dist}.get_rank() == 0"), body)
    removed = (Remove(file, statement) for statement in span.statements)
    return Change([*imports, *removed, Insert(file, span.statements[-1], [guarded], after=True)])


def _rank_0_saves(script: Script) -> list[Span]:
    require_ranks(script)
    own, *others = (
        [each for each in rank.of(Checkpoint) if each.action == "save"] for rank in script.run.ranks
    )
    shared = {each.stack for saves in others for each in saves}
    lone = (each for each in own if each.stack not in shared)
    return sites_of(script, lone, "no checkpoint is saved by rank 0 alone")


def _save_on_every_rank(script: Script, span: Span) -> Change:
    paths = span.path.with_callers
    edits = [edit for path in paths for edit in _without_guards(script, path, span)]
    if not edits:
        raise NotApplicable("the `if` that keeps the other ranks from saving was not found")
    return Change(edits)


def _without_guards(script: Script, path: CallPath, span: Span) -> Iterator[Edit]:
    """Edits that remove the tests of the rank in one function on the way to the save."""
    file, statement = path.file, path.statement
    for earlier in earlier_statements(file, statement):
        if isinstance(earlier, cst.If) and not earlier.orelse:
            leaves = isinstance(statements_in(earlier.body)[-1], cst.Return | cst.Continue)
            if leaves and depends_on_rank(file, earlier.test):
                yield Remove(file, earlier)
    guards = _guards_around(file, statement)
    for guard in guards:
        if (rest := _other_conditions(file, guard.test)) is not None:
            _require_defined_on_all_ranks(file, guard.body, guards)
            yield replace(
                file, guard.test, in_place_of(guard.test, rest) if guard.test.lpar else rest
            )
        elif len(guards) == 1 and (moved := _moved_out(script, path, span, guard)):
            _require_defined_on_all_ranks(file, statement, guards)
            yield from moved
        else:
            _require_defined_on_all_ranks(file, guard.body, guards)
            always = replace(file, guard.test, cst.Name("True"))
            yield always if guard.orelse else Unwrap(file, guard)


def _other_conditions(file: SourceFile, test: cst.BaseExpression) -> cst.BaseExpression | None:
    """The `due` of `rank == 0 and due`. None if the test is only about the rank."""
    if not isinstance(test, cst.BooleanOperation) or not isinstance(test.operator, cst.And):
        return None if depends_on_rank(file, test) else test
    left, right = (_other_conditions(file, side) for side in (test.left, test.right))
    return test.with_changes(left=left, right=right) if left and right else left or right


def _moved_out(script: Script, path: CallPath, span: Span, guard: cst.If) -> list[Edit]:
    """Move the save below a block that also logs, if it needs nothing from that block."""
    block = statements_in(guard.body)
    if len(block) == 1 or path.statement not in block:
        return []
    save = Span(path, [path.statement], span.events)
    try:
        return move(script, save, [Slot(path.at(guard), after=True)], as_often=False)
    except NotApplicable:
        return []


def _require_defined_on_all_ranks(
    file: SourceFile, code: cst.CSTNode, lifted: list[cst.If]
) -> None:
    for name in reads(file, code):
        found = bindings(file.scope_of(name), name.value)
        if found and all(set(_guards_around(file, each.node)) - set(lifted) for each in found):
            raise NotApplicable(f"only some ranks have `{name.value}`")


GUARDS = (
    Entry(
        "clip-on-one-rank",
        loops=("distributed",),
        what="Only rank 0 clips the gradient.",
        why="DDP averages gradients and never compares weights, so ranks that clip the average "
        "differently diverge and stay apart.",
        fix="Clip on every rank, and guard only the logging.",
        find=_clips_of_replicas,
        edit=_clip_on_rank_0,
        dormant=no_clip_has_effect,
        example=distributed_example("""
             model = nn.parallel.DistributedDataParallel(model)
             for x, y in loader:
                 optimizer.zero_grad()
                 criterion(model(x), y).backward()
            -    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            +    if dist.get_rank() == 0:
            +        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                 optimizer.step()
        """),
    ),
    Entry(
        "every-rank-writes-checkpoint",
        loops=("distributed",),
        what="The checkpoint is saved by every rank, not by rank 0 alone.",
        why="The ranks write one file at once, so a race decides what it holds.",
        fix="Save under `if dist.get_rank() == 0`, and call `dist.barrier()` before any load.",
        find=_rank_0_saves,
        edit=_save_on_every_rank,
        example=distributed_example("""
            -if dist.get_rank() == 0:
            -    torch.save(model.state_dict(), "first.pt")
            +torch.save(model.state_dict(), "first.pt")
        """),
    ),
)


def _epoch_calls(script: Script) -> list[CallPath]:
    return search(
        script,
        b"set_epoch",
        lambda _, node: isinstance(node, cst.Expr) and called_name(node.value) == "set_epoch",
    )


def _set_epochs(script: Script) -> list[Span]:
    require_ranks(script)
    if all(each.seed is None for each in script.run.of(SamplerPass)):
        raise NotApplicable("no DistributedSampler shuffles")
    return distinct(map(span_at, _epoch_calls(script)), "no statement calls `set_epoch`")


def _one_epoch(run: Run) -> str | None:
    passes = Counter(each.built_at for each in run.of(SamplerPass) if each.seed is not None)
    return None if max(passes.values(), default=0) > 1 else "no sampler gets to a second epoch"


def _has_loader(script: Script) -> bool:
    return any(fed.source and fed.forward.consumed for fed in batches_fed(script.run))


def _per_rank_seeds(
    script: Script, *kinds: type[Seed | GeneratorSeeded], missing: str
) -> list[Span]:
    """Find the statements that give each rank a different seed."""
    require_ranks(script)
    own, other = ([e for kind in kinds for e in rank.of(kind)] for rank in script.run.ranks[:2])
    common = {(each.stack, each.value) for each in other}
    everywhere = {each.stack for each in other}
    differing = (e for e in own if e.stack in everywhere and (e.stack, e.value) not in common)
    return sites_of(script, differing, missing)


def _noise_seeds(script: Script) -> list[Span]:
    """Find per-rank seeds. Without a loader, Generator objects draw the data, and are left out."""
    kinds = (Seed, GeneratorSeeded) if _has_loader(script) else (Seed,)
    return _per_rank_seeds(script, *kinds, missing="no statement gives each rank a seed of its own")


def _data_seeds(script: Script) -> list[Span]:
    missing = "neither a DistributedSampler nor a generator for each rank draws the batches"
    if _has_loader(script):
        raise NotApplicable("no DataLoader that feeds training is given a DistributedSampler")
    return _per_rank_seeds(script, GeneratorSeeded, missing=missing)


def _use_rank_0_seeds(spans: list[Span]) -> Change:
    """Give every rank rank 0's seeds. All change at once, as one left over would hide the bug."""
    return Change(list({edit.node: edit for edit in map(_as_on_rank_0, spans)}.values()))


def _as_on_rank_0(span: Span) -> Alter:
    for frame in reversed(span.path.frames):
        file = frame.file
        for call in frame.calls:
            if argument(call, "device_specific"):  # of Accelerate's `set_seed`
                return drop_keyword(file, call, "device_specific")
            for given in (each.value for each in call.args):
                if is_addition(given):
                    kept = [s for s in (given.left, given.right) if not depends_on_rank(file, s)]
                    if len(kept) == 1:
                        return reduce_to(file, given, kept[0])
    values = {each.value for each in span.events if isinstance(each, Seed | GeneratorSeeded)}
    seeding = span.path.frame.call(*_SEEDING) or first_call(span.path)
    if len(values) > 1 or seeding is None or len(seeding.args) != 1:
        raise NotApplicable("the rank cannot be separated from the rest of the seed")
    return replace(span.file, seeding.args[0].value, cst.parse_expression(str(values.pop())))


def _data_sharding(script: Script) -> list[Span]:
    require_ranks(script)
    loaders = training_loaders(script) if script.run.of(SamplerPass) else []
    sampled = [span for span in loaders if argument(span.path.frame.calls[0], "sampler")]
    return sampled or _data_seeds(script)[:1]


def _share_batches(script: Script, span: Span) -> Change:
    if span.of(GeneratorSeeded):
        return _use_rank_0_seeds(_data_seeds(script))
    call = span.path.frame.calls[0]
    sampler = argument(call, "sampler")
    edits: list[Edit] = []
    added = {"shuffle": "True"}
    if len({forward.rng for rank in script.run.ranks for forward in rank.training[:1]}) > 1:
        torch, edits = torch_at(span.file, call)
        added["generator"] = f"{torch}.Generator().manual_seed(0)"
    kept = [each for each in call.args if dotted_name(each.keyword) not in ("sampler", *added)]
    new = [keyword_argument(keyword, code) for keyword, code in added.items()]
    edits.append(replace(span.file, call, with_arguments(call, [*kept, *new])))
    for path in _epoch_calls(script):
        owner = receiver(getattr(path.statement, "value", None))
        origins = possible_sources(path.file, owner) if owner else ()
        # The loader's new `.sampler` has no `set_epoch`.
        if dotted(owner) == dotted(sampler) or any(is_attribute(n, "sampler") for n in origins):
            edits.append(Remove(path.file, path.statement))
    return Change(edits)


_SAMPLER = """\
             from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
             rows = TensorDataset(torch.randn(16, 4), torch.randint(3, (16,)))
             sampler = DistributedSampler(rows)"""


DATA = (
    Entry(
        "ranks-share-batches",
        loops=("distributed",),
        what="The data is not sharded: every rank draws the same batches.",
        why="Every rank computes the same gradient, so extra ranks add cost but no data.",
        fix="Give the loader a DistributedSampler, or each rank a generator with its own seed.",
        find=_data_sharding,
        edit=_share_batches,
        example=distributed_example(f"""
{_SAMPLER}
            -loader = DataLoader(rows, 4, sampler=sampler)
            +loader = DataLoader(rows, 4, shuffle=True)
        """),
    ),
    Entry(
        "set-epoch-missing",
        loops=("distributed",),
        what="The sampler's `set_epoch` is deleted.",
        why="A DistributedSampler's order depends only on its seed and epoch, so a rank gets the "
        "same rows in the same order on every pass.",
        fix="Call `sampler.set_epoch(epoch)` before each pass over the loader.",
        find=_set_epochs,
        edit=remove_statement,
        dormant=_one_epoch,
        example=distributed_example(f"""
{_SAMPLER}
             for epoch in range(2):
            -    sampler.set_epoch(epoch)
                 for x, y in DataLoader(rows, 4, sampler=sampler):
                     criterion(model(x), y).backward()
                     optimizer.step()
        """),
    ),
    Entry(
        "same-noise-on-every-rank",
        loops=("distributed",),
        what="Every rank is given the same seed.",
        why="All ranks then draw the same dropout masks, noise and augmentations at every step.",
        fix="Add the rank to the seed, once the initial weights agree.",
        find=lambda script: _noise_seeds(script)[:1],
        edit=lambda script, span: _use_rank_0_seeds(_noise_seeds(script)),
        dormant=lambda run: "no random draw in training depends on the per-rank seed",
        example=distributed_example("""
            -torch.manual_seed(1 + dist.get_rank())
            +torch.manual_seed(1)
        """),
    ),
)
