"""`results.json`: writes it, reads it back with every type checked, and merges several."""

import dataclasses
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, get_args, get_origin

from buglab.comparison import Shown
from buglab.errors import UsageError
from buglab.lab.claims.cases import Setting, listed, setting_of
from buglab.lab.results import (
    FORMAT,
    LOOKS,
    MOST_SHARDS,
    Experiment,
    Results,
    Row,
    Shard,
    SkipReason,
)
from buglab.mutation.catalogue import CATALOGUE
from buglab.output_files import RESULTS_NAME
from buglab.report.wording import is_not_applicable
from buglab.trace.storage import field_types, is_trace

_SCALARS = {int, float, str, type(None)}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", float: "a number"}


class _Damaged(Exception):
    pass


def dumps(results: Results) -> str:
    return json.dumps(_plain(results), allow_nan=False, separators=(",", ":")) + "\n"


def load(dir_or_file: Path | str) -> Results:
    path = Path(dir_or_file)
    if is_trace(path):
        raise UsageError(
            f"{path} is a baseline, and `report` takes the results of `buglab run`; "
            f"for a page from a baseline, run `buglab diff {path} SCRIPT --out page.html`"
        )
    if path.is_dir():
        path /= RESULTS_NAME
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UsageError(
            f"{path} does not exist; name a directory that `buglab run --out` wrote"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not JSON: {error}") from None

    if not (isinstance(document, dict) and "results" in document and "format" in document):
        raise UsageError(f"{path} does not hold the results of `buglab run`")
    if isinstance(document["format"], int) and document["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {document['format']}, and this buglab reads up to {FORMAT}; "
            "upgrade buglab"
        )
    try:
        results: Results = _read(Results, document, "")
        _check_words(results)
        for row, stored in zip(results.results, document["results"], strict=True):
            if "skip_reason" not in stored:
                _read_types_from_text(row)
    except _Damaged as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    return results


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}


def _read(hint: Any, value: Any, where: str) -> Any:
    """A missing field gets its default, and one from a later version is passed over."""
    origin, arguments = get_origin(hint), get_args(hint)
    if type(None) in arguments:
        return None if value is None else _read(arguments[0], value, where)
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        given = _require(value, dict, where)
        return hint(
            **{
                name: _read(kind, given[name], f"{where}.{name}".lstrip("."))
                for name, kind in field_types(hint).items()
                if name in given
            }
        )
    if origin is list:
        items = _require(value, list, where)
        if set(map(type, items)) <= {arguments[0], *get_args(arguments[0])} & _SCALARS:
            return items  # the curves, which are most of the file
        return [_read(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(items)]
    if origin is dict:
        pairs = _require(value, dict, where).items()
        return {key: _read(arguments[1], item, f"{where}.{key}") for key, item in pairs}
    if isinstance(hint, type) and issubclass(hint, StrEnum):
        if value not in list(hint):
            raise _Damaged(f"{where} has the unknown {hint.__name__.lower()} {value!r}")
        return hint(value)
    if hint is float and (value is None or type(value) is int):
        return math.nan if value is None else float(value)
    return _require(value, hint, where)


def _require(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, kind):
        wanted = _KINDS.get(kind, "true or false")
        raise _Damaged(f"{where} should be {wanted}, but is {json.dumps(value)[:40]}")
    return value


def _check_words(results: Results) -> None:
    for index, row in enumerate(results.results):
        if row.looks not in (None, *LOOKS):
            raise _Damaged(f"results[{index}] has the unknown looks {row.looks!r}")
    for shard in results.shards:
        if not 1 <= shard.index <= shard.total <= MOST_SHARDS:
            raise _Damaged(f"there can be no shard {shard.index}/{shard.total}")


def _read_types_from_text(row: Row) -> None:
    """Migrate a row from the first release, which stored these facts only inside sentences."""
    if row.verdict == "skipped":
        named = (kind for kind in SkipReason if row.reason.startswith(kind))
        row.skip_reason = next(named, SkipReason.NO_DEVICE)
    raised = re.findall(r"(?m)^(?:\w+\.)*(\w*(?:Error|Exception))(?::|$)", row.error)
    row.exception = raised[-1] if raised else ""
    for change in row.changes:
        if change.detail.startswith("the mode in "):
            change.shown = Shown.MODES
        elif "digest" in change.mutant:
            change.shown = Shown.DIGESTS
    for moment in (*row.reference_timeline, *row.timeline):
        moment.skipped = moment.action == "step" and "skipped" in moment.note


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
