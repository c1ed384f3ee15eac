"""Passes over a DataLoader, with the batches that were trained on."""

from dataclasses import dataclass, field

from buglab.analysis.run import Run
from buglab.trace.events import Batch, Forward, LoaderPass, Update


@dataclass
class Pass:
    start: LoaderPass
    batches: list[int] = field(default_factory=list)  # a digest of each one's first input
    optimizer: int | None = None


def training_passes(run: Run) -> list[Pass]:
    passes: list[Pass] = []
    current: dict[int, Pass] = {}
    awaiting: Pass | None = None  # has given a batch that no module has seen yet
    latest: Pass | None = None
    for event in run.trace.events:
        if isinstance(event, LoaderPass):
            passes.append(Pass(event))
            current[event.loader] = passes[-1]
        elif isinstance(event, Batch):
            awaiting = current.get(event.loader)
        elif isinstance(event, Forward) and awaiting is not None:
            if id(event) in run.training_ids and event.inputs is not None:
                awaiting.batches.append(event.inputs[0])
                latest = awaiting
            awaiting = None
        elif isinstance(event, Update) and latest is not None and latest.optimizer is None:
            latest.optimizer = event.optimizer
    return [one_pass for one_pass in passes if one_pass.batches]
