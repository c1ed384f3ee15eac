from trace_builder import BODY, HEAD, Loop

from buglab.trace.events import LostWrite, RateVariableChanged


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
    """The variable may change a little before the script writes it to the optimizer."""
    loop = Loop(lr=0.1)
    loop.train_steps(3)
    loop.emit(RateVariableChanged, optimizer=0, variable="lr", rate=0.1, value=0.01)  # blamed
    loop.train_steps(2)
    loop.lrs[0] = 0.1 if faulty else 0.01
    loop.train_steps(2)
    return loop.run()
