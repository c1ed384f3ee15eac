"""The four files that a lab run leaves."""

from pathlib import Path

from buglab.lab.results import Results
from buglab.output_files import write_files
from buglab.report import results_file
from buglab.report.lab_page import lab_page
from buglab.report.markdown import summary_markdown
from buglab.report.tables import as_csv

PAGE_NAME = "report.html"


def write_outputs(results: Results, out: Path, *, with_results: bool = True) -> Path:
    """Write the page, the tables and, if asked, `results.json`. Returns the path of the page."""
    files = {out / results_file.FILE_NAME: results_file.dumps(results)} if with_results else {}
    files[out / "results.csv"] = as_csv(results)
    files[out / "summary.md"] = summary_markdown(results)
    files[out / PAGE_NAME] = lab_page(results)
    write_files(files)
    return out / PAGE_NAME
