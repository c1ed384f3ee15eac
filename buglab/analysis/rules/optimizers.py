"""Rules for optimizers: each one steps, holds each parameter once, and keeps its state."""

from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.rules.not_reached import may_come_later
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.rules.validation import folds_share_a_model
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count, parameters
from buglab.trace.events import Backward, Checkpoint, OptimizerBuilt, Params, Update


@rule(
    "optimizer-never-stepped",
    severity=Severity.ERROR,
    what="an optimizer's parameters get gradients, and it never steps",
    why="Only `step` changes the weights. Without it, that part of the model stays as it began.",
    fix="call this optimizer's step() after the backward pass",
    explains=("gradient-reused", "gradient-wiped", "schedule-never-stepped"),
)
def optimizer_never_stepped(run: Run) -> Iterator[Sighting]:
    if may_come_later(run):
        return
    idle = run.given_gradients & ~run.ledger.updated & ~run.trace.moved
    for built in run.of(OptimizerBuilt):
        if params := built.params & idle:
            idle &= ~params
            passes = [backward for backward in run.of(Backward) if backward.reached & params]
            yield Sighting(
                built.stack,
                f"{parameters(run.trace, params)} got gradients from "
                f"{count(len(passes), 'backward pass', 'backward passes')}, and no update",
                related=(passes[0].stack,),
            )


@rule(
    "optimizer-state-reset",
    severity=Severity.ERROR,
    what="the optimizer's state is thrown away again and again",
    why="A new optimizer starts with no momentum and no step count. Adam then takes steps of "
    "full size in every direction, as it does at the very start of training.",
    fix="correct code keeps one optimizer for as long as it trains one model, and changes the rate "
    "through param_groups; a new fold or trial gets a new model too",
    explains=("schedule-detached", "schedule-never-stepped"),
)
def optimizer_state_reset(run: Run) -> Iterator[Sighting]:
    built = {event.optimizer: event for event in reversed(run.of(OptimizerBuilt))}
    trained: set[Params] = set()
    resets: list[Update] = []
    for event in run.trace.events:
        if isinstance(event, Checkpoint) and event.params:
            trained = {params for params in trained if not params & event.params}  # a new start
        elif isinstance(event, Update) and event.fresh_state:
            if event.with_gradient in trained and not event.rewound:
                resets.append(event)
            trained.add(event.with_gradient)
    causes = [built.get(reset.optimizer or 0, reset) for reset in resets]
    for same_place in by_place(causes):
        # One reset is a second stage of training. Folds need new optimizers, and new models too.
        if len(same_place) >= 2 and not folds_share_a_model(run):
            first = resets[causes.index(same_place[0])]
            yield Sighting(
                same_place[0].stack,
                f"the same parameters started from empty optimizer state "
                f"{len(same_place) + 1} times, the second time at update {first.step:,}",
                related=(first.stack,),
            )


@rule(
    "parameter-listed-twice",
    severity=Severity.ERROR,
    what="an optimizer holds a parameter more than once",
    why="Each entry is updated, so a shared or tied weight in two joined lists moves twice on "
    "every step.",
    fix="take the parameters from one module that holds them all, or drop the repeats",
)
def parameter_listed_twice(run: Run) -> Iterator[Sighting]:
    for built in run.of(OptimizerBuilt):
        if built.duplicates and built.params & run.ledger.updated:
            seen = f"{count(built.duplicates, 'entry', 'entries')} of the {built.name} repeated "
            seen += f"one of its {parameters(run.trace, built.params)}"
            yield Sighting(built.stack, seen, params=built.params)
