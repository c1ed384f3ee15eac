from trace_builder import Loop

from buglab.trace.events import Batch, LoaderPass
from buglab.trace.experiments import Evidence


def dataset_altered(faulty):
    """A loader's worker alters a copy of the dataset, which ends with the pass."""
    loop = Loop()
    line = loop.here()  # blamed
    for _ in range(3):
        start = loop.emit(LoaderPass, length=1, workers=0 if faulty else 2)
        loop.train_steps()
    loop.trace.evidence = [
        Evidence("dataset-altered", line, {}, {"container": "list"}, (start.stack,))
    ]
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
