"""The tables of verdicts that the page, the summary and the terminal all show.

In the crib sheet, a core mistake has a cell for each device and precision. The cells come from one
loop where possible, so that nothing else differs between them. A further mistake has one cell, for
its most misleading verdict. A second table compares optimizers, with and without clipping.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from buglab.analysis.wording import count, figure
from buglab.lab.claims.cases import Case, Setting, cases_of, listed, setting_of
from buglab.lab.claims.judging import THE_EIGHT
from buglab.lab.results import Experiment, Observation, Results, Row, Series, Trait
from buglab.mutation.catalogue import FAMILY_OF, Family
from buglab.report import wording
from buglab.report.charts import separation
from buglab.report.wording import harm, label

Column = tuple[str, str]  # a device and a precision
CONTROLS = "Valid edits, as controls"
_HEADINGS = (*Family, "Other", CONTROLS)
_BY_INTEREST = ("silent", "warning", "crash", "inconclusive", "equivalent", "dormant")


class Condition(NamedTuple):
    optimizer: str
    clip: str

    def __str__(self) -> str:
        return f"{self.optimizer} with {self.clip}"


def condition_of(experiment: Experiment) -> Condition | None:
    if experiment.traits is None:
        return None
    optimizer = "Adam" if Trait.ADAPTIVE in experiment.traits else "SGD"
    return Condition(optimizer, "clipping" if Trait.CLIP in experiment.traits else "no clipping")


def _script_of(experiment: Experiment) -> Setting:
    return experiment.variant_of or experiment.loop, experiment.device, experiment.precision


def _variants(results: Results) -> dict[Setting, dict[Condition, Experiment]]:
    """The scripts that ran under several conditions."""
    scripts: dict[Setting, dict[Condition, Experiment]] = defaultdict(dict)
    for each in results.experiments:
        if condition := condition_of(each):
            scripts[_script_of(each)].setdefault(condition, each)
    return {script: dict(sorted(each.items())) for script, each in scripts.items() if len(each) > 1}


class LoopNames:
    """Names the loop, device and precision of trials, leaving out what all of them share."""

    def __init__(self, results: Results) -> None:
        self._cases = cases_of(results)
        self._settings = {setting_of(case.row) for case in self._cases}
        self._variants = _variants(results)

    def __len__(self) -> int:
        return len(self._settings)

    def name(self, setting: Setting) -> str:
        loop, device, precision = setting
        devices = {each[1] for each in self._settings}
        precisions = {each[2] for each in self._settings if each[0] == loop}
        parts = loop, device * (len(devices) > 1), precision * (len(precisions) > 1)
        return " ".join(filter(None, parts))

    def of_row(self, row: Row) -> str:
        return self.name(setting_of(row))

    def of(self, *cases: Case) -> str:
        """Say where these trials of one mutant ran: "amp fp16 and spiral (Adam with clipping)"."""
        scripts: dict[Setting, list[Case]] = defaultdict(list)
        for case in cases:
            script = _script_of(case.experiment)
            scripts[script if script in self._variants else setting_of(case.row)].append(case)
        names = []
        for script, own in scripts.items():
            of_loop = {each for each in self._settings if each[0] == script[0]}
            name = script[0] if of_loop <= scripts.keys() else self.name(script)
            words = self._conditions(own) if script in self._variants else ""
            names.append(f"{name} ({words})" if words else name)
        return listed(names)

    def _conditions(self, cases: list[Case]) -> str:
        """The fewest words that set these trials apart from the mutant's others on their script."""
        trial = cases[0].row.mutant, _script_of(cases[0].experiment)
        others = (c for c in self._cases if (c.row.mutant, _script_of(c.experiment)) == trial)
        chosen, tried = (
            sorted({condition for case in each if (condition := condition_of(case.experiment))})
            for each in (cases, others)
        )
        if chosen == tried and not all(case.experiment.variant_of for case in cases):
            return ""
        for word in chosen[0] if chosen[1:] else ():
            if chosen == [condition for condition in tried if word in condition]:
                return word
        return ", or ".join(map(str, chosen))


@dataclass(frozen=True)
class ConditionsMap:
    loop: str
    metric: str
    columns: dict[Condition, Experiment]
    mistakes: dict[str, list[Case]]

    @property
    def sentence(self) -> str:
        # Trials with no effect are left out: a misplaced clip cannot matter without clipping.
        varying = [
            name
            for name, cases in self.mistakes.items()
            if len({label(case.row) for case in cases} - {"equivalent", "dormant"}) > 1
        ]
        if not varying:
            return "Where a mistake has an effect, its verdict is the same in every column."
        return f"The verdict on {listed(varying)} depends on the optimizer or on clipping."


