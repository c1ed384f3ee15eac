"""Combine several runs into one, such as a CPU run and a GPU run, or the shards of a run."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from buglab.errors import UsageError
from buglab.lab.claims.cases import Setting, listed, setting_of
from buglab.lab.results import Experiment, Results, Row, Shard
from buglab.mutation.catalogue import CATALOGUE
from buglab.report.wording import is_not_applicable


def merge(runs: Sequence[Results]) -> Results:
    """Of two rows for one trial, keep the one that measured more, or else the later one."""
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
    """Attach the row's own reference if the merged one, from another machine, has other numbers."""
    if row.reference or not (row.runs and own and kept and own.references and kept.references):
        return row
    mine, theirs = own.references[0], kept.references[0]
    if mine.measures.weights_digest == theirs.measures.weights_digest:
        return row
    return dataclasses.replace(row, reference=mine)


def _joined(texts: Iterable[str], separator: str) -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))


def pooled(shards: Sequence[Shard]) -> list[Shard]:
    """Drop duplicate shards, and refuse shards of one run that ran different source code."""
    for parts in _by_run(shards).values():
        seen: dict[str, Shard] = {}
        for shard in parts:
            for name, digest in shard.sources.items():
                if (other := seen.setdefault(name, shard)).sources[name] != digest:
                    raise UsageError(
                        f"shards {other.index}/{other.total} and {shard.index}/{shard.total} ran "
                        f"different versions of {name}; run them again on the same source"
                    )
    unique = {(shard.command, shard.total, shard.index): shard for shard in shards}
    return [unique[key] for key in sorted(unique)]


def missing_shards(results: Results) -> str:
    """A sentence for each run that lacks some, or nothing where every shard is there."""
    runs, sentences = _by_run(results.shards), []
    for (command, total), parts in runs.items():
        present = {shard.index for shard in parts}
        if missing := [f"{index}/{total}" for index in range(1, total + 1) if index not in present]:
            noun, verb = ("Shards", "are") if missing[1:] else ("Shard", "is")
            of_run = f' of "{command}"' if len(runs) > 1 else ""
            sentences.append(f"{noun} {listed(missing)}{of_run} {verb} missing.")
    return " ".join([*sentences, "These results are incomplete."]) if sentences else ""


def _by_run(shards: Sequence[Shard]) -> dict[tuple[str, int], list[Shard]]:
    runs = defaultdict(list)
    for shard in shards:
        runs[shard.command, shard.total].append(shard)
    return runs
