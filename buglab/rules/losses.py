"""Rules for the loss: its inputs are right, each term has a gradient, and it stays finite."""

import itertools
from collections.abc import Iterator
from operator import attrgetter

from buglab.analysis.losses import (
    broken_steps,
    detached_source,
    terms_of,
    update_that_broke_weights,
)
from buglab.analysis.run import Run, by_call_site
from buglab.analysis.wording import count, figure
from buglab.rules.findings import Severity, Sighting, rule
from buglab.trace.events import Broadcast, Loss, Read, Sum
from buglab.trace.experiments import lines_of

_WRONG_INPUTS = {
    "probabilities": "its input was probabilities: no value below 0, and each row summing to 1",
    "sigmoid": "its input came straight from a sigmoid",
    "unnormalised": "its input had values above 0, which no log-probability has",
    "swapped": "its target had the graph, and its input none: the arguments are swapped",
    "targets": "its targets lay outside the range from 0 to 1",
    "wrong-axis": "its input was normalised over the batch, and not over the classes",
}
_OTHER_FIXES = {"swapped": "pass the prediction first", "targets": "pass targets from 0 to 1"}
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
    for calls in by_call_site(loss for loss in run.of(Loss) if loss.inspected):
        # One call may look wrong by chance. A mistake that starts late shows in the last few.
        kind = calls[-1].input_kind
        *_, wrong = (list(alike) for _, alike in itertools.groupby(calls, attrgetter("input_kind")))
        first = wrong[0]
        if kind in _WRONG_INPUTS and len(wrong) >= min(len(calls), _CALLS_IN_A_ROW):
            if not first.consumed and any(e.input_kind for e in run.of(Loss) if e.consumed):
                continue  # the same mistake again, seen from the evaluation
            takes_logits = first.function not in _TAKE_LOG_PROBABILITIES
            expected = "raw logits" if takes_logits else "log-probabilities"
            seen = f"{first.function} takes {expected}, and on each of "
            seen += f"{count(len(wrong), 'call')} inspected "
            seen += "" if first is calls[0] else f"from update {first.step + 1:,} on "
            seen += _WRONG_INPUTS[kind]
            fix = f"pass {expected}" + ("" if takes_logits else " over the class axis")
            fix = _OTHER_FIXES.get(kind, fix)
            yield Sighting(first.input_made_at or first.stack, seen, fix, (first.stack,))
    for each in run.evidence_for("wrong-loss-input"):
        if "log_sum" in each.numbers:
            seen = "ctc_loss takes log-probabilities, and the logarithm of a frame's summed "
            seen += f"probabilities was {figure(each.numbers['log_sum'])} on average, not 0"
            yield Sighting(each.stack, seen, "apply log_softmax over the class axis first")
        else:
            seen = "the loss takes raw logits, and they came straight from a ReLU: no score can be "
            seen += "negative, and one that is cut off at 0 gets no gradient"
            yield Sighting(
                each.stack, seen, "remove the ReLU", each.related, severity=Severity.WARNING
            )


@rule(
    "loss-broadcast",
    severity=Severity.WARNING,
    what="predictions and targets broadcast against each other",
    why="A column of N values against a flat vector of N gives N by N differences. Each "
    "prediction is compared with every target, so a loss teaches the model their mean, and a "
    "metric is no better than chance.",
    fix="give both the same shape, with squeeze(-1) or unsqueeze(-1)",
)
def loss_broadcast(run: Run) -> Iterator[Sighting]:
    # For each: where it is, its shapes, and whether training depends on it.
    tables = run.evidence_for("loss-broadcast")
    found = [(each.stack, each.names["shapes"], each.names["in"] == "loss") for each in tables]
    explained = {lines_of(each.related[0]) for each in tables}
    calls = (each for each in run.of(Loss) if each.input_kind == "broadcast")
    found += [(e.stack, e.shapes, e.consumed) for e in calls if lines_of(e.stack) not in explained]
    found += [(each.stack, each.shapes, True) for each in run.of(Broadcast) if each.consumed]
    trained = [each for each in found if each[2]]
    # Where training has the mistake, an evaluation shows the same one again.
    again = tuple(stack for stack, _, in_loss in found if trained and not in_loss)
    for stack, shapes, _ in {lines_of(e[0]): e for e in reversed(trained or found)}.values():
        yield Sighting(stack, f"the shapes were {shapes}", related=again)


@rule(
    "loss-term-detached",
    severity=Severity.WARNING,
    what="a term of the loss has no gradient",
    why="A term that has been cut from the graph shows in the loss's value, and has no effect on "
    "training.",
    fix="compute the term from tensors that still have their graph",
)
def loss_term_detached(run: Run) -> Iterator[Sighting]:
    for term in terms_of(run).values():
        first, cut = term[0], detached_source(run, term)
        if cut is None and not first.of_weights:
            continue
        values = ", ".join(figure(each.constant) for each in term)
        seen = f"a value with no graph was added to the loss: {values} on the first steps; "
        if cut is None:
            seen += "in a second run it changed when the trained weights were nudged"
        else:
            seen += f"each was the same multiple of what `{cut.method}` had taken from a graph"
        cut = cut or _only_cut_before(run, first)
        yield Sighting((cut or first).stack, seen, related=(first.stack,))


def _only_cut_before(run: Run, addition: Sum) -> Read | None:
    """The call that detached a value earlier in that step, if only one call site did."""
    reads = (read for read in run.before(addition, Read) if read.graph and read.direct)
    sites = by_call_site(read for read in reads if read.step == addition.step)
    return sites[0][0] if len(sites) == 1 else None


@rule(
    "loss-not-finite",
    severity=Severity.ERROR,
    what="the loss or the weights turn NaN or infinite, and stay so",
    why="One update with a gradient that is not finite makes the weights NaN. Nothing raises, and "
    "no later step recovers.",
    fix="the usual causes are too high a rate, exploding gradients, log(0) and division by zero",
)
def loss_not_finite(run: Run) -> Iterator[Sighting]:
    if broken := broken_steps(run):
        first = broken[0]
        seen = f"from update {first.number:,} of {run.trace.steps:,} on, at a learning rate of "
        seen += figure(max(first.lrs, default=None))
        shown, related = first.backwards[0].stack, first.updates[0].stack
    elif (update := update_that_broke_weights(run)) is not None:
        seen = f"update {update.step:,} of {run.trace.steps:,} was given a gradient of norm "
        seen += f"{figure(update.grad_norm)}, and the run ends with weights that are not finite"
        passes = run.steps[update.step - 1].backwards
        shown, related = passes[-1].stack if passes else update.stack, update.stack
    else:
        return
    if origin := run.trace.not_finite_at:
        seen += "; in a second run, the first such value or gradient came from this line"
        fix = "keep this operation away from log(0), sqrt(0), a division by zero or an overflow"
        yield Sighting(origin, seen, fix, (origin[:-1], shown))
    else:
        yield Sighting(shown, seen, related=(related,))
