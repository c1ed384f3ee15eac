"""The four files that a lab run leaves."""

from collections.abc import Callable
from pathlib import Path

from buglab.lab.results import Results
from buglab.output_files import PAGE_NAME, Output, lab_outputs, require_replaceable, write_files
from buglab.report import results_file
from buglab.report.lab_page import lab_page
from buglab.report.markdown import summary_markdown
from buglab.report.tables import as_csv

_RENDERERS: dict[Output, Callable[[Results], str]] = {
    Output.RESULTS: results_file.dumps,
    Output.RESULTS_TABLE: as_csv,
    Output.SUMMARY: summary_markdown,
    Output.PAGE: lab_page,
}


def write_outputs(results: Results, out: Path, *, with_results: bool = True) -> Path:
    """Write the page, the tables and, if asked, `results.json`. Returns the path of the page."""
    files = lab_outputs(out, with_results=with_results)
    require_replaceable(files)
    write_files({path: _RENDERERS[kind](results) for path, kind in files.items()})
    return out / PAGE_NAME
