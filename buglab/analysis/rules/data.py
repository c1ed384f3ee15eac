"""Rules for data: reading it does not change it, and every epoch gets batches."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count
from buglab.trace.events import Batch, DataEdited, Event, LoaderPass, ModeSet, ScheduleStep, Update
from buglab.trace.experiments import lines_of
from buglab.trace.sites import Stack


@rule(
    "dataset-altered",
    severity=Severity.WARNING,
    what="reading a sample changes the dataset",
    why="Indexing a tensor gives a view. An in-place transform of it is written into the dataset, "
    "and is applied again in every epoch.",
    fix="transform out of place, or clone() the row first",
)
def dataset_altered(run: Run) -> Iterator[Sighting]:
    for edits in by_place(run.of(DataEdited)):
        seen = "a batch that it changed in place was a slice of the data, and by update "
        seen += f"{edits[0].step + 1:,} the same slice had been changed again"
        yield Sighting(edits[0].stack, seen)
    for found in run.evidence_for("dataset-altered"):
        # A worker alters its own copy, and a single pass reads nothing twice.
        passes = [
            each
            for each in run.of(LoaderPass)
            if lines_of(each.stack) == lines_of(found.related[0])
        ]
        if len(passes) > 1 and not passes[0].workers:
            seen = f"reading a batch changed a stored {found.names['container']}, and the same "
            seen += "rows with the same random numbers then came back different"
            yield Sighting(found.stack, seen, related=found.related)


@rule(
    "epochs-without-training",
    severity=Severity.ERROR,
    what="later epochs make no update",
    why="A generator, `zip`, `map` or `iter(loader)` is used up by its first pass. The epoch loop "
    "goes on, and the batch loop inside it has nothing to do.",
    fix="make the iterator anew in each epoch",
    explains=("schedule-underrun",),
)
def epochs_without_training(run: Run) -> Iterator[Sighting]:
    last = run.trace.steps
    # A loader that still gives batches is not used up: the script has spent a budget of steps.
    fetches = by_place(run.of(Batch))
    still_loads = any(len({b.step for b in at}) > 2 and at[-2].step == last for at in fetches)
    if still_loads or not (last and run.training):
        return
    # A `train()` at its start, or a scheduler step at its end, runs once in each epoch.
    stepping = {update.optimizer for update in run.of(Update)}
    starts: list[Event] = [switch for switch in run.of(ModeSet) if switch.training]
    ends = [step for step in run.of(ScheduleStep) if step.optimizer in stepping]
    for first, *later in by_place([*starts, *ends]):
        trains_first = first.step == (0 if isinstance(first, ModeSet) else last)
        are_idle = len(later) > 1 and later[0].step == last
        if trains_first and are_idle and _shares_a_loop(first.stack, run.training[-1].stack):
            seen = f"all {last:,} updates fell in the first epoch, and "
            seen += f"{count(len(later), 'more epoch')} made none"
            fetch = fetches[0][0] if fetches else run.training[-1]
            yield Sighting(fetch.stack, seen, related=(first.stack,))
            return


def _shares_a_loop(mark: Stack, training: Stack) -> bool:
    """Whether the epoch marker is in the training loop's function or a caller, not in a helper."""
    return mark[:-1] == training[: len(mark) - 1]
