"""Index the trials by what a user would see, by what is harmed, and by search words."""

import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum

from buglab.comparison import Cause
from buglab.lab.claims.cases import Case, cases_of
from buglab.lab.results import Measures, Observation, Results, Trait
from buglab.report import wording
from buglab.report.patches import patch_lines
from buglab.report.wording import costs_only_time, swings

NOTHING, EXCEPTION = "Nothing that you would notice", "An exception"
NAN, CLIMB, LEAK = "NaN", "A loss that climbs or diverges", "Rising memory"
# One batch's loss can be several times another's while the model stands still.
_CLIMB = {"loss": 10, "validation_loss": 2}
_FLAT = 0.25  # of the reference's fall; the batches alone move a loss by a good part of that


def _rises(measure: Callable[[Measures], float]) -> Callable[[Case], bool]:
    return lambda case: (
        bool(case.row.runs) and measure(case.mutant.measures) > measure(case.reference.measures)
    )


def _losses(run: Observation, curve: str) -> list[float]:
    return [loss for loss in run.curves[curve].y if loss is not None] if curve in run.curves else []


def _climbs(case: Case) -> bool:
    """Whether the loss goes far above both its own start and the reference's highest."""
    if case.row.looks not in ("worse", "broken"):
        return False
    for name, factor in _CLIMB.items():
        old, new = _losses(case.reference, name), _losses(case.mutant, name)
        if old and new and max(new) > factor * max(map(abs, [new[0], *old])):
            return True
    return False


def _is_stuck(case: Case) -> bool:
    return case.row.looks == "broken" and not _turns_nan(case) and not _climbs(case)


