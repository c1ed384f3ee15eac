"""The evidence on the lab's page: a section for each mutant, with a panel for each trial."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from buglab.analysis.wording import count, figure, size_in_bytes
from buglab.comparison import Cause
from buglab.lab.claims.cases import Case
from buglab.lab.claims.core import LARGE_MEMORY, curve
from buglab.lab.claims.judging import Evidence, Judgement
from buglab.lab.measures import TRAINING
from buglab.lab.results import Effect, Fit, Measures, Moment, Row, Series
from buglab.lab.sentences import share_apart
from buglab.report.charts import CURVES, MEMORY_CURVES, Chart, Charts
from buglab.report.patches import patch_lines
from buglab.report.wording import final_loss

_OF_TRAINING = (
    "The large chart shows the memory held at each update, counted from the first. "
    "Both runs rise a little at the start, as torch allocates what it needs once."
)
_OF_EVALUATION = (
    "The large chart shows the memory in use before one evaluation, and then its peak in each "
    "forward pass. A short last batch needs less."
)
_whole = "{:,}".format
_precise = functools.partial(figure, digits=4)
_LINES: tuple[tuple[str, str, Callable[[Any], str]], ...] = (
    ("steps", "Updates", _whole),
    ("evaluations", "Evaluations", _whole),
    ("first_loss", "First loss", _precise),
    ("final_loss", "Final loss", _precise),
    ("first_grad_norm", "Norm of the first gradient", _precise),
    ("first_update_size", "Norm of the first update, estimated", _precise),
    ("largest_grad_norm", "Largest gradient norm at an update", figure),
    ("steps_without_gradient", "Updates with no gradient", _whole),
    ("steps_clip_bound", "Updates clipped", _whole),
    ("clips_bound", "Clip calls that shrank a gradient", _whole),
    ("first_lr", "First learning rate", _precise),
    ("lr_sum", "Summed learning rate", figure),
    ("lr_turns", "Times that the learning rate starts to rise again", _whole),
    ("skipped_steps", "Updates skipped by the scaler", _whole),
    ("final_loss_scale", "Final loss scale", figure),
    ("most_kept_steps", "Most graphs kept from earlier steps", _whole),
    ("evaluation_graphs", "Graphs built in evaluation", _whole),
    ("most_evaluation_graphs", "Most evaluation graphs kept at once", _whole),
    ("leak", "Memory growth", lambda fit: f"{size_in_bytes(fit.slope)} per {fit.per}"),
    ("peak_training_bytes", "Peak memory in training", size_in_bytes),
    ("peak_evaluation_bytes", "Peak memory in evaluation", size_in_bytes),
    ("evaluation_norm_updates", "Evaluation passes that move BatchNorm's statistics", _whole),
    ("optimized_values", "Weights given to the optimizer", _whole),
    ("saved_values", "Values in the checkpoint", _whole),
    ("host_syncs", "Values read from tensors (host syncs)", _whole),
    ("main_process_batches", "Batches loaded in the main process", _whole),
    ("replica_distance", "Final distance between the ranks' weights", share_apart),
    ("weights_digest", "Digest of the final weights", str),
)
_ALWAYS = {"steps", "evaluations", "final_loss", "weights_digest"}
_LANDMARKS = ("forward", "backward", "step")
_Pairs = tuple[tuple[int, int], ...]  # a call's position in the reference and in the mutant
_ALWAYS_DRAWN = ("validation_loss", "loss", "weight_distance", "grad_norm", "lr", *MEMORY_CURVES)
_ONLY_WHERE_RELEVANT = ("evaluation_memory", "replica_distance")
_FALLBACK_CURVES = ("grad_norm_before_clip", "validation_loss", "loss", "weight_distance")
_SECTION_IDS = (
    *("top", "main", "crib", "tests", "conditions", "claims", "further", "symptoms", "mutants"),
    "method",
)


@dataclass(frozen=True)
class Leak:
    fit: Fit
    chart: Chart
    projected: int  # steps or batches until LARGE_MEMORY


def leak_of(case: Case, charts: Charts) -> Leak | None:
    fit = case.mutant.measures.leak
    if fit is None or not (fit.slope > 0 and fit.points.x and math.isfinite(fit.intercept)):
        return None
    ends = [fit.points.x[0], fit.points.x[-1]]
    line = Series(ends, [fit.intercept + fit.slope * x for x in ends])
    lines = [("points", "measured", [fit.points]), ("fit", "fit", [line])]
    chart = charts.add("Memory while graphs pile up", lines, unit="B", x_title=fit.per)
    until = max(0.0, (LARGE_MEMORY - fit.intercept) / fit.slope)
    return Leak(fit, chart, int(float(f"{until:.2g}")))


def memory_caption(case: Case) -> str:
    """Say how to read the memory chart that leads a panel. Empty where another chart leads."""
    if case.row.telling_curve == "evaluation_memory":
        return _OF_EVALUATION
    if case.row.telling_curve != "memory":
        return ""
    sentences, leak = [_OF_TRAINING], case.mutant.measures.leak
    if leak and leak.drops:
        sentences.append(
            "The mutant's curve drops as an epoch begins, when the script frees the last epoch's "
            "graphs. A longer epoch would climb higher."
            if leak.drops_between_epochs
            else "The mutant's curve drops wherever the script frees graphs that it kept."
        )
        kept = itertools.pairwise(y or 0 for y in case.mutant.curves.get("kept_steps", Series()).y)
        if left := round(min((after for before, after in kept if after < before), default=0)):
            sentences.append(f"After a drop, it still holds the graphs of {count(left, 'step')}.")
    return " ".join(sentences)


@dataclass(frozen=True)
class Interval:
    effect: Effect
    reading: str
    # Percentages of the drawing's width, with zero in the middle.
    low: float
    mean: float
    high: float


def interval_of(effect: Effect | None) -> Interval | None:
    if effect is None or not math.isfinite(effect.low + effect.mean + effect.high):
        return None
    reach = max(abs(effect.low), abs(effect.high))
    if not reach:
        reading = "It is the same on every seed."
    elif effect.low <= 0 <= effect.high:
        reading = "The interval includes zero, so the change may be chance."
    else:
        reading = f"The mutant's loss is reliably {'lower' if effect.high < 0 else 'higher'}."
    low, mean, high = (50 + 46 * v / (reach or 1) for v in (effect.low, effect.mean, effect.high))
    return Interval(effect, reading, round(low, 1), round(mean, 1), round(high, 1))


def measurements(
    reference: Measures, mutant: Measures, fields: Collection[str] | None = None
) -> list[tuple[str, str, str]]:
    """List the name, the reference's value and the mutant's value of each of these fields.

    By default the fields are those that differ, and the few that say how much was run.
    """
    lines = []
    for field, name, shown in _LINES:
        values = getattr(reference, field), getattr(mutant, field)
        old, new = ("none" if value in (None, "") else shown(value) for value in values)
        if field == "final_loss":
            old, new = (final_loss(side, 4) for side in (reference, mutant))
        if (old != new or field in _ALWAYS) if fields is None else field in fields:
            lines.append((name, old, new))
    return lines


@dataclass(frozen=True)
class Call:
    moment: Moment
    event: str  # what happened to the gradient
    has_gradient: bool  # afterwards
    is_unmatched: bool  # the other side has no such call at this point


def timelines(row: Row) -> dict[str, list[Call]]:
    sides = {"reference": row.reference_timeline, "mutant": row.timeline}
    if not (all(sides.values()) and (row.changes or row.error)):
        return {}
    pairs = _pair_calls(row)
    return {
        name: _calls(moments, {pair[side] for pair in pairs})
        for side, (name, moments) in enumerate(sides.items())
    }


def _pair_calls(row: Row) -> _Pairs:
    """Match as many calls as possible across the two sides, in order.

    Either of two swapped calls could be the one that moved. The forward pass, the backward pass
    and the update are taken to have stayed, and after them the lines that the patch left alone.
    """
    old, new = row.reference_timeline, row.timeline
    edited = {line.text.strip() for line in patch_lines(row.patch) if line.kind == "removed"}

    def worth(pairs: _Pairs) -> tuple[int, int, int]:
        calls = [old[i] for i, _ in pairs]
        landmarks = sum(call.action in _LANDMARKS for call in calls)
        return len(calls), landmarks, sum(call.text.strip() not in edited for call in calls)

    best: dict[tuple[int, int], _Pairs] = defaultdict(tuple)
    for (i, a), (j, b) in itertools.product(enumerate(old), enumerate(new)):
        options = [best[i - 1, j], best[i, j - 1]]
        if (a.action, a.text.strip()) == (b.action, b.text.strip()):
            options.append((*best[i - 1, j - 1], (i, j)))
        best[i, j] = max(options, key=worth)
    return best[len(old) - 1, len(new) - 1]


def _calls(moments: list[Moment], shared: set[int]) -> list[Call]:
    calls: list[Call] = []
    before: float | None = None
    for index, moment in enumerate(moments):
        had_gradient = bool(calls) and calls[-1].has_gradient
        # An overflow has no finite norm, yet the backward pass did leave a gradient.
        has_gradient = bool(moment.grad_norm) or (
            moment.grad_norm is None
            and moment.action != "clear"
            and (had_gradient or moment.action == "backward")
        )
        shrank = bool(before and moment.grad_norm and moment.grad_norm < before * 0.999)
        overflowed = has_gradient and moment.grad_norm is None
        event = {
            "backward": "added to"
            if had_gradient
            else "computed"
            if has_gradient
            else "none computed",
            "clear": "wiped",
            "unscale": "unscaled" if shrank else "",
            "clip": "clipped"
            if shrank
            else "under the limit"
            if has_gradient
            else "nothing to clip",
            "step": "used" if has_gradient else "none to use",
        }.get(moment.action, "")
        if moment.action == "step" and moment.skipped:
            event = "not used"
        elif overflowed and moment.action in ("backward", "clip", "step"):
            event = "not finite" if moment.action == "clip" else f"{event}, not finite"
        calls.append(Call(moment, event, has_gradient, index not in shared))
        before = moment.grad_norm
    return calls


class Anchors:
    """Makes the ids that links point to: readable for ordinary names, and distinct for any."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, ...], str] = {}
        self._taken = set(_SECTION_IDS)

    def of_mutant(self, name: str) -> str:
        return self._id(name)

    def of_row(self, row: Row) -> str:
        return self._id(row.mutant, row.loop, row.device, row.precision)

    def of_proof(self, row: Row, claim: str) -> str:
        return f"{self.of_row(row)}:{claim}"

    def _id(self, name: str, *setting: str) -> str:
        if (key := (name, *setting)) not in self._ids:
            parts = (name, " ".join(setting)) if setting else (name,)
            wanted = "--".join("-".join(re.findall(r"[A-Za-z0-9_.]+", part)) for part in parts)
            candidates = (wanted + (f"~{n}" if n else "") for n in range(len(self._taken) + 2))
            self._ids[key] = next(each for each in candidates if each and each not in self._taken)
            self._taken.add(self._ids[key])
        return self._ids[key]


