from trace_builder import Loop


def schedule_detached(faulty):
    """A second stage with a new optimizer needs a new scheduler."""
    loop = Loop()
    optimizer, scheduler = 0, loop.scheduler()
    for epoch in range(6):
        if epoch == 3:
            optimizer = loop.optimizer()
            scheduler = scheduler if faulty else loop.scheduler(optimizer)
        loop.train_steps(2, optimizer=optimizer)
        loop.scheduler_step(scheduler)  # blamed
    return loop.run()


def schedule_never_stepped(faulty):
    """A run that is stopped within its first epoch has not reached the scheduler's step."""
    loop = Loop()
    loop.scheduler()  # blamed
    loop.train_steps(6)
    return loop.run("finished" if faulty else "capped")


def schedule_stalled(faulty):
    """`step(loss)` takes the loss for the epoch. `step(epoch)` is old-fashioned, and works."""
    loop = Loop()
    scheduler = loop.scheduler()
    for epoch, loss in enumerate([2.3, 1.7, 1.2, 0.9], start=1):
        loop.train_steps(2, loss=loss)
        loop.scheduler_step(scheduler, position=loss if faulty else epoch)  # blamed
    return loop.run()


def schedule_stalled__rebuilt_each_epoch(faulty):
    """Each stage of several epochs may have a scheduler of its own."""
    loop = Loop()
    for _ in range(3):
        scheduler = loop.scheduler()  # blamed
        for _epoch in range(1 if faulty else 2):
            loop.train_steps(2)
            loop.scheduler_step(scheduler)
    return loop.run()


def schedule_overrun(faulty):
    """A scheduler that steps after every batch must be sized in batches, not in epochs."""
    epochs, batches = 3, 4
    loop = Loop()
    scheduler = loop.scheduler(horizon=epochs if faulty else epochs * batches)
    for _ in range(epochs * batches):
        loop.train_steps()
        loop.scheduler_step(scheduler)  # blamed
    return loop.run()


def schedule_overrun__decayed_to_nothing(faulty):
    """With one full batch an update is an epoch, so a decay after each update is meant."""
    loop = Loop()
    scheduler = loop.scheduler()
    for _ in range(40):
        loop.train_steps(batch=None if faulty else 0)
        loop.scheduler_step(scheduler, factor=0.5)  # blamed
    return loop.run()


def schedule_underrun(faulty):
    """Early stopping also ends short of the horizon, which then is not the number of updates."""
    epochs, batches = 3, 4
    loop = Loop()
    scheduler = loop.scheduler(horizon=epochs * batches if faulty else 50)
    for _ in range(epochs):
        loop.train_steps(batches)
        loop.scheduler_step(scheduler)  # blamed
    return loop.run()


def schedule_before_step(faulty):
    """A resumed run may step the scheduler before its first update, to catch up."""
    loop = Loop()
    scheduler = loop.scheduler()
    if not faulty:
        loop.scheduler_step(scheduler)
    for _ in range(4):
        if faulty:
            loop.scheduler_step(scheduler)  # blamed
        loop.train_steps()
        if not faulty:
            loop.scheduler_step(scheduler)
    return loop.run()


def plateau_wrong_direction(faulty):
    """A rising metric is an accuracy, unless it is the validation loss of a model that overfits."""
    loop = Loop()
    scheduler = loop.scheduler(name="ReduceLROnPlateau", wants="min")  # blamed
    for epoch, metric in enumerate([0.5, 0.6, 0.7, 0.8, 0.9], start=1):
        loop.train_steps(2, loss=1 / epoch)
        loop.evaluate(1 / epoch if faulty else metric)
        loop.scheduler_step(scheduler, metric=metric, factor=0.5 if epoch == 4 else 1.0)
    return loop.run()


def plateau_wrong_direction__with_a_perfect_score(faulty):
    """An accuracy that is perfect from the start stalls, although the loss still falls."""
    loop = Loop()
    scheduler = loop.scheduler(name="ReduceLROnPlateau", wants="max")  # blamed
    for epoch in range(1, 5):
        loop.train_steps(2, loss=1 / epoch)
        loop.evaluate(1 / epoch)
        loop.scheduler_step(scheduler, metric=1 / epoch if faulty else 1.0, factor=1 / epoch)
    return loop.run()


def plateau_wrong_direction__with_no_measured_score(faulty):
    """Beside an evaluation, a metric that rises may be a hand-written loss that overfits."""
    loop = Loop()
    scheduler = loop.scheduler(name="ReduceLROnPlateau", wants="min")  # blamed
    for epoch, metric in enumerate([0.5, 0.6, 0.7], start=1):
        loop.train_steps(2, loss=1 / epoch)
        if not faulty:
            loop.forward(graph=False, training=False)
            loop.print(f"{metric}")
        loop.scheduler_step(scheduler, metric=metric, factor=0.5 if epoch == 3 else 1.0)
    return loop.run()


def schedule_never_stepped__beside_a_rate_set_by_hand(faulty):
    """A scheduler that is left over does no harm, unless training starts at the rate it set."""
    loop = Loop(lr=0.004)
    loop.scheduler(name="OneCycleLR", first_rates=(0.004,))  # blamed
    for epoch in range(3):
        if epoch or not faulty:
            loop.lrs[0] = 0.1 * 0.9**epoch
        loop.train_steps(2)
    return loop.run()


def schedule_underrun__sized_in_micro_batches(faulty):
    """A run that stops early may do so at just the share that accumulation would explain."""
    loop = Loop()
    scheduler = loop.scheduler(horizon=24)  # blamed
    for update in range(12):
        for _ in range(2):
            loop.forward()
            loop.backward()
        loop.step()
        loop.zero_grad()
        loop.scheduler_step(scheduler)
        loop.evaluate(1 / (update + 1) if faulty else abs(update - 8) + 1)
    return loop.run()
