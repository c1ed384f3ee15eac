"""Rules for randomness: training does not draw the same numbers or batches again."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from buglab.analysis.epochs import Epoch, training_epochs
from buglab.analysis.evaluations import Evaluation
from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count
from buglab.trace.events import Event, Forward, GeneratorSeeded, Seed, WorkerDraws

_TRAINED_AHEAD = 6  # forward passes compared after each reseeding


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
    for seeds in by_place(run.of(Seed)):
        following: dict[tuple[object, ...], list[Seed]] = defaultdict(list)
        for seed in {seed.step: seed for seed in seeds}.values():
            ahead = run.steps[seed.step : seed.step + _TRAINED_AHEAD]
            later = [f for step in ahead for f in step.forwards]
            later = [f for f in later if run.position(f) > run.position(seed)][:_TRAINED_AHEAD]
            if seed.value is not None and later and _drew(seed, later):
                following[seed.value, later[0].params, _draws(seed, later)].append(seed)
        repeats = max(following.values(), key=len, default=[])
        if len(repeats) >= 2 and not (_restarted(run, repeats) or _order_is_fixed(run, repeats[0])):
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


def _order_is_fixed(run: Run, seed: Seed) -> bool:
    """Whether training began with the same batch unseeded, so that the seed is not the cause."""
    earlier = [(s.library, s.value) for s in run.of(Seed) if not s.step]
    if seed.library == "torch" or (seed.library, seed.value) in earlier:
        return False
    first, after = run.steps[0].forwards[:1], run.steps[seed.step].forwards[:1]
    return [f.inputs for f in first] == [f.inputs for f in after]


def _draws(seed: Seed, later: list[Forward]) -> object:
    return later[0].rng if seed.library == "torch" else later[0].inputs


def _restarted(run: Run, seeds: Sequence[Event]) -> bool:
    """Whether each seeding starts a new fold or trial, with an optimizer of its own."""
    optimizers = [run.steps[seed.step].updates[0].optimizer for seed in seeds]
    return len(set(optimizers)) == len(optimizers)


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
    forwards = [(run.position(forward), forward) for forward in run.of(Forward)]
    for seeds in by_place(run.of(GeneratorSeeded)):
        # A fixed sample for evaluation is drawn alike on purpose.
        following = (bisect.bisect(forwards, run.position(d), key=itemgetter(0)) for d in seeds)
        trained_on = [
            seed
            for seed, index in zip(seeds, following, strict=True)
            if index < len(forwards) and id(forwards[index][1]) in run.training_ids
            if seed.value == seeds[0].value and seed.step < run.trace.steps
            if not any(e.step == seed.step for e in run.evaluations if _surrounds(run, e, seed))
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


def _surrounds(run: Run, evaluation: Evaluation, seed: GeneratorSeeded) -> bool:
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
    fix="make one iterator for each epoch, and seed any generator per worker and per epoch",
    explains=("worker-draws-repeat",),
)
def batches_repeat(run: Run) -> Iterator[Sighting]:
    loaders: dict[int, list[Epoch]] = defaultdict(list)
    for epoch in training_epochs(run):
        loaders[epoch.start.loader].append(epoch)
    for epochs in loaders.values():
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
        elif times >= 2 and start.shuffled and len(set(order)) > 2 and _one_model(epochs, order):
            seen = f"{times} of {len(epochs)} epochs had the same order, although the loader "
            seen += "shuffles"
            yield Sighting(start.stack, seen, related=(start.built_at,))


def _workers_give_the_same_batches(batches: list[int], workers: int) -> bool:
    """A loader takes batches from its workers in turn, so compare those of the first two."""
    if workers < 2 or len(batches) < 2:
        return False
    return all(a == b for a, b in zip(batches[::workers], batches[1::workers], strict=False))


def _one_model(epochs: list[Epoch], order: tuple[int, ...]) -> bool:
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
