"""`report`: render stored results again, merging several runs."""

from collections.abc import Sequence
from pathlib import Path

from buglab.lab.results import Results
from buglab.report import results_file
from buglab.report.merging import merge
from buglab.report.outputs import write_outputs


def report(runs: Sequence[Path], out: Path | None) -> tuple[Results, Path]:
    """With no `out`, write beside the first run. Returns the results, and the path of the page."""
    results = merge([results_file.load(path) for path in runs])
    if out is not None:
        return results, write_outputs(results, out)
    # The stored results stay as they are: they may hold fields from a later version.
    folder = runs[0] if runs[0].is_dir() else runs[0].parent
    return results, write_outputs(results, folder, with_results=False)
