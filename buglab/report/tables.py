"""The results as pandas tables: one line for each row, and the matrix."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from buglab.lab.claims.cases import Setting, setting_of
from buglab.lab.results import Measures, Results, Row
from buglab.report import wording
from buglab.report.printable import printable

GROUPS = {"core": "Core mistakes", "further": "Further mistakes", "control": "Controls"}
_OF_ROW = (
    *("loop", "mutant", "device", "precision", "verdict", "looks", "first_step", "file", "line"),
    *("tests", "cell", "entry", "group", "tests_status", "sentence", "reason"),
)
_OF_RUN = tuple(field.name for field in dataclasses.fields(Measures) if field.name != "leak")
_DERIVED = ("cause", "rules", "reference_final_loss")


@dataclass(frozen=True)
class Matrix:
    columns: list[Setting]  # those that were run
    groups: dict[str, dict[str, list[Row | None]]]  # by group, then by mutant
    not_run: dict[str, list[Row]]  # mutants with nothing but skipped rows
    skipped: dict[tuple[str, str], list[Setting]]  # by device and reason

    @cached_property
    def mutants(self) -> dict[str, list[Row | None]]:
        return {name: rows for group in self.groups.values() for name, rows in group.items()}

    @property
    def names_device(self) -> bool:
        return len({device for _, device, _ in self.columns}) > 1

    def heading(self, column: Setting) -> str:
        loop, device, precision = column
        return " ".join(filter(None, (loop, device if self.names_device else "", precision)))


def table_of(results: Results) -> pd.DataFrame:
    references = {setting_of(each): each.references for each in results.experiments}
    lines = []
    for row in results.results:
        line: dict[str, Any] = {name: getattr(row, name) for name in _OF_ROW}
        line |= {name: getattr(run.measures, name) for run in row.runs[:1] for name in _OF_RUN}
        line["cause"] = row.changes[0].cause if row.changes else None
        line["rules"] = " ".join(row.rules)
        reference = row.reference or next(iter(references.get(setting_of(row), ())), None)
        line["reference_final_loss"] = reference and reference.measures.final_loss
        lines.append(line)
    return pd.DataFrame(lines, columns=[*_OF_ROW, *_DERIVED, *_OF_RUN], dtype=object)


def as_csv(results: Results) -> str:
    table = table_of(results)
    lines = [list(map(_inert, line)) for line in table.itertuples(index=False)]
    safe = pd.DataFrame(lines, columns=table.columns, dtype=object)
    return safe.to_csv(index=False, lineterminator="\n")


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def matrix_of(results: Results) -> Matrix:
    skipped: dict[tuple[str, str], list[Setting]] = {}
    for each in results.experiments:
        if each.skipped:
            skipped.setdefault((each.device, each.skipped), []).append(setting_of(each))
    absent = {setting for settings in skipped.values() for setting in settings}
    settings = dict.fromkeys(
        [*map(setting_of, results.experiments), *map(setting_of, results.results)]
    )
    loops = list(dict.fromkeys(loop for loop, _, _ in settings))
    parents = {
        each.loop: each.variant_of for each in results.experiments if each.variant_of in loops
    }
    loops = sorted(loops, key=lambda loop: loops.index(parents.get(loop) or loop))
    columns = sorted(
        (setting for setting in settings if setting not in absent),
        key=lambda setting: (setting[1], loops.index(setting[0])),
    )

    by_mutant: dict[str, dict[Setting, Row]] = {}
    for row in results.results:
        by_mutant.setdefault(row.mutant, {})[setting_of(row)] = row
    groups: dict[str, dict[str, list[Row | None]]] = {group: {} for group in GROUPS}
    not_run = {}
    for name, rows in by_mutant.items():
        if ran := [row for row in rows.values() if row.verdict != "skipped"]:
            group = ran[0].group if ran[0].group in GROUPS else "further"
            groups[group][name] = [rows.get(column) for column in columns]
        else:
            not_run[name] = sorted(rows.values(), key=lambda r: not wording.is_not_applicable(r))
    return Matrix(
        columns, {group: rows for group, rows in groups.items() if rows}, not_run, skipped
    )
