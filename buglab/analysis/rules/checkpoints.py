"""Rules for checkpoints: a snapshot is a real copy, and loading one restores weights."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.wording import line_of
from buglab.trace.events import Checkpoint


@rule(
    "checkpoint-aliased",
    severity=Severity.ERROR,
    what="a kept copy of the weights is a view of the live ones",
    why="`state_dict()` and `detach()` copy nothing, nor does `copy.copy`, nor `.cpu()` on a CPU. "
    "The tensors go on changing as training goes on.",
    fix="keep copy.deepcopy(model.state_dict()), or clone() each tensor",
)
def checkpoint_aliased(run: Run) -> Iterator[Sighting]:
    for use in run.of(Checkpoint):
        # Views that are taken once before training, and saved again and again, are meant to follow.
        if use.aliased_step is None or (use.action == "save" and use.aliased_step == 0):
            continue
        verb = "saved" if use.action == "save" else "loaded"
        seen = f"taken after update {use.aliased_step:,}, it held the weights of update "
        seen += f"{use.step:,} when {line_of(use.stack, use.aliased_at)} {verb} it"
        yield Sighting(use.aliased_at or use.stack, seen, related=(use.stack,))


@rule(
    "checkpoint-not-loaded",
    severity=Severity.ERROR,
    what="loading a checkpoint changes nothing",
    why="With `strict=False`, keys that do not match are skipped in silence. A prefix such as "
    "`module.`, or a dictionary around the weights, makes that all of them.",
    fix="load with strict=True, or look at the missing_keys that the call returns",
)
def checkpoint_not_loaded(run: Run) -> Iterator[Sighting]:
    # A script may try one spelling of the keys, and then another.
    loaded = {(use.step, use.params) for use in run.of(Checkpoint) if use.missing < use.entries}
    for load in run.of(Checkpoint):
        if load.contents and load.entries and (load.step, load.params) not in loaded:
            yield Sighting(load.stack, f"none of the module's {load.entries:,} entries was found")
