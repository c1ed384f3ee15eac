"""A trial with its reference runs, and the conditions that it ran under, such as Adam or SGD."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from buglab.analysis.wording import count
from buglab.comparison import Cause
from buglab.lab.results import Experiment, Observation, Results, Row, Trait

Setting = tuple[str, str, str]
# Past this factor, the product of two weights no longer fits in a float32.
_OVERFLOWING_GROWTH = math.sqrt(3.4e38)


def setting_of(item: Row | Experiment) -> Setting:
    return item.loop, item.device, item.precision


@dataclass(frozen=True)
class Case:
    """A trial's row, with the experiment that holds its reference runs."""

    row: Row
    experiment: Experiment

    @property
    def references(self) -> list[Observation]:
        return [self.row.reference] if self.row.reference else self.experiment.references

    @property
    def reference(self) -> Observation:
        return self.references[0] if self.references else Observation()

    @property
    def mutant(self) -> Observation:
        return self.row.runs[0] if self.row.runs else Observation()

    @property
    def causes(self) -> set[Cause]:
        return {change.cause for change in self.row.changes}

    @property
    def where(self) -> str:
        return " ".join(filter(None, setting_of(self.row)))


def cases_of(results: Results) -> list[Case]:
    """A case for each row that was not skipped."""
    experiments = {setting_of(experiment): experiment for experiment in results.experiments}
    return [
        Case(row, experiments.get(setting_of(row)) or Experiment(*setting_of(row), built_in=False))
        for row in results.results
        if row.verdict != "skipped"
    ]


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c", without repeats."""
    *most, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(most)} and {last}" if most else last


@dataclass(frozen=True)
class Condition:
    noun: str  # follows "with"
    clause: str  # follows "when"
    opposite: str
    observe: Callable[[Case], bool | None]  # None where that was not recorded
    wanted: bool = True

    def __invert__(self) -> "Condition":
        return replace(self, clause=self.opposite, opposite=self.clause, wanted=not self.wanted)

    def holds_in(self, case: Case) -> bool:
        return self.observe(case) is self.wanted


def _trait(trait: Trait, noun: str, clause: str, opposite: str) -> Condition:
    def observe(case: Case) -> bool | None:
        return None if case.experiment.traits is None else trait in case.experiment.traits

    return Condition(noun, clause, opposite, observe)


def _decay_overflows(case: Case) -> bool:
    """Weight decay multiplies each weight by 1 - lr * decay, which a huge lr takes below -1."""
    rates, decay = case.mutant.curves.get("lr"), case.mutant.measures.weight_decay
    factors = (max(abs(1 - (rate or 0) * decay), 1) for rate in (rates.y if rates else ()))
    return math.fsum(map(math.log, factors)) > math.log(_OVERFLOWING_GROWTH)


ADAM = _trait(Trait.ADAPTIVE, "Adam or AdamW", "the optimizer is Adam", "the optimizer is SGD")
MOMENTUM = _trait(
    Trait.MOMENTUM,
    "SGD with momentum",
    "the optimizer is SGD with momentum",
    "the optimizer is not SGD with momentum",
)
CLIP = _trait(
    Trait.CLIP, "gradient clipping", "the gradient is clipped", "the gradient is not clipped"
)
ACCUMULATION = _trait(
    Trait.ACCUMULATION,
    "accumulation",
    "gradients are accumulated over micro-batches",
    "each update has one backward pass",
)
AUTOCAST = _trait(Trait.AUTOCAST, "autocast", "autocast is on", "autocast is off")
SCALER = _trait(Trait.SCALER, "a GradScaler", "a GradScaler is enabled", "no GradScaler is enabled")
DROPOUT = _trait(Trait.DROPOUT, "dropout", "the model has dropout", "the model has no dropout")
BATCH_NORM = _trait(
    Trait.BATCH_NORM, "BatchNorm", "the model has BatchNorm", "the model has no BatchNorm"
)
RECURRENT = _trait(
    Trait.RECURRENT, "a recurrent net", "the model is recurrent", "the model is not recurrent"
)
TRANSFORMER = _trait(
    Trait.ATTENTION, "a transformer", "the model is a transformer", "the model is not a transformer"
)
LARGE_GRAPH = replace(TRANSFORMER, clause="each step's graph is as large as a transformer's")
DECAY_OVERFLOWS = Condition(
    "weight decay that overflows",
    "weight decay at that rate multiplies the weights until they overflow",
    "weight decay does not overflow the weights",
    _decay_overflows,
)
_VARIED = (ADAM, MOMENTUM, CLIP, ACCUMULATION, AUTOCAST, SCALER, DROPOUT, BATCH_NORM)
_VARIED_MODELS = (RECURRENT, TRANSFORMER)

AllOf = tuple[Condition, ...]


def meets(case: Case, conditions: AllOf) -> bool:
    return all(condition.holds_in(case) for condition in conditions)


def in_words(conditions: AllOf) -> str:
    return f"when {listed(condition.clause for condition in conditions)}"


def explain(held: Sequence[Case], failed: Sequence[Case], causes: Sequence[AllOf]) -> str:
    """Name the conditions found in every trial where a claim held, and in none where it failed.

    Only the claim's own `causes` are tried, since among all conditions some would fit by chance.
    """
    consistent = [cause for cause in causes if not any(meets(case, cause) for case in failed)]
    # Name every cause that occurred, or "true only when" would rule out some that were not tested.
    met = [cause for cause in consistent if any(meets(case, cause) for case in held)]
    if all(any(meets(case, cause) for cause in met) for case in held):
        return ", or ".join(map(in_words, met))
    where = f"on {listed(case.where for case in held)}"
    if any(case.experiment.traits is None for case in (*held, *failed)):
        return where
    return f"{where} (no recorded condition explains why)"


def what_was_tried(cases: Sequence[Case]) -> str:
    if not cases:
        return ""
    always, sometimes = [], []
    for condition in (*_VARIED, *_VARIED_MODELS):
        if all(map(condition.holds_in, cases)):
            always.append(condition.noun)
        elif any(map(condition.holds_in, cases)):
            sometimes.append(condition.noun)
    parts = [count(len(cases), "trial")]
    parts += [f"{'all ' * (len(cases) > 1)}with {listed(always)}"] * bool(always)
    parts += [f"some with {listed(sometimes)}"] * bool(sometimes)
    return "; ".join(parts)
