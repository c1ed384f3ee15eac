"""Rules for training data: each epoch gets batches and new random numbers, and alters no sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.row_sets import Epoch, training_batches, training_epochs
from buglab.analysis.run import Run, by_call_site, grouped
from buglab.analysis.wording import count
from buglab.rules.findings import Severity, Sighting, rule
from buglab.trace.events import (
    Batch,
    DataEdited,
    Event,
    Forward,
    GeneratorSeeded,
    LoaderPass,
    ModeSet,
    ScheduleStep,
    Seed,
    Update,
    WorkerDraws,
)
from buglab.trace.experiments import Experiment, lines_of
from buglab.trace.sites import Stack

_TRAINED_AHEAD = 6  # forward passes compared after each reseeding
_LEAST_ROWS = 4  # different ones in a batch, so that two do not overlap by chance


@rule(
    "seed-reset",
    severity=Severity.WARNING,
    what="the same seed is set again during training",
    why="Seeding rewinds the global generator. Every epoch after it draws the same shuffle, "
    "dropout masks and noise.",
    fix="seed once at the start; for a fixed sample, use a torch.Generator of its own",
    explains=("batches-repeat", "worker-draws-repeat"),
)
def seed_reset(run: Run) -> Iterator[Sighting]:
    for seeds in by_call_site(run.of(Seed)):
        following: dict[tuple[object, ...], list[Seed]] = defaultdict(list)
        for seed in {seed.step: seed for seed in seeds}.values():
            ahead = run.steps[seed.step : seed.step + _TRAINED_AHEAD]
            later = [f for step in ahead for f in step.forwards]
            later = [f for f in later if run.position(f) > run.position(seed)][:_TRAINED_AHEAD]
            if seed.value is not None and later and _training_draws_from(seed, later):
                following[seed.value, later[0].params, _draws(seed, later)].append(seed)
        repeats = max(following.values(), key=len, default=[])
        if len(repeats) >= 2 and not (_restarted(run, repeats) or _order_is_fixed(run, repeats[0])):
            steps = ", ".join(f"{seed.step:,}" for seed in repeats[:4])
            seen = f"{repeats[0].library} was seeded with {repeats[0].value} after updates {steps}"
            seen += ", ..." if len(repeats) > 4 else ""
            seen += ", and training drew the same random numbers after each"
            yield Sighting(repeats[0].stack, seen)


def _training_draws_from(seed: Seed, later: list[Forward]) -> bool:
    """Whether anything in training depends on this generator."""
    if seed.library == "torch":
        return any(forward.rng != seed.rng or forward.dropout_on for forward in later)
    return len({forward.inputs for forward in later}) > 1 or len(later) == 1


def _order_is_fixed(run: Run, seed: Seed) -> bool:
    """Whether the same batch also came first without this seed, so that it is not the cause."""
    earlier = [(s.library, s.value) for s in run.of(Seed) if not s.step]
    if seed.library == "torch" or (seed.library, seed.value) in earlier:
        return False
    first, after = run.steps[0].forwards[:1], run.steps[seed.step].forwards[:1]
    return [f.inputs for f in first] == [f.inputs for f in after]


def _draws(seed: Seed, later: list[Forward]) -> object:
    return later[0].rng if seed.library == "torch" else later[0].inputs


def _restarted(run: Run, seeds: Sequence[Event]) -> bool:
    """Whether each seeding starts a new fold or trial, with an optimizer of its own."""
    return len(set(map(run.optimizer_after, seeds))) == len(seeds)


@rule(
    "generator-reset",
    severity=Severity.WARNING,
    what="a generator starts from the same state each time, so training draws the same numbers",
    why="A generator that is made or seeded inside the loop gives the same noise, or the same "
    "order, on every pass.",
    fix="make the generator once, outside the loop",
    explains=("batches-repeat", "worker-draws-repeat"),
)
def generator_reset(run: Run) -> Iterator[Sighting]:
    for seeds in by_call_site(run.of(GeneratorSeeded)):
        # A fixed sample for evaluation is the same each time on purpose.
        trained_on = [
            seed
            for seed in seeds
            if seed.value == seeds[0].value and seed.step < run.trace.steps
            if any(id(each) in run.training_ids for each in run.after(seed, Forward)[:1])
            if not any(e.step == seed.step for e in run.evaluations if _is_seed_for(run, e, seed))
        ]
        repeats = list({seed.step: seed for seed in trained_on}.values())
        if len(repeats) > 1 and _feeds_training(run, repeats) and not _restarted(run, repeats):
            steps = ", ".join(f"{seed.step + 1:,}" for seed in repeats[:4])
            yield Sighting(
                seeds[0].stack, f"it was given the seed {seeds[0].value} before updates {steps}"
            )


def _feeds_training(run: Run, seeds: list[GeneratorSeeded]) -> bool:
    """Whether the generator is reseeded on every step, or the same batch follows each seeding."""
    if seeds[1].step == seeds[0].step + 1 == 1:
        return True
    batches = {f.inputs for seed in seeds for f in run.steps[seed.step].forwards[:1]}
    return seeds[0].step == 0 and len(batches) == 1


def _is_seed_for(run: Run, evaluation: Evaluation, seed: GeneratorSeeded) -> bool:
    """Whether the seeding and the evaluation share a function call that does no training."""
    stack = evaluation.forwards[0].stack
    return (
        len(stack) > 1
        and seed.stack[: len(stack) - 1] == stack[:-1]
        and not any(
            forward.stack[: len(stack) - 1] == stack[:-1]
            for forward in run.steps[seed.step].forwards
        )
    )


@rule(
    "batches-repeat",
    severity=Severity.WARNING,
    what="training sees the same batches again where it should see new ones",
    why="A loader's workers each get a copy of the dataset, generators included. A new iterator "
    "starts from the first batch. A sampler that is not reseeded repeats its order.",
    fix="correct code shuffles with a generator that is seeded once, or with the epoch's number",
    explains=("worker-draws-repeat",),
)
def batches_repeat(run: Run) -> Iterator[Sighting]:
    yield from _batches_slide_by_one_row(run)
    for epochs in grouped(training_epochs(run), lambda epoch: epoch.start.loader).values():
        start, first = epochs[0].start, epochs[0].batches
        orders = Counter(tuple(epoch.batches) for epoch in epochs)
        order, times = orders.most_common(1)[0]
        if _workers_give_the_same_batches(first, start.workers):
            seen = f"in the first epoch, two of {start.workers} workers gave the same batches"
            fix = "give each worker its own seed, or its own part of the data: get_worker_info()"
            yield Sighting(start.built_at or start.stack, seen, fix, (start.stack,))
        elif times >= 3 and len(order) == 1 and (start.length or 0) > 1:
            seen = f"{times:,} passes over a loader of {start.length:,} batches each trained on "
            seen += "the same first batch, and on no other"
            yield Sighting(start.stack, seen, "keep one iterator, and call next() on that")
        elif (
            times >= 2
            and start.shuffled
            and len(set(order)) > 2
            and _train_one_model(epochs, order)
        ):
            seen = f"{times} of {len(epochs)} epochs had the same order, although the loader "
            seen += "shuffles"
            yield Sighting(start.stack, seen, related=(start.built_at,))


def _batches_slide_by_one_row(run: Run) -> Iterator[Sighting]:
    """A window over a stream also slides, but it does not go back to its start."""
    # The first axis may be time, unless an experiment has shown that its rows are separate.
    obstacles = {e.obstacle for e in run.trace.attempts if e.experiment is Experiment.OTHER_ROWS}
    if obstacles != {None} or run.trace.sequence_first or run.trace.dependences:
        return
    for fed in grouped(training_batches(run), lambda batch: id(batch.forward.stack)).values():
        first, *later = (batch.rows for batch in fed)
        if len(set(first)) < _LEAST_ROWS or first not in later:
            continue
        epoch = [first, *later[: later.index(first)]]
        if len(epoch) > 2 and all(a[1:] == b[:-1] for a, b in pairwise(epoch)):
            rows = len({row for batch in epoch for row in batch})
            seen = "each batch began one row after the one before, so an epoch's "
            seen += f"{len(epoch):,} batches of {len(first):,} held only {rows:,} different rows"
            fix = "start each batch at its number times the batch size"
            yield Sighting(fed[0].forward.stack, seen, fix)


def _workers_give_the_same_batches(batches: list[int], workers: int) -> bool:
    """A loader takes batches from its workers in turn, so compare those of the first two."""
    if workers < 2 or len(batches) < 2:
        return False
    return all(a == b for a, b in zip(batches[::workers], batches[1::workers], strict=False))


def _train_one_model(epochs: list[Epoch], order: tuple[int, ...]) -> bool:
    trained = [epoch.optimizer for epoch in epochs if tuple(epoch.batches) == order]
    return len(set(trained)) < len(trained)


@rule(
    "worker-draws-repeat",
    severity=Severity.ERROR,
    what="a loader's workers draw the same random numbers again",
    why="Each worker starts from a copy of the dataset's generator, and the copy is thrown away "
    "after each epoch. Augmentation then repeats across workers and across epochs.",
    fix="seed the generator from torch.utils.data.get_worker_info().seed in a worker_init_fn",
)
def worker_draws_repeat(run: Run) -> Iterator[Sighting]:
    draws = {run.position(event) - 1: event for event in run.of(WorkerDraws)}
    # A new fold or trial, with an optimizer of its own, may start from the same seed.
    streams: dict[tuple[int | None, int], list[tuple[Epoch, int]]] = defaultdict(list)
    for epoch in training_epochs(run):
        if (drawn := draws.get(run.position(epoch.start))) is not None:
            for worker, digests in enumerate(drawn.streams):
                for digest in set(digests):
                    streams[epoch.optimizer, digest].append((epoch, worker))
    uses = max(streams.values(), key=len, default=[])
    if len(uses) > 1:
        start, epochs = uses[0][0].start, len({id(epoch) for epoch, _ in uses})
        seen = f"a generator started from the same state {len(uses)} times, in "
        seen += f"{count(len({worker for _, worker in uses}), 'worker')} over "
        seen += f"{count(epochs, 'epoch')} checked"
        yield Sighting(start.built_at or start.stack, seen, related=(start.stack,))


@rule(
    "dataset-altered",
    severity=Severity.WARNING,
    what="reading a sample changes the dataset",
    why="Indexing a tensor gives a view. An in-place transform of it is written into the dataset, "
    "and is applied again in every epoch.",
    fix="transform out of place, or clone() the row first",
)
def dataset_altered(run: Run) -> Iterator[Sighting]:
    for edits in by_call_site(each for each in run.of(DataEdited) if each.stack):
        seen = "a batch that it changed in place was a slice of the data, and by update "
        seen += f"{edits[0].step + 1:,} the same slice had been changed again"
        yield Sighting(edits[0].stack, seen)
    for found in run.evidence_for("dataset-altered"):
        # A worker alters its own copy, and a single pass reads nothing twice.
        loop = lines_of(found.related[0])
        passes = [each for each in run.of(LoaderPass) if lines_of(each.stack) == loop]
        if len(passes) > 1 and not passes[0].workers:
            seen = f"reading a batch changed a stored {found.names['container']}, and the same "
            seen += "rows with the same random numbers then came back different"
            yield Sighting(found.stack, seen, related=found.related)


@rule(
    "epochs-without-training",
    severity=Severity.ERROR,
    what="later epochs make no update",
    why="A generator, `zip`, `map` or `iter(loader)` is used up by its first pass. The epoch loop "
    "goes on, and the batch loop inside it has nothing to do.",
    fix="make a new iterator in each epoch",
    explains=("schedule-underrun",),
)
def epochs_without_training(run: Run) -> Iterator[Sighting]:
    last = run.trace.steps
    # A loader that still gives batches is not used up: the script has spent a budget of steps.
    fetches = by_call_site(run.of(Batch))
    still_loads = any(len({b.step for b in at}) > 2 and at[-2].step == last for at in fetches)
    if still_loads or not (last and run.training):
        return
    # A `train()` at its start, or a scheduler step at its end, runs once in each epoch.
    stepping = {update.optimizer for update in run.of(Update)}
    starts: list[Event] = [switch for switch in run.of(ModeSet) if switch.training]
    ends = [step for step in run.of(ScheduleStep) if step.optimizer in stepping]
    for first, *later in by_call_site([*starts, *ends]):
        trains_first = first.step == (0 if isinstance(first, ModeSet) else last)
        are_idle = len(later) > 1 and later[0].step == last
        if trains_first and are_idle and _shares_a_loop(first.stack, run.training[-1].stack):
            seen = f"all {last:,} updates fell in the first epoch, and "
            seen += f"{count(len(later), 'more epoch')} made none"
            fetch = fetches[0][0] if fetches else run.training[-1]
            yield Sighting(fetch.stack, seen, related=(first.stack,))
            return


def _shares_a_loop(mark: Stack, training: Stack) -> bool:
    """Whether the epoch marker is in the training loop's function or a caller, not in a helper."""
    return mark[:-1] == training[: len(mark) - 1]
