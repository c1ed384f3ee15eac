"""The page of `buglab diff --out`."""

from collections.abc import Sequence
from pathlib import Path

from buglab.analysis.compare import Cause, Comparison
from buglab.analysis.findings import Finding
from buglab.analysis.run import Run
from buglab.lab.curves import curves_of, gaps_between
from buglab.output_files import write_files
from buglab.report.charts import CURVES, Charts
from buglab.report.html import render_page

_TELLING = {
    Cause.GRADIENT: "grad_norm",
    Cause.LR: "lr",
    Cause.UPDATE: "weight_distance",
    Cause.INITIAL_WEIGHTS: "weight_distance",
    Cause.EVALUATION: "validation_loss",
    Cause.MEMORY: "memory",
}


def write_diff_page(
    path: Path,
    old: Run,
    new: Run,
    comparison: Comparison,
    old_label: str,
    new_label: str,
    findings: Sequence[Finding],
) -> None:
    first, charts = comparison.first, Charts()
    step = first.step if first else None
    before = curves_of(old, keep=step)
    after = curves_of(new, keep=step) | gaps_between(old, new, keep=step)
    names = dict.fromkeys([_TELLING.get(first.cause, "loss") if first else "loss", *CURVES])
    if not any(any(side["kept_steps"].y) for side in (before, after) if "kept_steps" in side):
        del names["kept_steps"]
    drawn = (charts.overlay(name, [before], [after], step, ("old", "new")) for name in names)
    page = render_page(
        "diff.html",
        charts,
        comparison=comparison,
        sides=[("old", old_label, old), ("new", new_label, new)],
        findings=findings,
        charts_drawn=[chart for chart in drawn if chart],
    )
    write_files({path: page})
