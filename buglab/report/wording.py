"""The labels, phrases and headline counts that the page, the summary and the terminal share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from buglab.analysis.wording import count, figure, size_in_bytes
from buglab.comparison import Cause, Shown
from buglab.lab.claims.cases import Case
from buglab.lab.claims.core import gradients_pile_up
from buglab.lab.claims.judging import CONDITIONAL, Judgement, how_it_stops
from buglab.lab.results import VERDICTS, Experiment, Measures, Results, Row, SkipReason
from buglab.lab.sentences import replicas_diverge, rests_on_one_seed, share_apart

# Causes that only the lab looks for.
_COSTS = {Cause.HOST_SYNCS, Cause.MAIN_PROCESS_BATCHES}
_LAB_ONLY = {*_COSTS, Cause.REPEATABILITY}
# A curve shows these. For any other first change, the page opens its table of differences.
CHARTED = {Cause.FORWARD, Cause.GRADIENT, Cause.LR, Cause.MODE, Cause.MEMORY, Cause.PRINTED}

MEANINGS = {
    "silent": "no exception and no new warning, yet the run changed",
    "warning": "it completes, with a new warning",
    "crash": "it raises, dies or times out",
    "equivalent": "the edited code ran, and nothing changed",
    "dormant": "nothing changed, because this loop cannot show the mistake",
    "inconclusive": "the correct loop varies too much between runs to tell",
}
KEY = (
    "“Silent” means that the run changed, with no exception and no new warning. “Looks” compares "
    "the final loss with the correct loop's range over seeds; “unclear” means that the seeds "
    "disagree. A loss after “not” is the correct loop's."
)
THE_EIGHT = "The eight common mistakes that one tutorial says raise no exception"
# The most misleading first.
LABELS = (
    *("silent, looks better", "silent, looks normal", "silent, unclear", "silent, looks worse"),
    *("silent, looks broken", "silent", "warning", "crash", "inconclusive", "equivalent"),
    "dormant",
)


def is_not_applicable(row: Row) -> bool:
    return row.skip_reason is SkipReason.NOT_APPLICABLE


def is_hidden(row: Row) -> bool:
    """Whether the mistake is silent, and its loss looks normal or better too."""
    return row.verdict == "silent" and row.looks in ("normal", "better")


def costs_only_time(row: Row) -> bool:
    return bool(row.changes) and {change.cause for change in row.changes} <= _COSTS


def swings(old: Measures, new: Measures) -> bool:
    """Whether the learning rate oscillates. One extra turn is only a schedule past its end."""
    return new.lr_turns > old.lr_turns + 1


def label(row: Row) -> str:
    if is_not_applicable(row):
        return "does not apply"
    if row.verdict != "silent" or not row.looks:
        return row.verdict
    return "silent, unclear" if row.looks == "unclear" else f"silent, looks {row.looks}"


def qualified_label(row: Row) -> str:
    return label(row) + " (1 seed)" * rests_on_one_seed(row)


def tone(row: Row) -> str:
    """The name of the row's colour: its verdict, or "unseen" if it `is_hidden`."""
    return "unseen" if is_hidden(row) else row.verdict


def place(row: Row) -> str:
    cell = None if row.cell is None else f"cell {row.cell}"
    return ":".join(str(part) for part in (row.file, cell, row.line) if part)


def finder(row: Row) -> str:
    """Which command finds it: "check", "diff" or "neither". Empty where nothing changed."""
    if row.rules:
        return "check"
    if not row.changes or row.verdict not in ("silent", "warning"):
        return ""
    return "neither" if {change.cause for change in row.changes} <= _LAB_ONLY else "diff"


def final_loss(measures: Measures, digits: int = 3) -> str:
    is_nan = measures.final_loss is None and not measures.loss_is_finite
    return "NaN" if is_nan else figure(measures.final_loss, digits)


def digits_to_tell(value: float | None, others: Sequence[float]) -> int:
    """The fewest digits, from three, at which `value` prints differently from the others."""
    for digits in range(3, 8):
        if all(
            value == other or figure(value, digits) != figure(other, digits) for other in others
        ):
            break
    return digits


def normal_range(experiment: Experiment, digits: int = 3) -> str:
    if len(experiment.normal_range) != 2:
        return ""
    low, high = experiment.normal_range
    # The margin around the seeds can reach below zero, where most losses cannot go.
    if low < 0 and all((run.measures.final_loss or 0) >= 0 for run in experiment.references):
        return f"up to {figure(high, digits)}"
    return f"{figure(low, digits)} to {figure(high, digits)}"


