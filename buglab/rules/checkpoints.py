"""Rules for checkpoints: they hold real copies, loading them works, and resuming loses nothing."""

import itertools
import math
from collections.abc import Iterator

from buglab.analysis.run import Run
from buglab.analysis.wording import figure, line_of, parameters
from buglab.rules.findings import Severity, Sighting, rule
from buglab.rules.resuming import Lost, compare_resumed
from buglab.trace.events import Checkpoint, Restore, ScheduleBuilt, ScheduleStep, StateKind, Update
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.model import Edit
from buglab.trace.sites import Stack

# For each kind of lost state: its name, and what correct code does about it.
_LOST = {
    Lost.WEIGHTS: ("the weights", "loads every trained module, and changes none afterwards"),
    Lost.PRECISION: (
        "the weights' last digits, which hides whatever else is lost",
        "saves the weights for resuming in the precision that they are trained in",
    ),
    Lost.OPTIMIZER: (
        "the optimizer's state",
        "loads the saved optimizer.state_dict() into the optimizer that it then trains with",
    ),
    Lost.SCHEDULE: (
        "the learning-rate schedule",
        "saves and loads scheduler.state_dict() along with the optimizer's",
    ),
    Lost.SCALER: ("the scaler's loss scale", "saves and loads scaler.state_dict()"),
    Lost.GENERATOR: (
        "the state of torch's random generator",
        "saves torch.get_rng_state(), and sets it last, just before the loop",
    ),
    Lost.POSITION: ("the position in the data", "goes on with the batch after the last one used"),
    Lost.DATA: (
        "the position in the data, or a generator other than torch's global one",
        "saves and restores the state of whatever picks the batches",
    ),
    Lost.UNTRAINED: (
        "a buffer or a copy of the model that evaluation uses",
        "saves and loads each buffer, and each copy of the model",
    ),
    Lost.BEST: ("what decides when to save, such as the best score", "restores the best score"),
    Lost.OTHER: (
        "something that the loss or the update depends on",
        "saves and restores each value that the loop carries from one update to the next",
    ),
}
# The run then differs as it would under another seed, and no harm has been measured.
_HARMLESS = {Lost.GENERATOR, Lost.PRECISION}


def _advice(*lost: Lost) -> str:
    return "correct code " + "; it ".join(_LOST[each][1] for each in lost)


def _save_before(run: Run, step: int) -> Stack:
    saves = (each for each in reversed(run.of(Checkpoint)) if each.action == "save")
    return next((save.stack for save in saves if save.step <= step), ())


def _factors(steps: list[ScheduleStep]) -> list[float]:
    """By how much each step multiplies the first group's rate."""
    return [step.after[0] / step.before[0] if step.before[0] else math.inf for step in steps]


