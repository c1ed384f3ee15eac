from trace_builder import Loop

from buglab.trace.events import Batch, LoaderPass


def dataset_altered(faulty):
    """A dataset that changes in the first epoch alone is filling a cache."""
    loop = Loop()
    getitem = loop.here()  # blamed
    for epoch in range(3):
        loop.emit(LoaderPass, length=1)
        loop.emit(Batch, altered_dataset=faulty or epoch == 0, altered_at=getitem)
        loop.train_steps()
    return loop.run()


def epochs_without_training(faulty):
    """A script that has spent its budget of updates idles too, but its loader is not used up."""
    loop = Loop()
    for epoch in range(4):
        loop.train()
        for _ in range(0 if faulty and epoch else 4):
            loop.emit(Batch)  # blamed
            if epoch == 0:
                loop.train_steps()
    return loop.run()
