"""Rules for the weights that a run keeps as its best."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from buglab.analysis.evaluations import Evaluation
from buglab.analysis.printed_lines import lines_of
from buglab.analysis.row_sets import STANDARD_ERRORS
from buglab.analysis.run import Run
from buglab.analysis.wording import count, figure
from buglab.rules.findings import Remark, Severity, Sighting, rule
from buglab.trace.events import Checkpoint, Forward, Read
from buglab.trace.model import Moment, Weights

_LEAST_EVALUATIONS = 3  # of two, the first is as often kept for a comparison


@dataclass
class _Measure:
    """A score whose direction is known, for each evaluation from one call site."""

    name: str
    sign: int  # 1 where lower is better
    scores: dict[int, float] = field(default_factory=dict)  # by step
    # The numbers by which a script may hold the kept weights' score.
    forms: tuple[float, ...] = ()
    chance: float = math.inf  # the largest gap that the choice of rows could explain

    @property
    def best(self) -> int:
        return min(self.scores, key=lambda step: self.sign * self.scores[step])

    def gap(self, step: int) -> float:
        return abs(self.scores[step] - self.scores[self.best])

    def is_worst(self, step: int) -> bool:
        return self.gap(step) == max(map(self.gap, self.scores)) > 0

    def is_each_record(self, steps: set[int]) -> bool:
        """Whether these are the steps that were the worst so far, with or without ties."""
        gaps = {step: self.gap(step) for step in self.scores}
        so_far = dict(zip(gaps, itertools.accumulate([-1, *gaps.values()], max), strict=False))
        strictly = {step for step in gaps if gaps[step] > so_far[step]}
        return strictly <= steps <= {step for step in gaps if gaps[step] >= so_far[step]}

    def shortfall(self, step: int) -> str:
        ours, best = figure(self.scores[step]), figure(self.scores[self.best])
        seen = f"the weights of update {step:,}, whose validation {self.name} was {ours}; "
        return seen + f"update {self.best:,} had {best}"

    def decided(self, kept: Weights) -> bool:
        pairs = itertools.product(self.forms, kept.deciding)
        return any(math.isclose(form, number, rel_tol=1e-4) for form, number in pairs)


@rule(
    "best-checkpoint-is-worst",
    severity=Severity.ERROR,
    what="the checkpoint that is kept is the one that did worst in validation",
    why="For a loss, lower is better, and for an accuracy higher. A comparison that was written "
    "for the other keeps the worst weights.",
    fix="keep the weights with the lowest loss, or the highest accuracy",
)
def best_checkpoint_is_worst(run: Run) -> Iterator[Sighting | Remark]:
    used, chosen = _ends_with(run), _chosen_by_comparison(run)
    if sighting := (used and _if_worst(run, *used)) or (chosen and _if_worst(run, None, chosen)):
        yield sighting


@rule(
    "best-score-never-updated",
    severity=Severity.WARNING,
    what="the score to beat never changes, so the checkpoint that is kept is not the best",
    why="Every score beats the infinity or the zero that the best one starts from. Unless that is "
    "replaced, each evaluation overwrites the checkpoint. If it starts at the wrong end, no score "
    "beats it, and the initial weights are kept.",
    fix="store the new score as the best one when the weights are kept",
)
def best_score_never_updated(run: Run) -> Iterator[Sighting]:
    yield from _ends_untrained(run)
    # Report only a best score that stays at 0 or infinity. Any other may be a fixed threshold.
    if not ((used := _ends_with(run)) and used[1].bar_is_open):
        return
    kept, snapshots = used[1], run.trace.weights
    copies = [each for each in snapshots if each.stack is kept.stack and each.deciding]
    loads = (each for each in snapshots if each.moment is Moment.LOADED and each.step >= kept.step)
    load = next((each for each in loads if each.sketch == kept.sketch), None)
    if load and len(copies) >= _LEAST_EVALUATIONS and all(each.bar_is_open for each in copies):
        measures = _measures(run, kept, {each.step for each in copies})
        if measure := next((m for m in measures if m.decided(kept) and m.gap(kept.step)), None):
            seen = f"it stayed at its start for all {len(copies):,} copies, and the run ends with "
            yield Sighting(kept.stack, seen + measure.shortfall(kept.step), related=(load.stack,))


def _ends_untrained(run: Run) -> Iterator[Sighting]:
    """Find a run that ends by restoring its initial weights, although it never scored them."""
    snapshots, last = run.trace.weights, run.trace.steps
    steps = {evaluation.step for evaluation in run.evaluations if evaluation.read}
    if not (run.ran_in_full and run.trace.moved) or 0 in steps or len(steps) < 2:
        return
    load = next((each for each in reversed(snapshots) if each.moment is Moment.LOADED), None)
    if load is None or load.step < last or not load.sketch:
        return
    copies = [each for each in snapshots if each.moment is Moment.COPIED]
    kept = next((each for each in copies if each.sketch == load.sketch), None)
    # Where trained weights are kept or tested too, the initial ones are a baseline.
    if kept is None or any(each.step and each.sketch != load.sketch for each in copies):
        return
    is_used = snapshots[-1] is not load and snapshots[-1].sketch == load.sketch
    if not kept.step and is_used and _runs_alone(run, kept):
        seen = f"none of {len(steps):,} validations led to a copy of the weights, and the run ends "
        seen += f"with those from before its {count(last, 'update')}"
        fix = "start the best score at the worst value: -inf where higher is better, else inf"
        yield Sighting(load.stack, seen, fix, (kept.stack,), severity=Severity.ERROR)


def _if_worst(run: Run, final: Weights | None, kept: Weights) -> Sighting | Remark | None:
    copied = {each.step for each in run.trace.weights if each.stack is kept.stack}
    measures = _measures(run, kept, copied)
    for measure in (each for each in measures if each.is_worst(kept.step)):
        steps = set(measure.scores)
        if copied != steps and measure.is_each_record(copied) and kept.step == max(copied):
            blamed = kept
        elif final and copied >= steps and kept.step < max(steps) and _runs_alone(run, kept):
            loads = (each for each in run.trace.weights if each.sketch == kept.sketch)
            blamed = next(each for each in loads if each.step == final.step)  # picked from all
        else:
            continue
        if measure.decided(kept) or (final and _no_score_favours(run, kept, measures)):
            seen = f"the run {'ends with' if final else 'keeps'} the worst of {len(steps):,}, "
            seen += measure.shortfall(kept.step)
            related = (kept.stack, kept.stack[:-1], final.stack if final else ())
            found = Sighting(blamed.stack, seen, related=related)
            return found.only_noted_if(blamed is not kept and _is_only_inspected(run, kept, blamed))
    return None


def _is_only_inspected(run: Run, kept: Weights, load: Weights) -> bool:
    """Whether the loaded weights are not saved, and only run again on the validation data."""
    validated = {forward.inputs for forward in _validations(run, kept)[kept.step].forwards}
    later = run.trace.events[load.position :]
    is_saved = any(isinstance(each, Checkpoint) and each.action == "save" for each in later)
    inputs = {each.inputs for each in later if isinstance(each, Forward)}
    return not is_saved and bool(inputs) and inputs <= validated


def _ends_with(run: Run) -> tuple[Weights, Weights] | None:
    """The last use of any weights, and the copy that they came from, if training had ended."""
    snapshots = run.trace.weights
    final = next((each for each in reversed(snapshots) if each.moment is not Moment.COPIED), None)
    if final is None or not final.sketch or final.step < run.trace.steps or not run.ran_in_full:
        return None
    copies = (each for each in snapshots if each.moment is Moment.COPIED)
    kept = next((each for each in copies if each.sketch == final.sketch), None)
    if kept is None or not kept.step or _is_compared(run, final):
        return None
    return final, kept


def _chosen_by_comparison(run: Run) -> Weights | None:
    """The last copy that a comparison led to. With two such lines, one may keep the worst."""
    chosen = {each.stack[-1:]: each for each in run.trace.weights if each.deciding}
    return next(iter(chosen.values())) if len(chosen) == 1 else None


def _runs_alone(run: Run, kept: Weights) -> bool:
    """Whether no other weights are loaded or tested after training, as to compare the two."""
    uses = [each for each in run.trace.weights if each.moment is not Moment.COPIED]
    in_training = {id(each.stack) for each in uses if each.step < run.trace.steps}
    return all(each.sketch == kept.sketch for each in uses if id(each.stack) not in in_training)


def _no_score_favours(run: Run, kept: Weights, measures: list[_Measure]) -> bool:
    """Whether no other score, seen or not, can have made the choice."""
    if any(not each.gap(kept.step) for each in measures):
        return False
    is_unanimous = len(measures) > 1 and all(each.is_worst(kept.step) for each in measures)
    is_clear = any(each.gap(kept.step) > each.chance for each in measures)
    return is_unanimous or is_clear or _is_the_measure(run, kept)


def _is_compared(run: Run, final: Weights) -> bool:
    """Whether the last weights go through the same test, as when early ones are a baseline."""
    return any(
        each.moment is final.moment is Moment.CALLED
        and each.step == final.step
        and each.stack is final.stack
        and each.sketch != final.sketch
        for each in run.trace.weights
    )


def _validations(run: Run, kept: Weights) -> dict[int, Evaluation]:
    """By step, the last evaluation before the copy, and the others from its call site."""
    own = [each for each in run.evaluations if each.step == kept.step]
    before = [each for each in own if run.position(each.forwards[0]) < kept.position]
    scored = [each for each in before if each.loss is not None]
    sites = [each.forwards[0].stack for each in scored[-1:] or before[-1:] or own[:1]]
    alike = (each for each in reversed(run.evaluations) if each.forwards[0].stack in sites)
    return dict(sorted({each.step: each for each in alike}.items()))


def _measures(run: Run, kept: Weights, copied: set[int]) -> list[_Measure]:
    loss, accuracy = _Measure("loss", 1), _Measure("accuracy", -1)
    validations = _validations(run, kept)
    if 0 not in copied:  # an evaluation of the untrained model
        validations.pop(0, None)
    for step, evaluation in validations.items():
        if evaluation.loss is not None:
            loss.scores[step] = evaluation.loss
            batches = [each.value or 0.0 for each in evaluation.losses]
            if step == kept.step:
                root = math.sqrt(abs(evaluation.loss))
                loss.forms = evaluation.loss, statistics.fmean(batches), sum(batches), root
        if (share := evaluation.accuracy) is not None:
            accuracy.scores[step] = share
            if step == kept.step:
                accuracy.forms = share, 100 * share, 1 - share, 100 * (1 - share)
                # A share's variance is at most 1 / 4n, and a gap has two.
                accuracy.chance = STANDARD_ERRORS * math.sqrt(0.5 / evaluation.compared)
    return [
        each
        for each in (loss, accuracy)
        if kept.step in each.scores and len(each.scores) == len(validations) >= _LEAST_EVALUATIONS
        if all(map(math.isfinite, each.scores.values()))
    ]


def _is_the_measure(run: Run, kept: Weights) -> bool:
    """Whether no other measure, such as an accuracy that peaks at once, made the choice."""
    start = run.position(_validations(run, kept)[kept.step].forwards[0])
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