@dataclass(frozen=True)
class Proof:
    """What one trial says about one claim, with the figures and the curves that this rests on."""

    claim: Judgement
    evidence: Evidence
    sides: tuple[str, str]
    measurements: list[tuple[str, str, str]]
    charts: list[Chart]


def proofs_of(case: Case, claims: Sequence[Judgement], charts: Charts) -> list[Proof]:
    own = ((claim, each) for claim in claims for each in claim.evidence)
    return [_proof(claim, each, charts) for claim, each in own if each.case.row is case.row]


def _proof(claim: Judgement, read: Evidence, charts: Charts) -> Proof:
    case, shows, sides = read.case, list(read.shows), ("reference", "mutant")
    runs = [case.reference, case.mutant]
    if "unseeded_runs" in shows and case.row.unseeded_runs:
        runs, sides = case.row.unseeded_runs, ("the mutant's first run", "its second run")
        shows += ["loss", "weights_digest"]
    old, new = runs
    names = (name for name in shows if name in CURVES and new.measures.steps)
    drawn = (charts.overlay(name, [old.curves], [new.curves], names=sides) for name in names)
    table = measurements(old.measures, new.measures, shows)
    return Proof(claim, read, sides, table, [chart for chart in drawn if chart])


def charts_of(case: Case, charts: Charts) -> list[Chart]:
    """A trial's charts, starting with the one that shows its change best."""
    row = case.row
    if case.mutant.measures.steps < 2 or not case.mutant.curves:  # one point is no curve
        return []
    old, new = ([run.curves for run in runs] for runs in (case.references, row.runs))
    names = [_leading_curve(case), *_ALWAYS_DRAWN]
    if row.changes:
        names += [
            name
            for name in CURVES
            if name not in _ONLY_WHERE_RELEVANT and _adds_something(name, case)
        ]
    finals = [run.measures.final_loss for run in (case.reference, case.mutant)]
    means = {"loss": finals} if case.experiment.metric == TRAINING and row.changes else {}
    drawn = (
        charts.overlay(name, old, new, row.first_step, means=means.get(name, ()))
        for name in dict.fromkeys(names)
    )
    shown = [chart for chart in drawn if chart]
    if row.printed:
        leads = row.changes[0].cause == Cause.PRINTED or not _adds_something(names[0], case)
        shown.insert(0 if leads else 1, charts.printed(row.printed))
    return shown


