"""Randomness does not repeat, and the data stays what it was."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from buglab.analysis.passes import Pass, training_passes
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count
from buglab.trace.events import Batch, Event, Forward, ModeSet, ScheduleStep, Seed
from buglab.trace.sites import Stack

_TRAINED_AHEAD = 6  # training passes compared after each reseeding


@rule(
    "seed-reset",
    what="the same seed is set again during training",
    why="Seeding rewinds the global generator. Every epoch after it draws the same shuffle, "
    "dropout masks and noise.",
    fix="seed once at the start; for a fixed sample, use a torch.Generator of its own",
    explains=("batches-repeat",),
)
def seed_reset(run: Run) -> Iterator[Sighting]:
    for seeds in by_place(run.of(Seed)):
        following: dict[tuple[object, ...], list[Seed]] = defaultdict(list)
        for seed in {seed.step: seed for seed in seeds}.values():
            later = [f for step in run.steps[seed.step :][:_TRAINED_AHEAD] for f in step.forwards]
            later = [f for f in later if run.position(f) > run.position(seed)][:_TRAINED_AHEAD]
            if seed.value is not None and later and _drew(seed, later):
                following[seed.value, later[0].params, _draws(seed, later)].append(seed)
        repeats = max(following.values(), key=len, default=[])
        if len(repeats) >= 2 and not _restarted(run, repeats):
            steps = ", ".join(f"{seed.step:,}" for seed in repeats[:4])
            seen = f"{repeats[0].library} was seeded with {repeats[0].value} after updates {steps}"
            seen += ", ..." if len(repeats) > 4 else ""
            seen += ", and training drew the same random numbers after each"
            yield Sighting(repeats[0].stack, seen)


def _drew(seed: Seed, later: list[Forward]) -> bool:
    """Whether anything in training depends on this generator."""
    if seed.library == "torch":
        return any(forward.rng != seed.rng or forward.dropout_on for forward in later)
    return len({forward.inputs for forward in later}) > 1 or len(later) == 1


def _draws(seed: Seed, later: list[Forward]) -> object:
    return later[0].rng if seed.library == "torch" else later[0].inputs


def _restarted(run: Run, seeds: list[Seed]) -> bool:
    """Each fold or trial starts from the same seed, with an optimizer of its own."""
    optimizers = [run.steps[seed.step].updates[0].optimizer for seed in seeds]
    return len(set(optimizers)) == len(optimizers)


@rule(
    "batches-repeat",
    what="training sees the same batches again where it should see new ones",
    why="A loader's workers each get a copy of the dataset, generators included. A new iterator "
    "starts from the first batch. A sampler that is not reseeded repeats its order.",
    fix="make one iterator for each epoch, and seed any generator per worker and per epoch",
)
def batches_repeat(run: Run) -> Iterator[Sighting]:
    loaders: dict[int, list[Pass]] = defaultdict(list)
    for one_pass in training_passes(run):
        loaders[one_pass.start.loader].append(one_pass)
    for passes in loaders.values():
        start, first = passes[0].start, passes[0].batches
        orders = Counter(tuple(one_pass.batches) for one_pass in passes)
        order, times = orders.most_common(1)[0]
        duplicates = len(first) - len(set(first))
        if start.workers > 1 and duplicates >= len(first) // 2 > 0:
            seen = f"{duplicates:,} of the {len(first):,} batches of the first epoch were copies "
            seen += f"of another, from {start.workers} workers"
            fix = (
                "give each worker's generator its own seed, from torch.utils.data.get_worker_info()"
            )
            yield Sighting(start.built_at or start.stack, seen, fix, (start.stack,))
        elif times >= 3 and len(order) == 1 and (start.length or 0) > 1:
            seen = f"{times:,} passes over a loader of {start.length:,} batches each trained on "
            seen += "the same first batch, and on no other"
            yield Sighting(start.stack, seen, "keep one iterator, and call next() on that")
        elif times >= 2 and start.shuffled and len(set(order)) > 2 and _one_model(passes, order):
            seen = (
                f"{times} of {len(passes)} epochs had the same order, although the loader shuffles"
            )
            yield Sighting(start.stack, seen, related=(start.built_at,))


def _one_model(passes: list[Pass], order: tuple[int, ...]) -> bool:
    trained = [one_pass.optimizer for one_pass in passes if tuple(one_pass.batches) == order]
    return len(set(trained)) < len(trained)


@rule(
    "dataset-altered",
    what="reading a sample changes the dataset",
    why="Indexing a tensor gives a view. An in-place transform of it is written into the dataset, "
    "and is applied again in every epoch.",
    fix="transform out of place, or clone() the row first",
)
def dataset_altered(run: Run) -> Iterator[Sighting]:
    altering: dict[int, list[Batch]] = defaultdict(list)
    for batch in run.of(Batch):
        if batch.altered_dataset:
            altering[batch.loader].append(batch)
    for batches in altering.values():
        # In the first epoch alone, it is a cache being filled.
        if len(batches) >= 2:
            line = next((batch.altered_at for batch in batches if batch.altered_at), ())
            seen = "the dataset's own arrays differed after a fetch in each of "
            seen += f"{count(len(batches), 'epoch')} checked"
            yield Sighting(line or batches[0].stack, seen, related=(batches[0].stack,))


@rule(
    "epochs-without-training",
    what="later epochs make no update",
    why="A generator, `zip`, `map` or `iter(loader)` is used up by its first pass. The epoch loop "
    "goes on, and the batch loop inside it has nothing to do.",
    fix="make the iterator anew in each epoch",
    explains=("schedule-underrun",),
)
def epochs_without_training(run: Run) -> Iterator[Sighting]:
    last = run.trace.steps
    starts = [switch for switch in run.of(ModeSet) if switch.training]
    marking: list[Event] = [*starts, *run.of(ScheduleStep)]
    for marks in by_place(marking):
        # One for each epoch: at most one before all the updates, and the rest after them.
        idle = [mark for mark in marks if mark.step == last]
        opens_epoch = marks[0].step == 0 and len(idle) == len(marks) - 1
        closes_epoch = len(idle) == len(marks) and isinstance(marks[0], ScheduleStep)
        if not (last and len(idle) >= 2 + closes_epoch and (opens_epoch or closes_epoch)):
            continue
        if run.training and _shares_a_loop(marks[0].stack, run.training[-1].stack):
            seen = f"all {last:,} updates fell in the first epoch, and "
            seen += f"{count(len(idle) - closes_epoch, 'more epoch')} made none"
            stack = (*(batch.stack for batch in run.of(Batch)[:1]), run.training[-1].stack)[0]
            yield Sighting(stack, seen, related=(marks[0].stack,))
            return


def _shares_a_loop(mark: Stack, training: Stack) -> bool:
    """Not a helper that restores train mode after each of several final evaluations."""
    return mark[:-1] == training[: len(mark) - 1]