def conditions_map(results: Results) -> ConditionsMap | None:
    """The table for the first loop that ran with several optimizers or clipping settings."""
    core = [case for case in cases_of(results) if case.row.group == "core"]
    for (loop, _, _), columns in _variants(results).items():
        mistakes: dict[str, list[Case]] = defaultdict(list)
        for experiment in columns.values():
            for case in (case for case in core if case.experiment is experiment):
                mistakes[case.row.mutant].append(case)
        if whole := {name: each for name, each in mistakes.items() if len(each) == len(columns)}:
            return ConditionsMap(loop, next(iter(columns.values())).metric, columns, whole)
    return None


def loss_or_reason(case: Case) -> str:
    return final_losses(case.row.runs) if case.row.changes else harm(case)


def final_losses(runs: Sequence[Observation]) -> str:
    """The range of the runs' final losses, and the number of seeds."""
    measures = [run.measures for run in runs]
    finite = [m.final_loss for m in measures if m.loss_is_finite and m.final_loss is not None]
    ends = [figure(extreme(finite), 3) for extreme in (min, max)] if finite else []
    ends[1:] = ["NaN"] if len(finite) < len(runs) else ends[1:]
    return f"{' to '.join(dict.fromkeys(ends))} ({count(len(runs), 'seed')})"


@dataclass(frozen=True)
class Cell:
    label: str
    text: str  # what happened, or why nothing could
    case: Case | None = None
    where: str = ""  # its loop, if that is not the one that the table names

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.label} {self.where}".rstrip(), self.text)))


@dataclass(frozen=True)
class Line:
    lead: Case  # a trial with its most misleading verdict, which the headline counts
    cells: list[Cell]
    elsewhere: list[Cell]  # the verdicts of its other trials, where they differ

    @property
    def name(self) -> str:
        return self.lead.row.mutant

    @property
    def suffix(self) -> str:
        return " (control)" if self.lead.row.group == "control" else ""

    @property
    def is_of_the_eight(self) -> bool:
        return self.lead.experiment.built_in and self.lead.row.entry in THE_EIGHT


@dataclass(frozen=True)
class CribSheet:
    loop: Experiment | None  # that the core mistakes' cells come from
    columns: list[Column]  # each precision on each device
    core: dict[str, list[Line]]  # by family, and then the controls
    further: dict[str, list[Line]]
    not_run: dict[str, str]  # why a mutant has no line
    skipped: list[str]  # a sentence for each device that could not be used

    @property
    def devices(self) -> list[str]:
        return list(dict.fromkeys(device for device, _ in self.columns))

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(precision for _, precision in self.columns))

    @property
    def headings(self) -> list[str]:
        names = (f"{d * (len(self.devices) > 1)} {p}".strip() for d, p in self.columns)
        return [name or "verdict" for name in names]

    @property
    def core_lines(self) -> list[Line]:
        return list(itertools.chain(*self.core.values()))

    @property
    def further_lines(self) -> list[Line]:
        return list(itertools.chain(*self.further.values()))

    @property
    def the_eight(self) -> list[str]:
        return [line.name for line in self.core_lines if line.is_of_the_eight]

    @property
    def origin(self) -> str:
        if self.loop is None:
            return ""
        traits, condition = self.loop.traits or (), condition_of(self.loop)
        parts = [*(condition or ()), *(t for t in (Trait.DROPOUT, Trait.BATCH_NORM) if t in traits)]
        words = listed(parts).replace("Adam", "an Adam-type optimizer")
        with_ = f", with {words}" if parts and self.loop.built_in else ""
        on = f" on {listed(map(str.upper, self.devices))}" if all(self.devices) else ""
        return f"Measured{on} in the `{self.loop.loop}` loop{with_}."


def crib_sheet_of(results: Results) -> CribSheet:
    loop_names, cases = LoopNames(results), cases_of(results)
    counted = set(map(id, results.counted))
    trials: dict[str, list[Case]] = defaultdict(list)
    for case in (case for case in cases if id(case.row) in counted):
        trials[case.row.mutant].append(case)
    rows: dict[str, list[Row]] = defaultdict(list)
    for row in results.results:
        rows[row.mutant].append(row)

    in_table = [case for case in cases if case.row.group in ("core", "control")]
    loop = _main_loop(in_table)
    devices = sorted({case.row.device for case in in_table})
    columns = list(itertools.product(devices, dict.fromkeys(c.row.precision for c in in_table)))
    core, further = [], []
    for name, own in trials.items():
        hardest_to_notice = min((wording.label(case.row) for case in own), key=wording.LABELS.index)
        lead = best_example([case for case in own if wording.label(case.row) == hardest_to_notice])
        if loop and lead.row.group in ("core", "control"):
            cells = [_cell(own, rows[name], column, loop.loop, loop_names) for column in columns]
            core.append(Line(lead, cells, _elsewhere(own, cells, loop_names)))
        else:
            cell = _measured(lead, _where([lead], own, loop_names))
            further.append(Line(lead, [cell], _elsewhere(own, [cell], loop_names)))
    not_run = {name: _absent(own).text for name, own in rows.items() if name not in trials}
    return CribSheet(
        loop, columns, _by_family(core), _by_family(further), not_run, _skipped_devices(results)
    )


