from trace_builder import Loop

from buglab.trace.events import Batch, GeneratorSeeded, LoaderPass, Seed, WorkerDraws


def seed_reset(faulty):
    """Seeding each epoch is fine with a seed that depends on the epoch."""
    loop = Loop(dropout=True)
    for epoch in range(3):
        seed = 42 if faulty else 42 + epoch
        loop.emit(Seed, library="torch", value=seed, rng=seed)  # blamed
        for batch in range(2):
            loop.forward(rng=hash((seed, batch)))
            loop.backward()
            loop.step()
            loop.zero_grad()
    return loop.run()


def generator_reset(faulty):
    """A generator may be seeded alike each time to draw a fixed sample for evaluation."""
    loop = Loop()
    for _ in range(4):
        if faulty:
            loop.emit(GeneratorSeeded, value=7)  # blamed
        loop.train_steps()
        if not faulty:
            loop.emit(GeneratorSeeded, value=7)
        loop.evaluate()
    return loop.run()


def _train_on(loop, batches):
    for batch in batches:
        loop.emit(Batch)
        loop.train_steps(batch=batch)


def batches_repeat(faulty):
    """A loader that does not shuffle is meant to keep its order."""
    loop = Loop()
    for _ in range(3):
        loop.emit(LoaderPass, length=4, shuffled=faulty)  # blamed
        _train_on(loop, [2, 0, 3, 1])
    return loop.run()


def batches_repeat__across_workers(faulty):
    loop = Loop()
    loader = loop.here()  # blamed
    loop.emit(LoaderPass, length=4, workers=2, built_at=loader)
    _train_on(loop, [0, 0, 1, 1] if faulty else [0, 1, 2, 3])
    return loop.run()


def batches_repeat__from_a_new_iterator(faulty):
    """`next(iter(loader))` gives a new batch each time only if the loader shuffles."""
    loop = Loop()
    for step in range(4):
        loop.emit(LoaderPass, length=4, shuffled=not faulty)  # blamed
        _train_on(loop, [0 if faulty else step])
    return loop.run()


def worker_draws_repeat(faulty):
    loop = Loop()
    built_at = loop.here()  # blamed
    for epoch in range(3):
        loop.emit(LoaderPass, length=2, workers=1, built_at=built_at)
        loop.emit(WorkerDraws, streams=((7 if faulty else 7 + epoch,),))
        for _ in range(2):
            loop.emit(Batch)
            loop.train_steps()
    return loop.run()