def _are_close(old: list[float], new: list[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(old, new, strict=False))


def _starts_again(old: list[ScheduleStep], new: list[ScheduleStep], horizon: int | None) -> bool:
    """Whether the new schedule repeats the old one from its start, and so gives other rates."""
    if horizon is not None:
        return len(old) < horizon  # a finished schedule is followed by a second stage
    before, after = _factors(old), _factors(new)
    # The first step starts from the restored rate. Milestones need not have been reached yet.
    if min(len(old), len(new)) < 2 or not _are_close(before[1:], after[1:]):
        return False
    if not _are_close(before[:1], after[:1]):
        return True
    # It multiplies the restored rate, so a restart after whole periods changes nothing.
    known = max(before, after, key=len)
    period = next(shift for shift in itertools.count(1) if _are_close(known, known[shift:]))
    is_periodic = period < len(known) or _are_close(known[:-1], [1.0] * period)
    return not is_periodic or len(before) % period != 0


@rule(
    "schedule-not-restored",
    severity=Severity.ERROR,
    what="an optimizer is restored, and its schedule starts again",
    why="The optimizer's state holds the current rate, but not the schedule's position. A new "
    "scheduler warms up and decays again from its first step.",
    fix=_advice(Lost.SCHEDULE),
    explains=("schedule-underrun",),
)
def schedule_not_restored(run: Run) -> Iterator[Sighting]:
    schedules = [each for each in run.schedules if each.steps and not each.built.wants]
    for restore in (each for each in run.of(Restore) if each.state is StateKind.OPTIMIZER):
        position = run.position(restore)
        # By kind and length, the steps that the latest such scheduler had made until the restore.
        earlier = {
            (each.built.name, each.built.horizon): steps
            for each in schedules
            if (steps := [step for step in each.steps if run.position(step) < position])
        }
        for new in (each for each in schedules if each.built.optimizer == restore.number):
            built, first = new.built, new.steps[0]
            update = next((u for u in new.updates if run.position(u) > position), None)
            old = earlier.get((built.name, built.horizon))
            if not old or update is None or update.fresh_state or _is_rewound(run, old, update):
                continue
            # One that is restored, given `last_epoch` or wound forward is past its first step.
            is_new = first.position <= 1 and first.step >= update.step
            if is_new and _starts_again(old, new.steps, built.horizon):
                seen = f"the {built.name} had made {len(old):,} steps, and at update "
                seen += f"{update.step:,} a new one began at step 1, taking the rate from "
                seen += f"{figure(first.before[0])} to {figure(first.after[0])}"
                yield Sighting(restore.stack, seen, related=(_save_before(run, restore.step),))


def _is_rewound(run: Run, old: list[ScheduleStep], update: Update) -> bool:
    """Whether a stateless optimizer is back at its first rate, as when training starts over."""
    has_state = any(u.fresh_state and u.optimizer == old[0].optimizer for u in run.of(Update))
    return not has_state and update.lrs == old[0].before


@rule(
    "optimizer-not-restored",
    severity=Severity.ERROR,
    what="a run resumes, and its optimizer starts from empty state",
    why="Momentum and Adam's moments are part of the run. Without them the first updates after "
    "the resume have the wrong size and direction.",
    fix=_advice(Lost.OPTIMIZER),
)
def optimizer_not_restored(run: Run) -> Iterator[Sighting]:
    owners = {built.schedule: built.optimizer for built in run.of(ScheduleBuilt)}
    for restore in run.of(Restore):
        if restore.state is not StateKind.SCHEDULER or restore.number not in owners:
            continue
        update = next((u for u in run.of(Update) if u.optimizer == owners[restore.number]), None)
        steps = run.after(restore, ScheduleStep)
        step = next((each for each in steps if each.schedule == restore.number), None)
        # A warm start restores no schedule, and a rewind restores one that is at its start.
        if update is None or step is None or step.position <= 1 or update.step <= restore.step:
            continue
        if update.fresh_state:
            seen = f"the schedule went on from its step {step.position - 1:,.0f}, and at update "
            seen += f"{update.step:,} its optimizer had no state"
            yield Sighting(restore.stack, seen, related=(_save_before(run, restore.step),))


@rule(
    "resume-loses-state",
    severity=Severity.ERROR,
    what="a run that is stopped and resumed differs from an uninterrupted one",
    why="A checkpoint has to hold all that the next update depends on. Whatever it leaves out "
    "starts over, so the result depends on when the job was interrupted.",
    fix=_advice(Lost.OTHER),
)
def resume_loses_state(run: Run) -> Iterator[Sighting | Attempt]:
    if not isinstance(resumed := run.resumed, tuple):
        yield from filter(None, [resumed])
        return
    found = compare_resumed(run, *resumed)
    if isinstance(found, Obstacle):
        yield Attempt(Experiment.RESUME, found)
        return
    yield Attempt(Experiment.RESUME)
    if found.lost:
        stack = found.loaded_at or found.saved_at
        seen = f"resumed from what {line_of(found.saved_at, stack)} saved after update "
        seen += f"{found.step:,}, it differs from update {found.first_step:,} on; lost: "
        seen += "; ".join(_LOST[lost][0] for lost in found.lost)
        fix = _advice(*found.lost)
        severity = Severity.WARNING if _HARMLESS.issuperset(found.lost) else None
        yield Sighting(stack, seen, fix, related=(found.saved_at,), severity=severity)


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
    fix="a model saves only the layers that it registers: in an nn.ModuleList, not a plain list",
)
def checkpoint_empty(run: Run) -> Iterator[Sighting]:
    saves = [each for each in run.of(Checkpoint) if each.action == "save"]
    if not run.trace.moved or any(save.contents and save.contents[1] for save in saves):
        return
    emptied = {each.step for each in run.trace.weights if each.is_empty}
    if save := next((each for each in saves if each.step in emptied), None):
        trained = parameters(run.trace, run.trace.moved)
        yield Sighting(save.stack, f"{trained} were trained, and no checkpoint holds a tensor")


@rule(
    "checkpoint-not-loaded",
    severity=Severity.ERROR,
    what="weights that a checkpoint holds are not loaded",
    why="With `strict=False`, keys that do not match are skipped in silence. A prefix such as "
    "`module.`, or a dictionary around the weights, makes that all of them.",
    fix="make the checkpoint's keys match the module's; strict=True lists those that do not",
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
    what="loaded weights are initialised again before they are used",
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
