"""The page of `buglab check --out`."""

from collections.abc import Sequence
from pathlib import Path

from buglab.analysis.findings import Finding
from buglab.analysis.overview import Overview
from buglab.analysis.overview_wording import overview_lines
from buglab.analysis.run import Run
from buglab.lab.curves import curves_of
from buglab.output_files import write_files
from buglab.report.charts import CURVES, Charts
from buglab.report.html import render_page


def write_check_page(
    path: Path,
    run: Run,
    findings: Sequence[Finding],
    overview: Overview,
    *,
    suppressed: int,
    not_reached: Sequence[str],
    notes: Sequence[str],
    undecided: str | None,  # why the run is neither passed nor failed
) -> None:
    charts, curves = Charts(), curves_of(run)
    if "kept_steps" in curves and not any(curves["kept_steps"].y):
        del curves["kept_steps"]
    drawn = [
        charts.add(CURVES[name], [("reference", CURVES[name], [curves[name]])])
        for name in dict.fromkeys(["loss", *CURVES])
        if name in curves and curves[name].x
    ]
    lines = [*overview_lines(overview), *(("not reached", each) for each in not_reached)]
    page = render_page(
        "check.html",
        charts,
        run=run,
        findings=findings,
        suppressed=suppressed,
        lines=[*lines, *(("note", note) for note in notes)],
        undecided=undecided,
        charts_drawn=drawn,
    )
    write_files({path: page})
