"""`results.json`: writing it as strict JSON, and reading it back with every type checked."""

import dataclasses
import json
import math
import re
from enum import StrEnum
from pathlib import Path
from typing import Any, get_args, get_origin

from buglab.comparison import Shown
from buglab.errors import UsageError
from buglab.lab.results import FORMAT, LOOKS, MOST_SHARDS, Results, Row, SkipReason
from buglab.output_files import RESULTS_NAME
from buglab.trace.storage import field_types, is_trace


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


_SCALARS = {int, float, str, type(None)}
_KINDS = {dict: "an object", list: "a list", str: "text", int: "an integer", float: "a number"}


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
