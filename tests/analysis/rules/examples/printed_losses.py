from trace_builder import Loop

from buglab.trace.events import LoaderPass, Read


def _epoch(loop, epoch):
    """Train on five batches of eight rows, and return their losses."""
    losses = [2.3456 / (1 + epoch + batch / 7) for batch in range(5)]
    for loss in losses:
        loop.train_steps(loss=loss)
    return losses


def printed_loss_miscounted(faulty):
    """A sampler draws 40 of 100 rows. `drop_last` leaves out less than a batch, which is let be."""
    loop, size = Loop(), 100 if faulty else 43
    for epoch in range(3):
        loop.emit(LoaderPass, dataset_rows=size)
        loop.print(f"loss {8 * sum(_epoch(loop, epoch)) / size:.4f}")  # blamed
    return loop.run()


def printed_loss_miscounted__batch_means_over_rows(faulty):
    """A loss in bits is a fixed multiple of the mean too."""
    loop = Loop()
    for epoch in range(3):
        total = sum(_epoch(loop, epoch))
        loop.print(f"loss {total / 40 if faulty else total / 5 / 0.693147:.4f}")  # blamed
    return loop.run()


def printed_loss_miscounted__never_reset(faulty):
    """The mean since the start of the run is one way to smooth the loss."""
    loop, total = Loop(), 0.0
    for epoch in range(3):
        total += sum(_epoch(loop, epoch))
        loop.print(f"loss {total / (5 if faulty else 5 * (epoch + 1)):.4f}")  # blamed
    return loop.run()


def printed_loss_miscounted__last_batch_alone(faulty):
    """`total = loss` was written for `total += loss`. The last loss as such is fine."""
    loop = Loop()
    for epoch in range(3):
        loop.print(f"loss {_epoch(loop, epoch)[-1] / (5 if faulty else 1):.4f}")  # blamed
    return loop.run()


def printed_loss_miscounted__in_a_helper(faulty):
    """The function that sums the losses is to blame, and not its caller, which only prints."""
    loop = Loop()

    def train(epoch):
        total = sum(_epoch(loop, epoch))
        loop.emit(Read, method="item", of_loss=True)  # blamed
        return total / (40 if faulty else 5)

    for epoch in range(3):
        loop.print(f"loss {train(epoch):.4f}")
    return loop.run()
