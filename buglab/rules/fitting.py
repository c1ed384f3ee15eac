"""Rules for whether the model can fit. Each needs a proven cause, since the data may be made up."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from buglab.analysis.losses import targets_in
from buglab.analysis.row_sets import batches_fed
from buglab.analysis.run import Run, union
from buglab.analysis.wording import count, figure
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Backward, LoaderPass, Loss, OptimizerBuilt, TargetSample, Update
from buglab.trace.sites import Stack

_GRADIENT_CAUSES = {
    "edited": "edits a value of the graph where autograd does not see it",
    "redrawn": "draws random numbers during the backward pass",
}
_WHY_ALIKE = {
    "axis": (
        "`{}` runs over the outputs of a layer that has only one",
        "use the axis that holds the alternatives; a single logit needs a sigmoid and a threshold",
    ),
    "probabilities": (
        "probabilities are converted to integers, which turns every value below 1 into 0",
        "compare them with a threshold, or take their argmax",
    ),
    "threshold": (
        "the sigmoid before it keeps every value on one side of this threshold",
        "apply one sigmoid to the logits, and compare with 0.5",
    ),
}
_LEAST_UPDATES = 8  # to tell the order of the data from chance
_LEAST_CLASSES = 1.9  # in a shuffled batch; with fewer, a batch of one class is no surprise


@rule(
    "targets-out-of-reach",
    severity=Severity.WARNING,
    what="the output cannot reach its targets",
    why="A sigmoid, a tanh or a ReLU in front of the loss bounds the predictions. No weights can "
    "fit the targets beyond those bounds.",
    fix="remove the last activation, or scale the targets into its range",
)
def targets_out_of_reach(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("targets-out-of-reach"):
        said = {name: figure(number) for name, number in each.numbers.items()}
        seen = f"`{each.names['operator'].lstrip('_')}` keeps the predictions from {said['low']} "
        seen += f"to {said['high']}, and the first targets ran from {said['least']} to "
        seen += f"{said['most']}, so the mean squared error on them cannot fall below "
        seen += said["floor"]
        yield Sighting(each.stack, seen, related=each.related)


@rule(
    "results-all-alike",
    severity=Severity.WARNING,
    what="an operation gives the same result, whatever its input",
    why="A softmax over a single value is 1, and its argmax is 0. A probability that is cast to "
    "an integer is 0. Nothing that was computed before it reaches the loss or the metric.",
    fix="check the axis and the range of its input",
)
def results_all_alike(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("results-all-alike"):
        seen, fix = _WHY_ALIKE[each.names["cause"]]
        yield Sighting(each.stack, seen.format(each.names["operator"].lstrip("_")), fix)


@rule(
    "threshold-on-logits",
    severity=Severity.WARNING,
    what="logits are compared with 0.5, as if they were probabilities",
    why="A logit of 0.5 is a probability of 0.62, so the predictions lean to the negative class.",
    fix="compare the logits with 0, or apply a sigmoid first",
)
def threshold_on_logits(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("threshold-on-logits"):
        seen = "these values come straight from the layer whose output the loss takes as logits"
        yield Sighting(each.stack, seen, related=each.related)


@rule(
    "units-saturated",
    severity=Severity.WARNING,
    what="large inputs saturate the first layer",
    why="Far from zero, a tanh or a sigmoid is flat. It then keeps only the sign of its input, and "
    "passes no gradient to the layer before it.",
    fix="standardise the inputs",
    explains=("initial-loss-too-high",),
)
def units_saturated(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("units-saturated"):
        seen = f"the inputs had a typical size of {figure(each.numbers['size'])}, and "
        seen += f"{each.numbers['share']:.0%} of the first {each.names['operator']}'s outputs were "
        yield Sighting(each.stack, seen + "saturated in the first update", related=each.related)


@rule(
    "initial-loss-too-high",
    severity=Severity.WARNING,
    what="large weights or inputs make a new classifier far worse than a blind guess",
    why="Large random weights, or large inputs, give confident wrong answers and saturate the "
    "activations. Training spends its first updates on undoing that, and may never recover.",
    fix="draw the weights with a deviation near 1 / sqrt(fan_in); nn.Embedding's default of 1 is "
    "too large for a tied output layer",
)
def initial_loss_too_high(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("initial-loss-too-high"):
        said = {name: figure(number) for name, number in each.numbers.items()}
        seen = f"the first loss was {said['first']}, where a blind guess scores {said['blind']}; "
        if each.names.get("cause") == "inputs":
            seen += f"the inputs of {each.names['weights']} had a typical size of {said['gain']}, "
            seen += f"and with that divided out the loss was {said['shrunk']}"
            yield Sighting(each.stack, seen, "standardise the inputs", each.related)
            continue
        seen += f"{each.names['weights']} magnifies its input {said['gain']} times, and in a trial "
        seen += f"with the large weights scaled down the loss was {said['shrunk']}"
        yield Sighting(each.stack, seen, related=each.related)


@rule(
    "units-all-alike",
    severity=Severity.WARNING,
    what="all the units of a layer start alike, and stay alike",
    why="Units with the same weights get the same gradient, so the layer acts as a single unit.",
    fix="initialise the weights at random",
)
def units_all_alike(run: Run) -> Iterator[Sighting]:
    # Zeros that have not moved may only be waiting for a gate to open, or for a warm-up.
    never_taught = _never_taught(run)
    for each in run.evidence_for("units-all-alike"):
        name = each.names["weights"]
        if each.numbers["moved"] or name in never_taught:
            seen = f"the {each.numbers['units']:,.0f} units of {name or 'a layer'} had the same "
            yield Sighting(each.stack, seen + "weights at the start, and after the first updates")


def _never_taught(run: Run) -> set[str]:
    """Names of parameters that backward passes reached, always with a gradient of zero."""
    reached = union(backward.reached for backward in run.of(Backward))
    taught = union(update.with_gradient for update in run.of(Update))
    return {each.example for each in run.trace.cohorts_in(reached & run.ledger.updated & ~taught)}


@rule(
    "gradient-always-zero",
    severity=Severity.WARNING,
    what="a step function stands between some layers and the loss",
    why="`round`, `floor` and `sign` have a slope of zero, so the layers before them never learn.",
    fix="pass the gradient straight through, as in x + (x.round() - x).detach()",
    explains=("update-without-gradient",),
)
def gradient_always_zero(run: Run) -> Iterator[Sighting]:
    evidence, never_taught = run.evidence_for("gradient-always-zero"), _never_taught(run)
    if each := next((e for e in evidence if e.names["weights"] in never_taught), None):
        seen = f"{each.names['weights']} reaches the loss through this `{each.names['operator']}`, "
        seen += f"and its gradient was zero in all {count(run.trace.steps, 'update')}"
        yield Sighting(each.stack, seen)


@rule(
    "loss-term-constant",
    severity=Severity.WARNING,
    what="the weights cannot move a term of the loss",
    why="A model that is compared with itself, or probabilities that are averaged over the axis "
    "on which they sum to 1, give the same number whatever has been learned.",
    fix="look for what cancels: a reference model must be a frozen copy, and a mean must not run "
    "over the softmax's axis",
)
def loss_term_constant(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("loss-term-constant"):
        seen = f"a term with a graph was {figure(each.numbers['value'], 4)} on each of the first "
        seen += "updates, and also in a trial with noise added to every trained weight"
        if not each.numbers["value"]:
            seen += "; it compares two outputs of the same weights on the same input"
        yield Sighting(each.stack, seen)


@rule(
    "custom-backward-wrong",
    severity=Severity.WARNING,
    what="a hand-written backward is not the derivative of its forward",
    why="Autograd takes an `autograd.Function` at its word. Every layer before it gets the wrong "
    "gradient, and the loss often still falls, only more slowly.",
    fix="derive it again, and test it with torch.autograd.gradcheck on float64 inputs",
)
def custom_backward_wrong(run: Run) -> Iterator[Sighting]:
    for found in run.evidence_for("custom-backward-wrong"):
        seen = f"on its first inputs, in float64, the gradient from {found.names['name']}.backward "
        seen += f"was {found.numbers['gap']:.0%} off the slope that finite differences measured"
        yield Sighting(found.stack, seen, related=found.related)


@rule(
    "gradient-not-the-slope",
    severity=Severity.WARNING,
    what="the gradient is not the derivative of the loss that was computed",
    why="Autograd does not see an edit through `.data` or under `no_grad`. A checkpointed block "
    "that draws other random numbers when it is run again is differentiated as another function.",
    fix="compute the value out of place, and let a checkpointed block repeat its random numbers",
)
def gradient_not_the_slope(run: Run) -> Iterator[Sighting | Remark]:
    for found in run.evidence_for("gradient-not-the-slope"):
        seen = f"moving {found.names['layer'] or 'a layer'} along its gradient changed the loss "
        seen += f"{figure(found.numbers['slope'])} times as much as the gradient says"
        if cause := _GRADIENT_CAUSES.get(found.names["cause"]):
            yield Sighting(found.stack, f"{seen}, and this line {cause}", related=found.related)
        else:
            yield Remark(found.stack, f"{seen}; a detach() or a surrogate gradient would do that")


@rule(
    "rate-too-small",
    severity=Severity.WARNING,
    what="the updates are too small for the run to learn anything",
    why="The weights end almost where they began, and the model does not beat a constant guess.",
    fix="raise the learning rate",
)
def rate_too_small(run: Run) -> Iterator[Sighting]:
    for each in run.evidence_for("rate-too-small"):
        said = {name: figure(number) for name, number in each.numbers.items()}
        seen = f"{count(run.trace.steps, 'update')} moved the weights by at most "
        seen += f"{figure(100 * each.numbers['moved'], 2)}%, and left the loss at {said['last']}, "
        seen += (
            f"where a constant guess scores {said['guess']}; in a second run at {said['factor']} "
        )
        seen += f"times the rate it fell to {said['faster']} within {said['updates']} updates"
        built = [optimizer.stack for optimizer in run.of(OptimizerBuilt)]
        yield Sighting((*built, each.stack)[0], seen, related=(each.stack,))


@rule(
    "batches-sorted-by-class",
    severity=Severity.WARNING,
    what="the training data is sorted by class, and is not shuffled",
    why="Each update pulls the model towards the few classes in its batch, and the model ends up "
    "favouring those that come last.",
    fix="shuffle the rows in each epoch, as DataLoader(..., shuffle=True) does",
)
def batches_sorted_by_class(run: Run) -> Iterator[Sighting]:
    fed = {batch.forward.step: batch for batch in batches_fed(run) if batch.forward.consumed}
    # Loaders are judged apart: tasks and clients have classes of their own on purpose.
    labels: dict[tuple[Stack, int | None], dict[int, list[float]]] = defaultdict(dict)
    for sample in run.of(TargetSample):
        batch = fed.get(sample.step)
        if batch and sample.shape in ((batch.forward.rows,), (batch.forward.rows, 1)):
            steps = labels[sample.stack, batch.source.loader if batch.source else None]
            steps.setdefault(sample.step, []).extend(targets_in(sample)[:, 0])
    for (stack, loader), steps in labels.items():
        batches = [each for each in steps.values() if each]
        if len(batches) < _LEAST_UPDATES or not (seen := _too_few_classes(batches)):
            continue
        # A sampler may pick a few classes for each batch, and then picks others in the next epoch.
        passes = [each for each in run.of(LoaderPass) if each.loader == loader]
        if _repeats(run, stack) or _ascends(batches, len(passes)):
            yield Sighting((passes and passes[0].built_at) or stack, seen, related=(stack,))
            return


def _too_few_classes(batches: list[list[float]]) -> str:
    """Say so if the batches have less than half the variety that shuffled rows would have."""
    classes, counts = np.unique(np.concatenate(batches), return_counts=True)
    absent = 1 - counts / counts.sum()
    expected = fmean((1 - absent ** len(each)).sum() for each in batches)
    found = fmean(len(set(each)) for each in batches)
    if (classes % 1).any() or expected < _LEAST_CLASSES or 2 * (found - 1) >= expected - 1:
        return ""
    seen = f"an update saw {figure(found, 2)} of the {len(classes):,} classes on average, "
    return seen + f"where shuffled rows would give it {figure(expected, 2)}"


def _repeats(run: Run, stack: Stack) -> bool:
    """Whether every epoch has the same labels in the same order."""
    order = [each.targets for each in run.of(Loss) if each.stack is stack and each.consumed]
    periods = (n for n in range(2, len(order) // 2 + 1) if order[n] == order[0])
    return any(order) and any(order[n:] == order[:-n] for n in periods)


def _ascends(batches: list[list[float]], passes: int) -> bool:
    """Whether the labels only fall where a pass over the loader begins again."""
    labels = np.concatenate(batches)
    after_falls = labels[1:][np.diff(labels) < 0]
    return len(after_falls) < passes and bool((after_falls == labels[0]).all())
