"""The rule that the weights which a run keeps as its best are not its worst."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from buglab.analysis.findings import Severity
from buglab.analysis.printed_lines import lines_of
from buglab.analysis.rules.rule import Sighting, rule
from buglab.analysis.run import Run
from buglab.analysis.wording import figure
from buglab.trace.events import Read
from buglab.trace.model_state import Moment, Weights

_LEAST_EVALUATIONS = 3  # of two, the first is as often kept for a comparison


@rule(
    "best-checkpoint-is-worst",
    severity=Severity.ERROR,
    what="the checkpoint that is kept is the one with the highest validation loss",
    why="For a loss, lower is better. A comparison that was written for an accuracy keeps the "
    "worst weights, and the run then ends with those.",
    fix="keep the weights when the loss is lower than the best so far, starting from infinity",
)
def best_checkpoint_is_worst(run: Run) -> Iterator[Sighting]:
    looks = run.trace.weights
    final = next((look for look in reversed(looks) if look.moment is not Moment.COPIED), None)
    if final is None or not final.sketch or final.step < run.trace.steps or not run.ran_to_its_end:
        return
    # What was loaded before the last update was a start for more training.
    copies = (look for look in looks if look.moment is Moment.COPIED)
    kept = next((look for look in copies if look.sketch == final.sketch), None)
    if kept is None or not kept.step or _is_compared(run, final):
        return
    losses = _validation_losses(run, kept)
    if len(losses) < _LEAST_EVALUATIONS or losses[kept.step] <= min(losses.values()):
        return
    highest = itertools.accumulate(losses.values(), max, initial=-float("inf"))
    records = {
        step for (step, loss), top in zip(losses.items(), highest, strict=False) if loss > top
    }
    copied = {look.step for look in looks if look.stack is kept.stack}
    if (
        copied == records != set(losses)
        and kept.step == max(records)
        and _is_the_measure(run, kept)
    ):
        best = min(losses, key=losses.__getitem__)
        seen = f"the run ends with the weights of update {kept.step:,}, whose validation loss of "
        seen += f"{figure(losses[kept.step])} is the highest of {len(losses):,}; update {best:,} "
        seen += f"had {figure(losses[best])}"
        yield Sighting(kept.stack, seen, related=(kept.stack[:-1], final.stack))


def _is_compared(run: Run, final: Weights) -> bool:
    """Whether the last weights go through the same test, as when early ones are a baseline."""
    return any(
        look.moment is final.moment is Moment.CALLED
        and look.step == final.step
        and look.stack is final.stack
        and look.sketch != final.sketch
        for look in run.trace.weights
    )


def _validation_losses(run: Run, kept: Weights) -> dict[int, float]:
    """By step, the losses of the last evaluation before the copy, and of others from its place."""
    scored = [each for each in run.evaluations if each.loss is not None]
    before = [
        each
        for each in scored
        if each.step == kept.step and run.position(each.forwards[0]) < kept.position
    ]
    losses: dict[int, float] = {}
    for each in scored if before else ():
        if each.forwards[0].stack is before[-1].forwards[0].stack and each.loss is not None:
            losses.setdefault(each.step, each.loss)
    return losses


def _is_the_measure(run: Run, kept: Weights) -> bool:
    """Whether no other measure, such as an accuracy that peaks at once, made the choice."""
    start = max(
        position
        for evaluation in run.evaluations
        if (position := run.position(evaluation.forwards[0])) < kept.position
    )
    events = run.trace.events[start : kept.position]
    reads = {id(e.stack): e.count for e in events if isinstance(e, Read) and e.method != "detach"}
    if list(reads.values()) == [1]:
        return True
    # Then a printed score has to show it too, by rising above its value for the kept weights.
    series: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for template, by_step in lines_of(run).items():
        for step, lines in by_step.items():
            for column, number in enumerate(lines[0].numbers):
                if "." in number:
                    series[template, column][step] = float(number)
    printed = [values for values in series.values() if kept.step in values and len(values) > 1]
    at_its_peak = [values for values in printed if values[kept.step] == max(values.values())]
    has_tie = any(
        list(v.values()).count(v[kept.step]) > 1 < len({*v.values()}) for v in at_its_peak
    )
    is_perfect = any({*values.values()} in ({1.0}, {100.0}) for values in printed)
    is_first = all(kept.step == min(values) for values in printed)
    return is_first and len(at_its_peak) < len(printed) and not (has_tie or is_perfect)