def _training_loss_falls(case: Case) -> bool:
    def fall(run: Observation) -> float:
        losses = _losses(run, "loss") or [0.0]
        tenth = max(len(losses) // 10, 1)
        return statistics.fmean(losses[:tenth]) - statistics.fmean(losses[-tenth:])

    return fall(case.mutant) > _FLAT * abs(fall(case.reference))


_turns_nan = _rises(lambda measures: not measures.loss_is_finite)
_leaks = _rises(lambda measures: measures.leak is not None)
_builds_graphs = _rises(lambda measures: measures.evaluation_graphs)

_SYMPTOMS: dict[str, Callable[[Case], bool]] = {
    "A better loss": lambda case: case.row.looks == "better",
    "A worse loss": lambda case: case.row.looks == "worse",
    "A loss that may be off: the seeds disagree": lambda case: case.row.looks == "unclear",
    "A flat training loss": lambda case: _is_stuck(case) and not _training_loss_falls(case),
    "The training loss falls, but the result is as bad as untrained": lambda case: (
        _is_stuck(case) and _training_loss_falls(case)
    ),
    CLIMB: _climbs,
    NAN: _turns_nan,
    LEAK: _leaks,
    "More memory in evaluation": lambda case: _builds_graphs(case) and not _leaks(case),
    "A learning rate that swings": lambda case: swings(
        case.reference.measures, case.mutant.measures
    ),
    "Results that change from run to run": lambda case: "repeatability" in case.causes,
    "The same results, but slower": lambda case: costs_only_time(case.row),
    "A warning": lambda case: case.row.verdict == "warning",
}


def symptoms_of(case: Case) -> list[str]:
    if case.row.verdict == "crash":
        return [EXCEPTION]
    if case.row.verdict not in ("silent", "warning"):
        return []
    return [name for name, shows in _SYMPTOMS.items() if shows(case)] or [NOTHING]


def symptom_index(cases: Sequence[Case]) -> dict[str, dict[str, list[Case]]]:
    """By symptom, then by mutant."""
    index: dict[str, dict[str, list[Case]]] = {n: {} for n in (*_SYMPTOMS, EXCEPTION, NOTHING)}
    for case in cases:
        if case.row.group != "control":
            for symptom in symptoms_of(case):
                index[symptom].setdefault(case.row.mutant, []).append(case)
    return {symptom: mutants for symptom, mutants in index.items() if mutants}


class Harm(StrEnum):
    """What a mistake harms, the most serious first."""

    WEIGHTS = "the weights"
    CHECKPOINT = "the saved checkpoint"
    NUMBERS = "the reported numbers"
    MEMORY = "memory"
    REPEATABILITY = "repeatability"
    TIME = "only speed"
    OTHER = "something else"


MEANINGS = {
    Harm.WEIGHTS: "training ends with different weights",
    Harm.CHECKPOINT: "training is the same, but the checkpoint differs",
    Harm.NUMBERS: "the model is the same, but its metrics differ",
    Harm.MEMORY: "autograd graphs are built or kept needlessly",
    Harm.REPEATABILITY: "a second run differs",
    Harm.TIME: "the same results, but slower",
    Harm.OTHER: "the run changes, but the weights do not",
}
_OF_TRAINING = {
    *(Cause.INITIAL_WEIGHTS, Cause.BATCH, Cause.RNG, Cause.MODE),
    *(Cause.FORWARD, Cause.GRADIENT, Cause.LR, Cause.UPDATE),
}
_HARM_OF = {
    Cause.CHECKPOINT: Harm.CHECKPOINT,
    Cause.EVALUATION: Harm.NUMBERS,
    Cause.PRINTED: Harm.NUMBERS,
    Cause.MEMORY: Harm.MEMORY,
    Cause.REPEATABILITY: Harm.REPEATABILITY,
    Cause.HOST_SYNCS: Harm.TIME,
    Cause.MAIN_PROCESS_BATCHES: Harm.TIME,
}


def harms_of(case: Case) -> list[Harm]:
    """List one trial's harms, the most serious first."""
    found = {_HARM_OF[cause] for cause in case.causes if cause in _HARM_OF}
    digest = case.mutant.measures.weights_digest
    ends_the_same = bool(digest) and digest == case.reference.measures.weights_digest
    # Digests alone are not enough: they also differ if the reference does not repeat.
    if case.causes & _OF_TRAINING and not ends_the_same:
        found.add(Harm.WEIGHTS)
    if any(_HARM_OF.get(cause) is not Harm.TIME for cause in case.causes):
        found = found - {Harm.TIME} or {Harm.OTHER}
    return [harm for harm in Harm if harm in found]


def silent_by_harm(results: Results) -> dict[Harm, list[Case]]:
    """List each silent mistake once, under the most serious harm of its silent trials."""

    def most_serious(case: Case) -> Harm:
        return (*harms_of(case), Harm.OTHER)[0]

    trials: dict[str, list[Case]] = {}
    for case in cases_of(replace(results, results=results.counted)):
        if case.row.verdict == "silent" and case.row.group != "control":
            trials.setdefault(case.row.mutant, []).append(case)
    worst = [
        min(own, key=lambda case: list(Harm).index(most_serious(case))) for own in trials.values()
    ]
    split = {harm: [case for case in worst if most_serious(case) is harm] for harm in Harm}
    return {harm: cases for harm, cases in split.items() if cases}


# What people type for a symptom. Only a trial that showed the symptom has these words.
_SYMPTOM_WORDS = {
    NAN: "nan inf infinity diverges diverged diverging divergence",
    CLIMB: "explodes exploding diverged diverging divergence",
    LEAK: "leaks leaking oom out of memory",
}
_OUTCOME = re.compile(r"(?i)\b(nan|diverg|explod|leak|oom)\w*")


def search_words(case: Case) -> str:
    """The mistake's name and description, where it ran, and what was measured."""
    row = case.row
    edited = (line.text for line in patch_lines(row.patch) if line.kind in ("added", "removed"))
    # A description may mention NaN, but "nan" must find only the trials in which it happened.
    described = _OUTCOME.sub("", " ".join([row.what, row.why, *edited]))
    is_mixed = Trait.AUTOCAST in (case.experiment.traits or ())
    symptoms = symptoms_of(case)
    measured = [*symptoms, *(_SYMPTOM_WORDS.get(symptom, "") for symptom in symptoms)]
    measured += [*harms_of(case), *sorted(case.causes), *row.rules, row.exception, row.tests_status]
    measured += [wording.label(row), wording.harm(case) if row.changes else ""]
    text = " ".join([row.mutant, case.where, "amp autocast" * is_mixed, described, *measured])
    # The search matches the starts of words, so `DataLoader` is also listed as two.
    parts = re.findall(r"(?<=[a-z])[A-Z][a-z]+", text)
    return " ".join(dict.fromkeys([*text.split(), *parts]))
