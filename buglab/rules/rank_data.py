"""Rules for what ranks read and write: each has its own samples, noise and files."""

import bisect
import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from buglab.analysis.ranks import POINT_TO_POINT, Pair, lines_in, pairs_of
from buglab.analysis.row_sets import CHANCE, Fed, training_batches
from buglab.analysis.run import Run, Step
from buglab.analysis.wording import count, ranks_named
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.rules.origins import Followed, Inquiry
from buglab.trace.events import (
    Backward,
    Event,
    Forward,
    GeneratorSeeded,
    LoaderPass,
    Loss,
    Seed,
    WorkerDraws,
)
from buglab.trace.ranks import Access, Collective, Draw, FileAccess, SamplerPass
from buglab.trace.sites import Stack
from buglab.trace.watch import SET_ORDER

_MOST_EPOCHS = 4  # that are compared; each can add a row or two that are shared by chance


@rule(
    SET_ORDER,
    severity=Severity.WARNING,
    what="what a rank trains on depends on the order of a set",
    why="Each process orders a set of strings differently, so the ranks disagree on ids or files.",
    fix="iterate over sorted(...) of the set",
)
def ranks_order_sets_differently(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for(SET_ORDER):
        seen = f"reversing the sets of strings on every rank but 0 changed {found.names['what']}"
        yield Sighting(found.stack, seen, related=found.related, ranks=(*range(1, len(run.ranks)),))


@rule(
    "ranks-share-data",
    severity=Severity.WARNING,
    what="the ranks train on the same samples",
    why="Ranks that average their gradients gain only from data that the others do not have. On "
    "one batch they do one rank's work, and on overlapping ones an epoch is not one pass.",
    fix="give the loader a DistributedSampler with one seed, or each rank its own part of the data",
    explains=("ranks-share-noise", "validation-in-training"),
)
def ranks_share_data(run: Run) -> Iterator[Sighting | Remark]:
    for pair in _data_parallel(run):
        ours, theirs = (_trained_on(each) for each in pair.runs)
        if not (ours and theirs):
            continue
        same = _same_batches(pair)
        if seen := same or _overlap(pair, ours, theirs, len(run.ranks)):
            call, source = ours[0].forward, ours[0].source
            if source and not same and _shuffle_one_set(pair, source, [*ours, *theirs]):
                seen += f"; each rank shuffles the same {count(source.rows, 'row')} by itself"
                yield Remark(source.built_at, seen)
                continue
            stack, fix = _who_picks(pair, ours[0], theirs[0]) or _seed_of(pair, ours, bool(same))
            is_split_wrongly = not same and _are_in_one_order(ours, theirs)
            locate = functools.partial(_where_rows_were_picked, is_split_wrongly=is_split_wrongly)
            inquiry = None if stack else Inquiry.about(locate, call)
            related = (call.stack,)
            yield Sighting(
                stack or call.stack, seen, fix, related, ranks=pair.ranks, inquiry=inquiry
            )


def _shuffle_one_set(pair: Pair, source: LoaderPass, fed: Sequence[Fed]) -> bool:
    """Whether each rank draws from all of one dataset, which samples it as fairly as a split."""
    rows = len({row for batch in fed for row in batch.rows})
    is_whole = rows <= source.rows == source.dataset_rows
    return source.shuffled and is_whole and not _sampler_of(pair.runs[0], source)


def _data_parallel(run: Run) -> list[Pair]:
    return [pair for pair in pairs_of(run) if pair.is_data_parallel]


def _trained_on(run: Run) -> list[Fed]:
    """The batches of the first call site that trains."""
    fed = training_batches(run)
    return [batch for batch in fed if batch.forward.stack is fed[0].forward.stack]


def _same_batches(pair: Pair) -> str:
    def inputs(step: Step) -> object:
        return tuple(forward.inputs for forward in step.forwards)

    def classes(step: Step) -> object:
        return tuple(e.targets for e in step.events if isinstance(e, Loss) and e.consumed)

    steps = [(ours, theirs) for ours, theirs in pair.steps if ours.forwards]
    # With nothing random in it, a model that gets another loss takes its own part of the batch.
    is_random = pair.runs[0].of(Draw) or any(f.dropout_on for f in pair.runs[0].training)
    is_one_result = is_random or all(ours.loss == theirs.loss for ours, theirs in steps)
    if steps and is_one_result and all(inputs(a) == inputs(b) for a, b in steps):
        return f"{ranks_named(pair.ranks)} had the same batch at all {count(len(steps), 'update')}"
    # Augmentation hides that from the inputs. The classes show it, where they keep changing.
    is_telling = len({classes(ours) for ours, _ in steps}) > max(len(steps) / 2, 3)
    if is_telling and is_random and all(classes(a) == classes(b) for a, b in steps):
        return f"{ranks_named(pair.ranks)} had the same targets at all {len(steps):,} updates"
    return ""


def _overlap(pair: Pair, ours: Sequence[Fed], theirs: Sequence[Fed], world: int) -> str:
    one, other = map(_sampler_of, pair.runs, (ours[0].source, theirs[0].source))
    if one and other and one.rows == other.rows and _order(one) != _order(other):
        return (
            f"the samplers of {ranks_named(pair.ranks)} shuffle differently, so their parts overlap"
        )
    shared: set[int] = set()
    own: set[int] = set()
    for epochs in itertools.islice(zip(_epochs(ours), _epochs(theirs), strict=False), _MOST_EPOCHS):
        # Padding fills up an epoch's last batch.
        batches = min(map(len, epochs)) - 1
        rows, others = ([row for fed in epoch[:batches] for row in fed.rows] for epoch in epochs)
        if len(set(rows)) < len(rows) or epochs[0][0].forward.step != epochs[1][0].forward.step:
            break  # the data has duplicates, or is drawn with replacement
        early = len(rows) // world  # with no loader, ranks that swap their parts seem in one epoch
        if ours[0].source or not set(rows[:early]).isdisjoint(others[:early]):
            shared |= set(rows) & set(others)
            own.update(rows)
    # Of two rows that only happen to be equal, half would have fallen to one rank.
    if 0.5 ** len(shared) > CHANCE:
        return ""
    seen = f"{len(shared):,} of {count(len(own), 'row')} that rank {pair.ranks[0]} trained on went "
    return seen + f"to rank {pair.ranks[1]} too, within one epoch"


def _order(sampler: SamplerPass) -> int | None:
    return None if sampler.seed is None else sampler.seed + sampler.epoch


def _epochs(fed: Sequence[Fed]) -> Iterator[list[Fed]]:
    """Cut the batches into epochs, wherever a loader restarts or a row comes again."""
    epoch: list[Fed] = []
    seen: set[int] = set()
    for batch in fed:
        if epoch and (batch.source is not epoch[0].source or not seen.isdisjoint(batch.rows)):
            yield epoch
            epoch, seen = [], set()
        seen.update(batch.rows)
        epoch.append(batch)
    yield epoch


def _who_picks(pair: Pair, ours: Fed, theirs: Fed) -> tuple[Stack, str] | None:
    """The sampler or loader that chose the rows, with advice."""
    one, other = map(_sampler_of, pair.runs, (ours.source, theirs.source))
    if one and other:
        if one.rank == other.rank or one.replicas == 1:
            return one.built_at, "give the sampler this process's rank, and the world size"
        if one.seed != other.seed:
            return one.built_at, "give the sampler the same seed on every rank"
        if one.epoch != other.epoch and ours.source:
            return ours.source.stack, "call set_epoch with the same number on every rank"
        seeds = _seedings(pair, one, same=False)
        return seeds[-1].stack if seeds else one.built_at, "give all ranks one dataset in one order"
    return (ours.source.built_at or ours.source.stack, "") if ours.source else None


def _seed_of(pair: Pair, fed: Sequence[Fed], is_same: bool) -> tuple[Stack, str]:
    """With no loader, find the seed that makes the ranks draw the same, or shuffle differently."""
    forwards, first = pair.runs[0].training, next(_epochs(fed))
    is_whole = {row for b in first for row in b.rows} == {row for b in fed for row in b.rows}
    if is_same and is_whole and len(first) < len(fed):
        return (), ""  # it goes through a set in epochs, and should take a part of each
    draws_globally = len({f.rng for f in forwards}) > 1 and not forwards[0].dropout_on
    seeds = _seedings(pair, forwards[0], same=is_same)
    seeds = [each for each in seeds if isinstance(each, Seed) == draws_globally] or seeds
    fix = "add the rank to the seed" if is_same else "shuffle by one seed, and split that order"
    return (seeds[-1].stack, fix) if seeds else ((), "")


def _are_in_one_order(ours: Sequence[Fed], theirs: Sequence[Fed]) -> bool:
    """Whether the rows that both ranks had in their first epoch came to each in the same order."""
    one, other = ([row for fed in next(_epochs(s)) for row in fed.rows] for s in (ours, theirs))
    shared = set(one) & set(other)
    return [row for row in one if row in shared] == [row for row in other if row in shared] != []


def _where_rows_were_picked(call: Followed, *, is_split_wrongly: bool) -> list[Stack]:
    """The statement that made the rows' order, or that cut it, and then the one that took them."""
    for parent, value in reversed(list(itertools.pairwise(call.chain))):
        if value.index is not None:
            order, *later = call.lineage.chain(value.index)
            cuts = (each for each in later if is_split_wrongly and each.shape[:1] < order.shape[:1])
            return [next(cuts, order).route, value.route]
        if value.shape[:1] < parent.shape[:1]:
            return [value.route]
    return []


def _seedings(pair: Pair, before: Event, *, same: bool) -> list[Seed | GeneratorSeeded]:
    """The first rank's seedings before an event, by whether the other's seed was the same."""
    run = pair.runs[0]
    ours, theirs = (
        [e for e in each.trace.events if isinstance(e, Seed | GeneratorSeeded)]
        for each in pair.runs
    )
    values = {(lines_in(each.stack), each.value) for each in theirs}
    return [
        each
        for each in ours
        if run.position(each) < run.position(before)
        and ((lines_in(each.stack), each.value) in values) == same
    ]


def _sampler_of(run: Run, start: LoaderPass | None) -> SamplerPass | None:
    before = reversed(run.trace.events[: run.position(start)]) if start else iter(())
    found = next((e for e in before if isinstance(e, SamplerPass | LoaderPass)), None)
    return found if isinstance(found, SamplerPass) else None


def _sampled_epochs(run: Run) -> Iterator[list[tuple[LoaderPass, SamplerPass]]]:
    """For each line that trains from a DistributedSampler, and each optimizer, its passes."""
    if not run.of(SamplerPass):
        return
    starts = {id(batch.source): batch.source for batch in training_batches(run) if batch.source}
    passes = defaultdict(list)
    for start in starts.values():
        if start.step < len(run.steps) and (sampler := _sampler_of(run, start)):
            optimizer = run.optimizer_after(start)
            passes[id(sampler.built_at), sampler.rows, optimizer].append((start, sampler))
    yield from passes.values()


@rule(
    "sampler-epoch-stuck",
    severity=Severity.WARNING,
    what="a DistributedSampler gives the same order in every epoch",
    why="It shuffles by its seed and its epoch, and only `set_epoch` changes the epoch. Each rank "
    "keeps the same samples, in the same batches.",
    fix="call sampler.set_epoch(epoch) before each pass over the loader",
    explains=("batches-repeat",),
)
def sampler_epoch_stuck(run: Run) -> Iterator[Sighting]:
    for passes in _sampled_epochs(run):
        orders = Counter(_order(each) for _, each in passes if each.seed is not None)
        if (times := max(orders.values(), default=0)) > 1 and (passes[0][0].length or 0) > 1:
            start, sampler = passes[-1]
            seen = f"{times:,} of {len(passes):,} passes had the same order"
            yield Sighting(start.stack, seen, related=(sampler.built_at,))


@rule(
    "samples-left-out",
    severity=Severity.WARNING,
    what="between them, the ranks see only a part of the data in an epoch",
    why="A DistributedSampler gives a rank one of `num_replicas` parts. If there are more parts "
    "than ranks, or a library splits the batches once more, the rest goes to nobody.",
    fix="split the data once, into as many parts as there are ranks",
)
def samples_left_out(run: Run) -> Iterator[Sighting]:
    world = len(run.ranks)
    for (start, sampler), *_ in _sampled_epochs(run) if world > 1 else ():
        length = start.full_length or start.length
        if length and (length + 1) * sampler.batch_size * world <= sampler.rows:
            seen = f"{world} ranks each take {count(length, 'batch', 'batches')} of "
            seen += f"{sampler.batch_size:,} from {count(sampler.rows, 'row')}"
            yield Sighting(
                sampler.built_at, seen, related=(start.built_at,), ranks=tuple(range(world))
            )


@rule(
    "ranks-share-noise",
    severity=Severity.WARNING,
    what="the ranks draw the same random numbers for different samples",
    why="Under one seed, every rank gets the same dropout masks and the same noise. A batch of "
    "N ranks then holds one rank's worth of randomness.",
    fix="add the rank to the seed, once the model has been built",
)
def ranks_share_noise(run: Run) -> Iterator[Sighting]:
    for pair in _data_parallel(run):
        for event, seed, what in itertools.islice(_shared_noise(pair), 1):
            seeds = [
                each.stack
                for each in _seedings(pair, event, same=True)
                if (
                    each.value == seed
                    if isinstance(each, GeneratorSeeded)
                    else seed is None and each.library == "torch"
                )
            ]
            seen = f"{ranks_named(pair.ranks)} {what}"
            yield Sighting(
                (event.stack, *seeds)[-1], seen, related=(event.stack,), ranks=pair.ranks
            )


def _shared_noise(pair: Pair) -> Iterator[tuple[Event, int | None, str]]:
    """Yield each call that draws the same on both ranks, its generator's seed, and the evidence."""
    ours, theirs = (_noise_by_call_site(run) for run in pair.runs)
    for lines, draws in ours.items():
        digests = [draw.digest for draw in draws]
        if len(set(digests)) > 1 and digests == [each.digest for each in theirs.get(lines, ())]:
            yield draws[0], draws[0].seed, "drew the same numbers for their own rows"
    for one, other in zip(*(run.of(WorkerDraws)[:1] for run in pair.runs), strict=False):
        if set(sum(one.streams, ())) & set(sum(other.streams, ())):
            yield one, None, "had loader workers that drew the same numbers"
    masks, others = ([f for f in run.training if f.dropout_on] for run in pair.runs)
    if masks and others and all(a.rng == b.rng for a, b in zip(masks, others, strict=False)):
        passes = count(len(masks), "forward pass", "forward passes")
        yield masks[0], None, f"had the same dropout masks in {passes}"


def _noise_by_call_site(run: Run) -> dict[tuple[str, ...], list[Draw]]:
    """The draws with one value or more for each row of this rank's own training batch.

    Ranks that draw the whole batch, or one for each rank, and keep a part, must draw the same.
    """
    found = defaultdict(list)
    for step in run.steps[: max((draw.step + 1 for draw in run.of(Draw)), default=0)]:
        waiting: list[Draw] = []
        kept: list[Draw] = []
        for event in step.events:
            if isinstance(event, Draw):
                waiting.append(event)
            elif isinstance(event, Forward | Backward):
                is_training = isinstance(event, Backward) or id(event) in run.training_ids
                kept += waiting if is_training else []
                waiting = []
        times = Counter(id(draw.stack) for draw in kept)
        for draw in kept:
            is_per_row = any(draw.rows == forward.rows > 1 for forward in step.forwards)
            if draw.for_a_sample or (is_per_row and times[id(draw.stack)] <= len(step.backwards)):
                found[lines_in(draw.stack)].append(draw)
    return found


def _by_file(job: Run, *accesses: Access) -> dict[int, dict[int, list[FileAccess]]]:
    """The accesses of these kinds, by path and then by rank."""
    found: dict[int, dict[int, list[FileAccess]]] = defaultdict(dict)
    for rank, run in enumerate(job.ranks):
        for event in run.of(FileAccess):
            if event.access in accesses:
                found[event.path].setdefault(rank, []).append(event)
    return found


@rule(
    "ranks-write-one-file",
    severity=Severity.WARNING,
    what="several ranks write the same file",
    why="The writes race. The file ends up as one rank's, by chance, or as a mixture that cannot "
    "be loaded.",
    fix="write it on rank 0 alone, or put the rank in its name",
    explains=("file-loaded-too-early",),
)
def ranks_write_one_file(run: Run) -> Iterator[Sighting]:
    for access in (Access.WRITE, Access.APPEND):
        for writers in _by_file(run, access).values():
            ranks, last = tuple(writers), writers[max(writers)][0]
            seen = f"{ranks_named(ranks)} each wrote {last.name}"
            if len(ranks) > 1 and access is Access.WRITE:
                yield Sighting(last.stack, seen, ranks=ranks)
            elif len(ranks) > 1 and _repeats_its_rows(run, last.name, len(ranks)):
                yield Sighting(
                    last.stack, f"{seen}, which holds each row {len(ranks)} times", ranks=ranks
                )


def _repeats_its_rows(job: Run, name: str, writers: int) -> bool:
    """Whether all ranks appended the same rows to a shared log. Its first line may be a header."""
    texts = (text for path, text in job.trace.files.items() if os.path.basename(path) == name)
    text = max(texts, key=len, default="")
    times = list(Counter(text.splitlines()[1:]).values())
    return sum(each == writers for each in times) >= max(len(times) - writers, 2)


@rule(
    "checkpoint-of-one-shard",
    severity=Severity.ERROR,
    what="only one rank's part of a sharded model is saved",
    why="A sharded model's `state_dict` holds this rank's shards. Saved on rank 0 alone, it makes "
    "a file that has every key, and lacks the other ranks' values.",
    fix="gather the whole with full_tensor() on every rank first, or use distributed.checkpoint",
)
def checkpoint_of_one_shard(run: Run) -> Iterator[Sighting]:
    saves = [[each for each in rank.of(FileAccess) if each.holds_shard] for rank in run.ranks]
    if len(saves) > 1 and len(ranks := [rank for rank, own in enumerate(saves) if own]) == 1:
        first = saves[ranks[0]][0]
        seen = f"{first.name} holds the shards of rank {ranks[0]}, and no other rank saved its own"
        yield Sighting(first.stack, seen, ranks=tuple(ranks))


@rule(
    "file-loaded-too-early",
    severity=Severity.WARNING,
    what="a rank loads a file without waiting for the rank that writes it",
    why="Ranks run at their own pace between collectives. The reader may get the old file, half "
    "of the new one, or none.",
    fix="call torch.distributed.barrier() between the save and the load",
)
def file_loaded_too_early(run: Run) -> Iterator[Sighting]:
    if any(each.kind in POINT_TO_POINT for each in run.of(Collective)):
        return
    # Two events are in order only if a collective of all ranks lies between them.
    ticks = [
        [rank.position(each) for each in rank.of(Collective) if len(each.group) == len(run.ranks)]
        for rank in run.ranks
    ]

    def clock(rank: int, event: FileAccess) -> int:
        return bisect.bisect(ticks[rank], run.ranks[rank].position(event))

    writes = _by_file(run, Access.WRITE, Access.RENAME)
    for path, readers in _by_file(run, Access.LOAD).items():
        for writer, saves in writes[path].items():
            times = {clock(writer, save): save for save in saves}
            # A rename is atomic, so ranks that each put the file in place need not wait.
            own = writes[path].keys() if saves[0].access is Access.RENAME else {writer}
            for reader, load in ((r, e) for r in readers.keys() - own for e in readers[r]):
                # Before the first collective, joining the group may be what orders them.
                if (time := clock(reader, load)) and (save := times.get(time)):
                    seen = f"no collective lay between rank {writer} writing {load.name} and "
                    seen += f"rank {reader} loading it"
                    yield Sighting(load.stack, seen, related=(save.stack,), ranks=(reader,))