def best_example(cases: Sequence[Case]) -> Case:
    """The trial to show first: a silent one, then one that looks better, then the clearest."""

    def effect(case: Case) -> float:
        old, new = case.reference.curves, case.mutant.curves
        names = (case.row.telling_curve, "validation_loss")
        return max(separation(old.get(n, Series()), new.get(n, Series())) for n in names)

    return min(
        cases,
        key=lambda c: (_BY_INTEREST.index(c.row.verdict), c.row.looks != "better", -effect(c)),
    )


def _main_loop(cases: Sequence[Case]) -> Experiment | None:
    """The loop that ran on the most devices and precisions, and then shows the most mistakes."""

    def reach(experiment: Experiment) -> tuple[int, int]:
        own = [case.row for case in cases if case.row.loop == experiment.loop]
        return len(set(map(setting_of, own))), sum(row.verdict != "dormant" for row in own)

    return max({case.row.loop: case.experiment for case in cases}.values(), key=reach, default=None)


def _cell(
    trials: list[Case], rows: list[Row], column: Column, loop: str, loop_names: LoopNames
) -> Cell:
    here = [case for case in trials if setting_of(case.row)[1:] == column]
    if own := [case for case in here if case.row.loop == loop]:
        return _measured(own[0])
    if here:
        case = best_example(here)
        return _measured(case, f"on {loop_names.of(case)}")
    absent = [row for row in rows if setting_of(row)[1:] == column]
    return _absent(sorted(absent, key=lambda row: row.loop != loop))


def _measured(case: Case, where: str = "") -> Cell:
    return Cell(wording.qualified_label(case.row), wording.harm(case), case, where)


def _absent(rows: Sequence[Row]) -> Cell:
    """A cell that says why none of these rows has a verdict to count."""
    if same_as := next((row.same_as for row in rows if row.verdict != "skipped"), ""):
        return Cell("counted once", f"it is the same patch as {same_as}")
    if row := next(filter(wording.is_not_applicable, rows), None):
        return Cell(wording.label(row), re.sub(r"^not applicable: | \(\S+:\d+\)$", "", row.reason))
    return Cell("not run", rows[0].reason if rows else "this run did not include the trial")


def _outcome(case: Case) -> tuple[str, str]:
    has_reason = case.row.verdict in ("dormant", "inconclusive")
    return wording.label(case.row), case.row.reason if has_reason else ""


def _elsewhere(trials: list[Case], cells: list[Cell], loop_names: LoopNames) -> list[Cell]:
    """The outcomes that the cells do not show, each with the trials that had it."""

    def key(case: Case) -> tuple[object, ...]:
        return *_outcome(case), len(cells) > 1 and setting_of(case.row)[1:]

    shown = {key(cell.case) for cell in cells if cell.case}
    groups: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in trials:
        if key(case) not in shown:
            groups[_outcome(case)].append(case)
    cells = []
    for (_, reason), alike in sorted(groups.items(), key=lambda g: wording.LABELS.index(g[0][0])):
        case = best_example(alike)
        cells.append(
            Cell(wording.qualified_label(case.row), reason, case, _where(alike, trials, loop_names))
        )
    return cells


def _where(some: list[Case], trials: list[Case], loop_names: LoopNames) -> str:
    if len(loop_names) < 2:
        return ""
    better = [case for case in trials if case.row.looks == "better"]
    is_only = some[0].row.looks == "better" and len(better) == len(some) < len(trials)
    return f"{'only ' * is_only}on {loop_names.of(*some)}"


def _by_family(lines: Iterable[Line]) -> dict[str, list[Line]]:
    families: dict[str, list[Line]] = {heading: [] for heading in _HEADINGS}
    for line in lines:
        row = line.lead.row
        family = CONTROLS if row.group == "control" else FAMILY_OF.get(row.entry, "Other")
        families[family].append(line)
    order = {name: index for index, name in enumerate(FAMILY_OF)}
    return {
        heading: sorted(own, key=lambda line: order.get(line.lead.row.entry, len(order)))
        for heading, own in families.items()
        if own
    }


def _skipped_devices(results: Results) -> list[str]:
    used = {each.device for each in results.experiments if not each.skipped}
    loops: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in results.experiments:
        if each.skipped:
            loops[each.device, each.skipped].append(each.loop)
    return [
        f"{device} skipped{f' on {listed(names)}' if device in used else ''}: {reason}"
        for (device, reason), names in loops.items()
    ]
