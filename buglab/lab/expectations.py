"""Read and write the file of expected verdicts, and compare a run with it."""

import codecs
import csv
import hashlib
import io
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from buglab.errors import UsageError, unknown_name
from buglab.lab.plan import LOOPS
from buglab.lab.results import VERDICTS, Results, Row
from buglab.mutation.catalogue import CATALOGUE
from buglab.version import VERSION

COLUMNS = ("loop", "mutant", "device", "precision", "verdict")
CATALOGUE_COLUMN = "catalogue"
Key = tuple[str, str, str, str]
_UNKNOWN = "the file is from a version of buglab that did not have these mutants"
_NOW_RUNS = "the file is from a version of buglab that skipped these mutants"
# In release 0.1, buglab's own replay of this mutant raised a warning that the script does not.
_RELEASE_0_1, _FALSELY_WARNED = "id_ee1dc0cf", "autocast-around-loop"
_FALSE_WARNING = f"release 0.1 wrongly reported a warning for {_FALSELY_WARNED}"


@dataclass(frozen=True)
class Expected:
    verdicts: dict[Key, str]
    # The file was written with this version's mutants and loops, so it should list every trial.
    is_current: bool = True
    false_warnings: frozenset[Key] = frozenset()  # rows that may say `warning` for `silent`


@dataclass
class Outcome:
    checked: int = 0
    changed: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)


def catalogue_id() -> str:
    """Identify this release's mutants and loops. The prefix keeps spreadsheets from parsing it."""
    names = " ".join([VERSION, *sorted(CATALOGUE), *sorted(LOOPS)])
    return f"id_{hashlib.sha256(names.encode()).hexdigest()[:8]}"


def to_csv(results: Results, earlier: Expected | None = None) -> str:
    """For a device that this machine lacks, only the `earlier` verdicts are written."""
    absent = {(e.loop, e.device, e.precision) for e in results.experiments if e.skipped}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*COLUMNS, CATALOGUE_COLUMN])
    catalogue = catalogue_id()
    for row in results.results:
        verdict: str | None = row.verdict
        if (row.loop, row.device, row.precision) in absent:
            verdict = None if earlier is None else earlier.verdicts.get(_key(row))
        if verdict:
            # A spreadsheet would take a leading sign for a formula.
            loop = f"'{row.loop}" if row.loop[:1] in "=+-@" else row.loop
            writer.writerow([loop, *_key(row)[1:], verdict, catalogue])
    return text.getvalue()


def read(path: Path) -> Expected:
    """Read the file, also after a spreadsheet has changed its encoding, separator or order."""
    try:
        text = _composed(_decode(path.read_bytes()))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    header, rows = _table(text, path)
    expected: dict[Key, str] = {}
    catalogues, false_warnings = set(), set()
    for number, cells in rows:
        named = dict(zip(header, cells, strict=False))
        catalogues.add(catalogue := named.get(CATALOGUE_COLUMN, "").lower())
        loop, mutant, device, precision, verdict = (named.get(name, "") for name in COLUMNS)
        if missing := [name for name in COLUMNS if not named.get(name)]:
            raise UsageError(f"{path}:{number}: the row has no {missing[0]}")
        if verdict.lower() not in VERDICTS:
            raise UsageError(f"{path}:{number}: {unknown_name('verdict', verdict, VERDICTS)}")
        key = loop.removeprefix("'"), mutant, device.lower(), precision.lower()
        if expected.setdefault(key, verdict.lower()) != verdict.lower():
            raise UsageError(f"{path}:{number}: {_name(key)} is listed twice, with two verdicts")
        if (catalogue, _entry(key), expected[key]) == (_RELEASE_0_1, _FALSELY_WARNED, "warning"):
            false_warnings.add(key)
    if not expected:
        raise UsageError(f"{path} lists no verdicts")
    return Expected(expected, catalogues == {catalogue_id()}, frozenset(false_warnings))