def replica_chart(case: Case, charts: Charts) -> Chart | None:
    old, new = [case.reference.curves], [case.mutant.curves]
    return charts.overlay("replica_distance", old, new, case.row.first_step)


def rank_charts(case: Case, charts: Charts) -> list[Chart]:
    """For each curve, a chart of the reference's ranks and one of the mutant's."""
    return [
        chart
        for name, title in (("loss", "Training loss"), ("grad_norm", "Gradient norm"))
        for side, run in (("reference", case.reference), ("mutant", case.mutant))
        for chart in charts.by_rank(name, run.ranks, f"{title} of each rank, {side}")
    ]


def _leading_curve(case: Case) -> str:
    """The row's choice, unless both sides have the same curve, as when every step is clipped."""
    chosen, step = case.row.telling_curve, case.row.first_step or 0
    if chosen == "grad_norm":  # the norm that the sentence quotes may be the one before the clip
        for name in (chosen, "grad_norm_before_clip"):
            if curve(case.reference, name).get(step) != curve(case.mutant, name).get(step):
                return name
    if not case.row.changes or case.reference.curves.get(chosen) != case.mutant.curves.get(chosen):
        return chosen
    return next((name for name in _FALLBACK_CURVES if _adds_something(name, case)), chosen)


def _adds_something(name: str, case: Case) -> bool:
    old, new = case.reference.curves, case.mutant.curves
    return old.get(name) != new.get(name) and any(new[name].y) if name in new else False
