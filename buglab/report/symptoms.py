"""The index from what a person sees to the mistakes that produced it."""

from collections.abc import Callable, Sequence

from buglab.lab.claims.cases import Case
from buglab.lab.results import Measures
from buglab.report.wording import costs_only_time, swings

NOTHING = "Nothing at all"
# One batch's loss can be several times another's while the model stands still.
_CLIMB = {"loss": 10, "validation_loss": 2}


def _rises(measure: Callable[[Measures], float]) -> Callable[[Case], bool]:
    return lambda case: (
        bool(case.row.runs) and measure(case.mutant.measures) > measure(case.reference.measures)
    )


def _climbs(case: Case) -> bool:
    """Far above both its own start and anything that the reference reached."""
    if case.row.looks not in ("worse", "broken"):
        return False
    for name, factor in _CLIMB.items():
        old, new = (
            [loss for loss in run.curves[name].y if loss is not None] if name in run.curves else []
            for run in (case.reference, case.mutant)
        )
        if old and new and max(new) > factor * max(map(abs, [new[0], *old])):
            return True
    return False


_turns_nan = _rises(lambda measures: not measures.loss_is_finite)
_leaks = _rises(lambda measures: measures.leak is not None)
_builds_graphs = _rises(lambda measures: measures.evaluation_graphs)

_SYMPTOMS: dict[str, Callable[[Case], bool]] = {
    "A better loss": lambda case: case.row.looks == "better",
    "A worse loss": lambda case: case.row.looks == "worse",
    "A flat loss: nothing is learned": lambda case: (
        case.row.looks == "broken" and not _turns_nan(case) and not _climbs(case)
    ),
    "A loss that climbs": _climbs,
    "NaN": _turns_nan,
    "Rising memory": _leaks,
    "More memory in evaluation": lambda case: _builds_graphs(case) and not _leaks(case),
    "A learning rate that swings": lambda case: swings(
        case.reference.measures, case.mutant.measures
    ),
    "Results that change from run to run": lambda case: "repeatability" in case.causes,
    "The same results, with more waiting": lambda case: costs_only_time(case.row),
    "A warning": lambda case: case.row.verdict == "warning",
}


def symptoms_of(case: Case) -> list[str]:
    if case.row.verdict == "crash":
        return ["An exception"]
    if case.row.verdict not in ("silent", "warning"):
        return []
    return [name for name, shows in _SYMPTOMS.items() if shows(case)] or [NOTHING]


def symptom_index(cases: Sequence[Case]) -> dict[str, dict[str, list[Case]]]:
    """By symptom, then by mutant."""
    index: dict[str, dict[str, list[Case]]] = {n: {} for n in (NOTHING, *_SYMPTOMS, "An exception")}
    for case in cases:
        if case.row.group != "control":
            for symptom in symptoms_of(case):
                index[symptom].setdefault(case.row.mutant, []).append(case)
    return {symptom: mutants for symptom, mutants in index.items() if mutants}