def check(results: Results, expected: Expected, is_partial: bool) -> Outcome:
    """`is_partial`: the run was asked to leave some mutants or loops out."""
    absent = {(e.loop, e.device, e.precision): e.skipped for e in results.experiments if e.skipped}
    measured = {
        _key(row): row.verdict
        for row in results.results
        if (row.loop, row.device, row.precision) not in absent
    }
    left_out = {
        (e.loop, name, e.device, e.precision) for e in results.experiments for name in e.left_out
    }
    listed = expected.verdicts
    if not expected.is_current:
        listed = _following_new_sites(listed, measured)
    devices = {key[2] for key in listed}
    outcome, unchecked = Outcome(), Counter[str]()
    for key, verdict in measured.items():
        if key[2] not in devices:
            unchecked[f"the file has no rows for {key[2]}, so nothing is expected there"] += 1
        elif key not in listed and not expected.is_current:
            unchecked[_UNKNOWN] += 1
        elif key not in listed and key[0] in LOOPS and _entry(key) in LOOPS[key[0]].left_to_all():
            unchecked["only --all runs these, and the file lacks them"] += 1
        elif not expected.is_current and listed[key] == "skipped" != verdict:
            unchecked[_NOW_RUNS] += 1
        elif key in expected.false_warnings and verdict == "silent":
            unchecked[_FALSE_WARNING] += 1
        else:
            outcome.checked += 1
            if listed.get(key) != verdict:
                was = listed.get(key, "no such row")
                outcome.changed.append(f"{_name(key)}: expected {was}, got {verdict}")
    for key in (key for key in listed if key not in measured):
        if reason := absent.get((key[0], *key[2:])):
            unchecked[reason] += 1
        elif (key[0], _entry(key), *key[2:]) in left_out:
            unchecked["the default run leaves these out; add --all"] += 1
        elif is_partial:
            unchecked["not part of this run"] += 1
        else:
            outcome.changed.append(f"{_name(key)}: expected {listed[key]}, got no such row")
    outcome.not_checked = [f"{rows:,} not checked: {why}" for why, rows in unchecked.items()]
    return outcome


def _following_new_sites(listed: Mapping[Key, str], measured: Mapping[Key, str]) -> dict[Key, str]:
    """Rename the rows of mutants whose `@` suffix has changed since the file was written.

    The file does not say which call site it meant, so one that still has its verdict is preferred.
    A skipped row, such as one for code that never ran, is dropped if its site no longer exists.
    """
    sites: dict[Key, list[Key]] = defaultdict(list)
    for key in measured:
        sites[key[0], _entry(key), key[2], key[3]].append(key)
    renamed = {key: verdict for key, verdict in listed.items() if key in measured}
    gone = [(key, verdict) for key, verdict in listed.items() if key not in measured]
    for key, verdict in sorted(gone, key=lambda row: row[1] == "skipped"):
        found = sites.get((key[0], _entry(key), key[2], key[3]), [])
        # Two names with suffixes are two different sites.
        candidates = [s for s in found if s not in renamed and _entry(key) in (key[1], s[1])]
        if candidates or not found or verdict != "skipped":
            renamed[min(candidates, key=lambda site: measured[site] != verdict, default=key)] = (
                verdict
            )
    return renamed


def _entry(key: Key) -> str:
    return key[1].partition("@")[0]


def _key(row: Row) -> Key:
    return _composed(row.loop), _composed(row.mutant), row.device, row.precision


def _composed(text: str) -> str:
    """macOS may spell the accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", text)


def _name(key: Key) -> str:
    return f"{key[1]} on {key[0]} ({key[2]}, {key[3]})"


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _table(text: str, path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    for separator in ",;\t":
        try:
            parsed = list(
                csv.reader(
                    io.StringIO(text.rstrip("\x1a"), newline=None),
                    delimiter=separator,
                    skipinitialspace=True,
                )
            )
        except csv.Error:
            continue
        stripped = ([cell.strip() for cell in cells] for cells in parsed)
        rows = [(number, cells) for number, cells in enumerate(stripped, 1) if any(cells)]
        # Some programs put a title or a `sep=` line above the header.
        for index, (_, cells) in enumerate(rows[:3]):
            header = [cell.lower() for cell in cells]
            if set(COLUMNS) <= set(header):
                return header, rows[index + 1 :]
    raise UsageError(f"{path} is not a table with the columns {', '.join(COLUMNS)}")