def harm(case: Case) -> str:
    """The most obvious measured consequence, in a phrase."""
    row, old, new = case.row, case.reference.measures, case.mutant.measures
    if row.verdict == "crash":
        return how_it_stops(case)
    if row.verdict in ("dormant", "inconclusive"):
        return row.reason
    if not row.changes:
        return "nothing else changes" if row.warnings else "the weights are bit-identical"
    if Cause.REPEATABILITY in case.causes:
        return "the run no longer repeats"
    if not new.loss_is_finite and old.loss_is_finite:
        return "the loss turns NaN"
    if new.steps_without_gradient > old.steps_without_gradient:
        return f"no gradient on {new.steps_without_gradient:,} of {count(new.steps, 'update')}"
    if new.leak and not old.leak:
        return f"leaks {size_in_bytes(new.leak.slope)} per {new.leak.per}"
    if replicas_diverge(old, new):
        return f"the ranks' weights end {share_apart(new.replica_distance)} apart"
    if final_loss(new) != final_loss(old):
        metric = case.experiment.metric.replace("validation", "val.")
        losses = f"{metric} {final_loss(new)}, not {final_loss(old)}"
        return "; ".join(filter(None, (_mechanism(case), losses)))
    if new.evaluation_graphs > old.evaluation_graphs:
        return f"evaluation builds {count(new.evaluation_graphs, 'unused graph')}"
    first = row.changes[0]
    if first.cause in _COSTS:
        return f"{first.mutant} {first.cause}, not {first.reference}"
    if first.cause is Cause.PRINTED:
        return "a printed number changes"
    return _mechanism(case) or f"a change in {first.detail}"


def _mechanism(case: Case) -> str:
    old, new, first = case.reference.measures, case.mutant.measures, case.row.changes[0]
    if new.skipped_steps > new.steps / 2 > old.skipped_steps:
        return f"skips {new.skipped_steps:,} of {count(new.steps, 'update')}"
    if gradients_pile_up(case)[0]:
        return "gradients pile up"
    # A clip that still works also never binds, if the mistake keeps the gradients small.
    got_through = (new.largest_grad_norm or 0) > (old.largest_grad_norm or 0)
    if old.steps_clip_bound and not new.steps_clip_bound and got_through:
        return "never clips"
    if swings(old, new):
        return "the learning rate swings"
    if first.shown is Shown.MODES:
        return f"{'trains' if first.cause is Cause.MODE else 'evaluates'} with {first.mutant}"
    changed = {Cause.GRADIENT: "the gradient changes", Cause.LR: "the learning rate changes"}
    return changed.get(first.cause, "")


def outcome(judgement: Judgement) -> str:
    if judgement.outcome == CONDITIONAL:
        return f"true only {judgement.condition}"
    return judgement.outcome + (f" ({judgement.condition})" if judgement.condition else "")


class Tally:
    """The headline counts. A mistake is a mutant that ran and is not a control."""

    def __init__(self, results: Results) -> None:
        ran = [row for row in results.counted if row.verdict != "skipped"]
        trials = [row for row in ran if row.group != "control"]
        self._controls = [row for row in ran if row.group == "control"]
        self.mistakes = len(_mutants(trials))
        self.core = len(_mutants(row for row in trials if row.group == "core"))
        self.silent = len(_mutants(trials, "silent"))  # in at least one trial
        self.hidden = len(_mutants(filter(is_hidden, trials)))
        self.trials, self.hidden_trials = len(trials), sum(map(is_hidden, trials))
        self.verdicts = Counter(str(row.verdict) for row in trials)

    @property
    def headline(self) -> str:
        if not self.mistakes:
            return "No mistake was run."
        if self.mistakes == 1:
            return f"The one mistake was {'' if self.silent else 'not '}silent."
        were = "was" if self.silent == 1 else "were"
        return f"{self.silent:,} of {self.mistakes:,} mistakes {were} silent."

    @property
    def second_line(self) -> str:
        if self.silent == 1:
            return f"It {'looked' if self.hidden else 'did not look'} normal or better."
        return f"{self.hidden or 'None'} of those looked normal or better." if self.silent else ""

    @property
    def scope(self) -> str:
        mistakes = count(self.mistakes, "mistake")
        if 0 < self.core < self.mistakes:
            mistakes = f"{self.core} core and {count(self.mistakes - self.core, 'further mistake')}"
        scope = f"buglab wrote {mistakes} into working code, one at a time."
        if self.trials == self.mistakes:
            return scope
        trial = "A trial is one mistake in one loop and precision."
        return f"{scope} {trial} A mistake is silent if any of its trials was."

    @property
    def of_trials(self) -> str:
        counts = ", ".join(f"{self.verdicts[v]} {v}" for v in VERDICTS if v in self.verdicts)
        return f"{count(self.trials, 'trial')}: {counts}." if self.trials else ""

    @property
    def of_controls(self) -> str:
        if not self._controls:
            return ""
        controls = count(len(_mutants(self._controls)), "control")
        changed = ", ".join(_mutants(self._controls, "silent", "warning", "crash")) or "none"
        opening = f"Of {controls} (valid edits, not counted), {changed}"
        if undecided := ", ".join(_mutants(self._controls, "inconclusive")):
            return f"{opening} showed a change; noise hides the answer for {undecided}."
        return f"{opening} changed the run."


def _mutants(rows: Iterable[Row], *verdicts: str) -> list[str]:
    return list(dict.fromkeys(row.mutant for row in rows if row.verdict in (verdicts or VERDICTS)))
