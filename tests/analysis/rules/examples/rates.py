from trace_builder import BODY, HEAD, Loop

from buglab.trace.events import LostWrite


def schedule_overwritten(faulty):
    """A warm-up by hand may override the scheduler, if it then hands over."""
    loop = Loop()
    scheduler = loop.scheduler()
    for batch in range(6):
        if faulty or batch < 3:
            loop.lrs[0] = 0.01 * (batch + 1)
        loop.train_steps()
        loop.scheduler_step(scheduler)  # blamed
    return loop.run()


def schedule_doubled(faulty):
    loop = Loop(optimized=0)
    encoder, decoder = loop.optimizer(BODY), loop.optimizer(HEAD)
    first = loop.scheduler(encoder)
    second = loop.scheduler(encoder if faulty else decoder)  # blamed
    for _ in range(4):
        loop.forward()
        loop.backward()
        loop.step(encoder)
        loop.step(decoder)
        loop.zero_grad()
        loop.scheduler_step(first)
        loop.scheduler_step(second)
    return loop.run()


def optimizer_write_lost(faulty):
    """A write to `param_groups` takes effect, and one to `state_dict()` does not."""
    loop = Loop(lr=0.1)
    loop.train_steps(3)
    if faulty:
        loop.emit(LostWrite, key="lr", written=0.01, actual=0.1)  # blamed
    else:
        loop.lrs[0] = 0.01
    loop.train_steps(3)
    return loop.run()


def logged_rate_not_used(faulty):
    loop = Loop(lr=0.1)
    for epoch, lr in enumerate([0.1, 0.1, 0.1, 0.01, 0.01]):
        if not faulty:
            loop.lrs[0] = lr
        loop.print(f"epoch {epoch} lr {lr:.4f}")  # blamed
        loop.train_steps(2)
    return loop.run()


def logged_rate_not_used__beside_an_exploration_rate(faulty):
    """Another number may start at the rate's round value, and decay from there."""
    loop = Loop(lr=0.1)
    for value in [0.1, 0.1, 0.08, 0.064] if faulty else [0.1, 0.05, 0.025, 0.0125]:
        loop.print(f"now at {value:.4f}")  # blamed
        loop.train_steps(2)
    return loop.run()
