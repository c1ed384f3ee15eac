"""Rules for the loss: its inputs are right, each term has a gradient, and it stays finite."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter

from buglab.analysis.findings import Severity
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run, by_place
from buglab.analysis.wording import count, figure
from buglab.trace.events import Backward, Broadcast, Checkpoint, Loss, Read, Sum, Update

_UNFIT = {
    "probabilities": "its input was probabilities: no value below 0, and each row summing to 1",
    "sigmoid": "its input came straight from a sigmoid",
    "unnormalised": "its input had values above 0, which no log-probability has",
    "swapped": "its target had the graph, and its input none: the arguments are swapped",
    "targets": "its targets lay outside the range from 0 to 1",
    "wrong-axis": "its input was normalised over the batch, and not over the classes",
}
_TAKE_LOG_PROBABILITIES = ("nll_loss", "kl_div")
_CALLS_IN_A_ROW = 3  # as many as the probe inspects after each change


@rule(
    "wrong-loss-input",
    severity=Severity.ERROR,
    what="the loss is given a kind of value that it does not expect",
    why="`cross_entropy` and the losses `with_logits` apply their own softmax or sigmoid, and a "
    "second one flattens the gradient. `nll_loss` and `kl_div` take log-probabilities.",
    fix="give the loss what it expects",
)
def wrong_loss_input(run: Run) -> Iterator[Sighting]:
    for calls in by_place(loss for loss in run.of(Loss) if loss.inspected):
        # One call may look unfit by chance. A mistake that starts late spoils the last few.
        kind = calls[-1].input_kind
        *_, unfit = (list(alike) for _, alike in itertools.groupby(calls, attrgetter("input_kind")))
        first = unfit[0]
        if kind in _UNFIT and len(unfit) >= min(len(calls), _CALLS_IN_A_ROW):
            if not first.consumed and any(
                loss.input_kind for loss in run.of(Loss) if loss.consumed
            ):
                continue  # the same mistake again, seen from the evaluation
            takes_logits = first.function not in _TAKE_LOG_PROBABILITIES
            expected = "raw logits" if takes_logits else "log-probabilities"
            seen = f"{first.function} takes {expected}, and on each of "
            seen += f"{count(len(unfit), 'call')} inspected "
            seen += "" if first is calls[0] else f"from update {first.step + 1:,} on "
            seen += _UNFIT[kind]
            fix = f"pass {expected}" + ("" if takes_logits else " over the class axis")
            if first.input_kind in ("swapped", "targets"):
                fix = "pass the prediction first, and then targets from 0 to 1"
            yield Sighting(first.input_made_at or first.stack, seen, fix, (first.stack,))


@rule(
    "loss-broadcast",
    severity=Severity.WARNING,
    what="predictions and targets broadcast against each other",
    why="A column of N values against a flat vector of N gives N by N differences. Each "
    "prediction is compared with every target, and the model learns their mean.",
    fix="give both the same shape, with squeeze(-1) or unsqueeze(-1)",
)
def loss_broadcast(run: Run) -> Iterator[Sighting]:
    found: list[Loss | Broadcast] = [
        *(loss for loss in run.of(Loss) if loss.input_kind == "broadcast"),
        *(broadcast for broadcast in run.of(Broadcast) if broadcast.consumed),
    ]
    places = by_place(found)
    trained = [events[0] for events in places if any(each.consumed for each in events)]
    # Where training has the mistake, an evaluation shows the same one again.
    again = tuple(events[0].stack for events in places if trained and events[0] not in trained)
    for first in trained or [events[0] for events in places]:
        yield Sighting(first.stack, f"the shapes were {first.shapes}", related=again)


@rule(
    "loss-term-detached",
    severity=Severity.WARNING,
    what="a term of the loss has no gradient",
    why="A term that has been cut from the graph shows in the loss's value, and has no effect on "
    "training.",
    fix="compute the term from tensors that still have their graph",
)
def loss_term_detached(run: Run) -> Iterator[Sighting]:
    for sums in by_place(event for event in run.of(Sum) if event.in_loss and event.constant):
        by_step: dict[int, list[float | None]] = defaultdict(list)
        for event in sums:
            by_step[event.step].append(event.constant)
        # A term that is the same on every step is meant as a constant.
        if len(by_step) < 2 or len(set(map(tuple, by_step.values()))) < len(by_step):
            continue
        first = sums[0]
        cuts = [
            read
            for read in run.of(Read)
            if read.graph and read.direct and read.step == first.step
            if run.position(read) < run.position(first)
        ]
        # A term of the data or of a frozen model never had a graph to lose.
        slopes = [b for b in run.of(Backward) if not b.accumulates and b.step == first.step]
        if not (cuts or slopes or any(event.of_weights for event in sums)):
            continue
        values = ", ".join(figure(constants[0]) for constants in by_step.values())
        seen = f"a value with no graph was added to the loss, and it changed on each step: {values}"
        stack = cuts[0].stack if len(by_place(cuts)) == 1 else first.stack
        yield Sighting(stack, seen, related=(first.stack,))


@rule(
    "loss-not-finite",
    severity=Severity.ERROR,
    what="the loss or the weights turn NaN or infinite, and stay so",
    why="One update with a gradient that is not finite makes the weights NaN. Nothing raises, and "
    "no later step recovers.",
    fix="lower the learning rate, clip the gradients, and look for log(0) or a division by zero",
)
def loss_not_finite(run: Run) -> Iterator[Sighting]:
    broken = []
    for step in reversed(run.steps):
        if step.loss is None or math.isfinite(step.loss):
            break
        broken.append(step)
    if len(broken) >= 2:
        first = broken[-1]
        seen = f"from update {first.number:,} of {run.trace.steps:,} on, at a learning rate of "
        seen += figure(max(first.lrs, default=None))
        yield Sighting(first.backwards[0].stack, seen, related=(first.updates[0].stack,))
    elif (update := _spoiled_the_weights(run)) is not None:
        seen = f"update {update.step:,} of {run.trace.steps:,} was given a gradient of norm "
        seen += f"{figure(update.grad_norm)}, and the run ends with weights that are not finite"
        passes = run.steps[update.step - 1].backwards
        yield Sighting(passes[-1].stack if passes else update.stack, seen, related=(update.stack,))


def _spoiled_the_weights(run: Run) -> Update | None:
    """Find the update after which an optimizer's weights were never finite, nor loaded again."""
    for uses in run.ledger.uses_by_optimizer():
        updates = [use.update for use in uses if not use.update.skipped]
        spoiled = list(itertools.takewhile(_is_spoiled, reversed(updates)))
        # Weights may hold -inf from the start, as the forbidden transitions of a CRF do.
        if not spoiled or (len(spoiled) == len(updates) and math.isfinite(updates[0].grad_norm)):
            continue
        last = spoiled[0]
        if not any(c.params & last.params and c.step >= last.step for c in run.of(Checkpoint)):
            return spoiled[-1]
    return None


def _is_spoiled(update: Update) -> bool:
    """The size comes from a sample of the weights, which may miss those that a NaN has reached."""
    return not math.isfinite(update.size) or (math.isnan(update.grad_norm) and update.size > 0)
