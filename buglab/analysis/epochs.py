"""The epochs of a run: each iteration over a DataLoader, with the batches trained on."""

from dataclasses import dataclass, field

from buglab.analysis.run import Run
from buglab.trace.events import Batch, Forward, LoaderPass, Update


@dataclass
class Epoch:
    start: LoaderPass
    batches: list[int] = field(default_factory=list)  # a digest of each one's first input
    optimizer: int | None = None


def training_epochs(run: Run) -> list[Epoch]:
    epochs: list[Epoch] = []
    current: dict[int, Epoch] = {}
    awaiting: Epoch | None = None  # its latest batch has not reached a module yet
    latest: Epoch | None = None
    for event in run.trace.events:
        if isinstance(event, LoaderPass):
            epochs.append(Epoch(event))
            current[event.loader] = epochs[-1]
        elif isinstance(event, Batch):
            awaiting = current.get(event.loader)
        elif isinstance(event, Forward) and awaiting is not None:
            if id(event) in run.training_ids and event.inputs is not None:
                awaiting.batches.append(event.inputs[0])
                latest = awaiting
            awaiting = None
        elif isinstance(event, Update) and latest is not None and latest.optimizer is None:
            latest.optimizer = event.optimizer
    return [epoch for epoch in epochs if epoch.batches]
