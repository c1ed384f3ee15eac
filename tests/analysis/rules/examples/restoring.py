from trace_builder import Loop, summary

from buglab.trace.events import Checkpoint, Restore, StateKind
from buglab.trace.model import Moment, Weights


def _train(loop, optimizer, schedule, factors, is_fresh):
    for position, factor in enumerate(factors):
        loop.train_steps(optimizer=optimizer, fresh_state=is_fresh and not position)
        loop.scheduler_step(schedule, factor=factor)


def schedule_not_restored(faulty):
    """An exponential schedule needs only the rate, which the optimizer restores."""
    loop, factors = Loop(), (0.9, 0.8, 0.7) if faulty else (0.9, 0.9, 0.9)
    _train(loop, 0, loop.scheduler(), factors, is_fresh=True)
    optimizer = loop.optimizer(lr=loop.lrs[0])
    schedule = loop.scheduler(optimizer)
    loop.emit(Restore, state=StateKind.OPTIMIZER, number=optimizer)  # blamed
    _train(loop, optimizer, schedule, factors, is_fresh=False)
    return loop.run()


def optimizer_not_restored(faulty):
    """A rewind restores a schedule that is at its start."""
    loop = Loop()
    schedule = loop.scheduler()
    loop.emit(Restore, state=StateKind.SCHEDULER, number=schedule.schedule)  # blamed
    for step in range(1, 4):
        loop.train_steps(fresh_state=step == 1)
        loop.scheduler_step(schedule, position=step + 10 * faulty)
    return loop.run()


def resume_loses_state(faulty):
    """Another state of the generator is no loss to a run that draws nothing from it."""
    unbroken, resumed = Loop(), Loop()
    unbroken.train_steps(2, sketch=bytes(4))
    unbroken.emit(Checkpoint, action="save", contents=summary(1))
    unbroken.trace.weights.append(Weights(Moment.COPIED, 2, (), 0, b"kept"))
    unbroken.train_steps(batch=2, sketch=b"same")
    resumed.trace.weights.append(Weights(Moment.LOADED, 0, resumed.here(), 0, b"kept"))  # blamed
    resumed.train_steps(batch=2, sketch=b"else" if faulty else b"same", fresh_state=faulty)
    resumed.run().training[0].rng = 1
    run = unbroken.run()
    run.resumed = resumed.run(), 2
    return run
