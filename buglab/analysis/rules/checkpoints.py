"""Rules for checkpoints: a snapshot is a real copy, and loading one restores weights."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.wording import line_of, parameters
from buglab.trace.events import Checkpoint
from buglab.trace.model import Edit


@rule(
    "checkpoint-aliased",
    severity=Severity.ERROR,
    what="a kept copy of the weights is a view of the live ones",
    why="`state_dict()` and `detach()` copy nothing, nor does `copy.copy`, nor `.cpu()` on a CPU. "
    "The tensors go on changing as training goes on.",
    fix="keep copy.deepcopy(model.state_dict()), or clone() each tensor",
    explains=("evaluation-changes-weights",),
)
def checkpoint_aliased(run: Run) -> Iterator[Sighting]:
    for use in run.of(Checkpoint):
        # Views that are taken once before training, and saved again and again, are meant to follow.
        if use.aliased_step is None or (use.action == "save" and use.aliased_step == 0):
            continue
        verb = "saved" if use.action == "save" else "loaded"
        seen = f"taken after update {use.aliased_step:,}, it held "
        is_later = use.step > use.aliased_step
        seen += (
            f"the weights of update {use.step:,}" if is_later else "weights that were loaded since"
        )
        seen += f" when {line_of(use.stack, use.aliased_at)} {verb} it"
        yield Sighting(use.aliased_at or use.stack, seen, related=(use.stack,))


@rule(
    "checkpoint-empty",
    severity=Severity.ERROR,
    what="the saved state_dict holds none of the trained weights",
    why="`state_dict()` lists registered layers only. Layers in a plain list or dictionary can be "
    "called and trained, and are left out of it.",
    fix="register the layers with their model: nn.ModuleList, not a plain list",
)
def checkpoint_empty(run: Run) -> Iterator[Sighting]:
    saves = [each for each in run.of(Checkpoint) if each.action == "save"]
    if not run.trace.moved or any(save.contents and save.contents[1] for save in saves):
        return
    emptied = {look.step for look in run.trace.weights if look.is_empty}
    if save := next((each for each in saves if each.step in emptied), None):
        trained = parameters(run.trace, run.trace.moved)
        yield Sighting(save.stack, f"{trained} were trained, and no checkpoint holds a tensor")


@rule(
    "checkpoint-not-loaded",
    severity=Severity.ERROR,
    what="weights that a checkpoint holds are not loaded",
    why="With `strict=False`, keys that do not match are skipped in silence. A prefix such as "
    "`module.`, or a dictionary around the weights, makes that all of them.",
    fix="load with strict=True, or look at the missing_keys that the call returns",
)
def checkpoint_not_loaded(run: Run) -> Iterator[Sighting]:
    # A script may try one spelling of the keys, and then another.
    loaded = {(use.step, use.params) for use in run.of(Checkpoint) if use.missing < use.entries}
    whole = {(use.step, use.params) for use in run.of(Checkpoint) if not use.missing}
    for load in run.of(Checkpoint):
        if load.contents and load.entries and (load.step, load.params) not in loaded:
            yield Sighting(load.stack, f"none of the module's {load.entries:,} entries was found")
        elif load.misnamed and (load.step, load.params) not in whole:
            seen = f"{load.missing:,} of the module's {load.entries:,} entries were not found, "
            seen += f"such as {load.misnamed[0]}, which the checkpoint calls {load.misnamed[1]}"
            yield Sighting(load.stack, seen, severity=Severity.WARNING)


@rule(
    "checkpoint-overwritten",
    severity=Severity.WARNING,
    what="loaded weights are initialised anew before they are used",
    why="An initialiser that runs after the load reaches the loaded layers too, so the run starts "
    "from random weights.",
    fix="initialise first and load afterwards, or initialise only the new layers",
)
def checkpoint_overwritten(run: Run) -> Iterator[Sighting]:
    for edit in run.trace.state_edits:
        if edit.edit is Edit.LOAD_OVERWRITTEN:
            seen = "when the model first ran, its weights were unrelated to those that "
            seen += f"{line_of(edit.cause, edit.stack or edit.cause)} had loaded"
            # The line that calls `apply`, rather than the initialiser that it is given.
            shared = sum(a == b for a, b in zip(edit.stack, edit.cause, strict=False))
            yield Sighting(edit.stack[: shared + 1] or edit.cause, seen, related=(edit.cause,))
