"""One line for each kind of mistake, short enough that all fit on a printed page."""

from collections.abc import Sequence
from dataclasses import dataclass

from buglab.lab.claims.cases import Case, listed
from buglab.report import wording
from buglab.report.patches import edited_line

_TELLING = ("silent", "warning", "crash", "inconclusive", "equivalent", "dormant")
_FINDERS = {"diff": "only diff", "neither": "neither check nor diff", "": ""}


@dataclass(frozen=True)
class CribLine:
    case: Case  # the trial that is quoted
    line: str
    happens: str
    tells: str
    rule: str


def most_telling(cases: Sequence[Case]) -> Case:
    """A silent trial before a loud one, and among those the one that misleads most."""
    return min(cases, key=lambda c: (_TELLING.index(c.row.verdict), c.row.looks != "better"))


def crib_lines(cases: Sequence[Case]) -> list[CribLine]:
    by_entry: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.row.group != "core"):
        if case.row.group != "control":
            by_entry.setdefault(case.row.entry or case.row.mutant, []).append(case)
    return [_line(most_telling(trials), trials) for trials in by_entry.values()]


def _line(case: Case, trials: list[Case]) -> CribLine:
    rule = ", ".join(case.row.rules) or _FINDERS[wording.finder(case.row)]
    return CribLine(
        case, edited_line(case.row.patch), wording.harm(case), _tells(case, trials), rule
    )


def _tells(case: Case, trials: list[Case]) -> str:
    row = case.row
    if row.verdict != "silent":
        return {"crash": "yes, it crashes", "warning": "yes, a warning"}.get(row.verdict, "")
    tells = f"no, looks {row.looks}" if row.looks else "no"
    for verdict, verb in (("crash", "crashes"), ("warning", "warns")):
        if loud := [trial.row for trial in trials if trial.row.verdict == verdict]:
            quiet = {trial.row.precision for trial in trials if trial.row.verdict == "silent"}
            precisions = [each.precision for each in loud]
            where = "elsewhere" if quiet & set(precisions) else f"in {listed(precisions)}"
            return f"{tells}; {verb} {where}"
    return tells
