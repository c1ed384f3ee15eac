"""Several runs as one: a CPU run and a GPU run, or the shards of a run."""

import dataclasses
from collections.abc import Iterable, Sequence

from buglab.lab.claims.cases import Setting, setting_of
from buglab.lab.results import Experiment, Results, Row
from buglab.mutation.catalogue import CATALOGUE
from buglab.report.shards import pooled
from buglab.report.wording import is_not_applicable


def merge(runs: Sequence[Results]) -> Results:
    """Of two rows for one trial, the one that measured more wins, and then the later one."""
    if len(runs) == 1:
        return runs[0]
    experiments: dict[Setting, Experiment] = {}
    for experiment in (each for run in runs for each in run.experiments):
        known = experiments.get(setting_of(experiment), experiment)
        experiments[setting_of(experiment)] = max(
            experiment, known, key=lambda each: (not each.skipped, len(each.references))
        )

    rows: dict[tuple[str, Setting], Row] = {}
    for run in runs:
        own = {setting_of(experiment): experiment for experiment in run.experiments}
        for row in run.results:
            setting = setting_of(row)
            row = _with_its_reference(row, own.get(setting), experiments.get(setting))
            rows[row.mutant, setting] = max(row, rows.get((row.mutant, setting), row), key=_worth)

    order = {name: index for index, name in enumerate(CATALOGUE)}  # shards deal the mutants out
    keys = dict.fromkeys(key for run in runs for key in run.environment)
    return Results(
        environment={
            key: _joined((run.environment.get(key, "") for run in runs), "; ") for key in keys
        },
        command=_joined((line for run in runs for line in run.command.splitlines()), "\n"),
        seconds=sum(run.seconds for run in runs),
        tests_command=_joined((run.tests_command for run in runs), "\n"),
        shards=pooled([shard for run in runs for shard in run.shards]),
        experiments=list(experiments.values()),
        results=sorted(rows.values(), key=lambda row: order.get(row.entry, len(order))),
    )


def _worth(row: Row) -> tuple[bool, bool, bool]:
    return row.verdict != "skipped", is_not_applicable(row), bool(row.tests_status)


def _with_its_reference(row: Row, own: Experiment | None, kept: Experiment | None) -> Row:
    """Another machine's reference has other numbers, and must not be drawn beside this row."""
    if row.reference or not (row.runs and own and kept and own.references and kept.references):
        return row
    mine, theirs = own.references[0], kept.references[0]
    if mine.measures.weights_digest == theirs.measures.weights_digest:
        return row
    return dataclasses.replace(row, reference=mine)


def _joined(texts: Iterable[str], separator: str) -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))
