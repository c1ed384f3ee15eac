"""One section for each mutant, with a panel for each loop, device and precision that it ran on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from buglab.analysis.compare import Cause
from buglab.lab.claims.cases import Case
from buglab.lab.claims.core import curve
from buglab.lab.claims.judging import Evidence, Judgement
from buglab.lab.measures import TRAINING
from buglab.lab.results import Row
from buglab.report import evidence
from buglab.report.charts import CURVES, MEMORY_CURVES, Chart, Charts
from buglab.report.crib_sheet import most_telling
from buglab.report.measurements import Measurement, measurements
from buglab.report.timelines import Beat, timelines

_ALWAYS_DRAWN = ("validation_loss", "loss", "weight_distance", "grad_norm", "lr", *MEMORY_CURVES)
_APART = ("evaluation_memory", "replica_distance")  # drawn only where they are the point
_STAND_INS = ("grad_norm_before_clip", "validation_loss", "loss", "weight_distance")
_OF_THE_PAGE = (
    *("top", "main", "crib", "tests", "conditions", "claims", "further", "symptoms", "mutants"),
    "method",
)


class Anchors:
    """Ids for links, which stay readable for ordinary names and distinct for any."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, ...], str] = {}
        self._taken = set(_OF_THE_PAGE)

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
    measurements: list[Measurement]
    charts: list[Chart]


@dataclass(frozen=True)
class Panel:
    case: Case
    charts: list[Chart]  # the telling one first
    replica_distance: Chart | None
    by_rank: list[Chart]
    timelines: dict[str, list[Beat]]
    boundaries: tuple[int, int] | None
    leak: evidence.Leak | None
    memory_caption: str
    interval: evidence.Interval | None
    measurements: list[Measurement]
    proofs: list[Proof]


@dataclass(frozen=True)
class Section:
    name: str
    first: Row  # its panel is the one shown at first
    panels: list[Panel]
    skipped: list[Row]  # on loops that were run


def section_of(
    cases: list[Case], skipped: list[Row], claims: Sequence[Judgement], charts: Charts
) -> Section:
    first = most_telling(cases).row
    return Section(first.mutant, first, [_panel(case, claims, charts) for case in cases], skipped)


def _panel(case: Case, claims: Sequence[Judgement], charts: Charts) -> Panel:
    old, new = case.reference, case.mutant
    boundaries = None
    if old.boundary and new.boundary and old.boundary.grids and new.boundary.grids:
        boundaries = charts.boundary(old.boundary), charts.boundary(new.boundary)
    return Panel(
        case,
        _charts(case, charts) if new.curves else [],
        _replica_distance(case, charts),
        _by_rank(case, charts),
        timelines(case.row) if case.row.changes or case.row.error else {},
        boundaries,
        evidence.leak_of(case, charts),
        evidence.memory_caption(case),
        evidence.interval_of(case.row.effect),
        measurements(old.measures, new.measures) if case.row.runs and case.references else [],
        [
            _proof(c, each, charts)
            for c in claims
            for each in c.evidence
            if each.case.row is case.row
        ],
    )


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


def _charts(case: Case, charts: Charts) -> list[Chart]:
    row = case.row
    if case.mutant.measures.steps < 2:  # one point is no curve
        return []
    old, new = ([run.curves for run in runs] for runs in (case.references, row.runs))
    names = [_telling_curve(case), *_ALWAYS_DRAWN]
    if row.changes:
        names += [name for name in CURVES if name not in _APART and _adds_something(name, case)]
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


def _replica_distance(case: Case, charts: Charts) -> Chart | None:
    old, new = [case.reference.curves], [case.mutant.curves]
    return charts.overlay("replica_distance", old, new, case.row.first_step)


def _by_rank(case: Case, charts: Charts) -> list[Chart]:
    """For each curve, a chart of the reference's ranks and one of the mutant's."""
    return [
        chart
        for name, title in (("loss", "Training loss"), ("grad_norm", "Gradient norm"))
        for side, run in (("reference", case.reference), ("mutant", case.mutant))
        for chart in charts.by_rank(name, run.ranks, f"{title} of each rank, {side}")
    ]


def _telling_curve(case: Case) -> str:
    """The row's choice, unless the sides coincide in it, as under a clip that always binds."""
    chosen, step = case.row.telling_curve, case.row.first_step or 0
    if chosen == "grad_norm":  # the norm that the sentence quotes may be the one before the clip
        for name in (chosen, "grad_norm_before_clip"):
            if curve(case.reference, name).get(step) != curve(case.mutant, name).get(step):
                return name
    if not case.row.changes or case.reference.curves.get(chosen) != case.mutant.curves.get(chosen):
        return chosen
    return next((name for name in _STAND_INS if _adds_something(name, case)), chosen)


def _adds_something(name: str, case: Case) -> bool:
    old, new = case.reference.curves, case.mutant.curves
    return old.get(name) != new.get(name) and any(new[name].y) if name in new else False
