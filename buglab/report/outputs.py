"""Write the four files of a lab run: the page, the summary, the CSV table and the JSON."""

import csv
import dataclasses
import io
from pathlib import Path
from typing import Any

from buglab.lab.claims.cases import setting_of
from buglab.lab.results import Measures, Results
from buglab.output_files import PAGE_NAME, Output, lab_outputs, require_replaceable, write_files
from buglab.report import results_file
from buglab.report.lab_page import lab_page
from buglab.report.markdown import summary_markdown
from buglab.report.printable import printable

_ROW_COLUMNS = (
    *("loop", "mutant", "device", "precision", "verdict", "looks", "first_step", "file", "line"),
    *("tests", "cell", "entry", "group", "tests_status", "sentence", "reason"),
)
_RUN_COLUMNS = tuple(field.name for field in dataclasses.fields(Measures) if field.name != "leak")


def write_outputs(results: Results, out: Path, *, with_results: bool = True) -> Path:
    """Write the page, the tables and, if asked, `results.json`. Returns the path of the page."""
    renderers = {
        Output.RESULTS: results_file.dumps,
        Output.RESULTS_TABLE: as_csv,
        Output.SUMMARY: summary_markdown,
        Output.PAGE: lab_page,
    }
    files = lab_outputs(out, with_results=with_results)
    require_replaceable(files)
    write_files({path: renderers[kind](results) for path, kind in files.items()})
    return out / PAGE_NAME


def as_csv(results: Results) -> str:
    references = {setting_of(each): each.references for each in results.experiments}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*_ROW_COLUMNS, "cause", "rules", "reference_final_loss", *_RUN_COLUMNS])
    for row in results.results:
        reference = row.reference or next(iter(references.get(setting_of(row), ())), None)
        cells = [
            *(getattr(row, name) for name in _ROW_COLUMNS),
            row.changes[0].cause if row.changes else None,
            " ".join(row.rules),
            reference and reference.measures.final_loss,
            *(getattr(row.runs[0].measures, name) if row.runs else None for name in _RUN_COLUMNS),
        ]
        writer.writerow(map(_escape_formula, cells))
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
