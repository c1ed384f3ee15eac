"""The page of `buglab check --out`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from buglab.analysis.overview import Overview, overview_lines
from buglab.analysis.run import Run
from buglab.lab.curves import curves_by_rank, curves_of
from buglab.lab.results import Series
from buglab.output_files import write_files
from buglab.report.charts import CURVES, Chart, Charts
from buglab.report.html import render_page
from buglab.report.patches import patch_lines
from buglab.rules.findings import Finding

_FIX_CURVES = ("validation_loss", "loss", "grad_norm", "lr", "kept_steps")


class ShownFix(NamedTuple):
    finding: Finding
    before: Run
    after: Run
    patch: str
    effect: str | None  # or, for one of several proven edits, why none was chosen


def write_check_page(
    path: Path,
    run: Run,
    findings: Sequence[Finding],
    overview: Overview,
    *,
    fixes: Sequence[ShownFix],
    written: Sequence[str],  # the files that now hold the fixes
    suppressed: int,
    not_reached: Sequence[str],
    notes: Sequence[str],
    undecided: str | None,  # why the run is neither passed nor failed
) -> None:
    charts, curves = Charts(), curves_of(run)
    if "kept_steps" in curves and not any(curves["kept_steps"].y):
        del curves["kept_steps"]
    by_rank = _by_rank(run, curves.pop("replica_distance", None), charts)
    drawn = [
        charts.add(CURVES[name], [("reference", CURVES[name], [curves[name]])])
        for name in dict.fromkeys(["loss", *CURVES])
        if name in curves and curves[name].x
    ]
    lines = [
        *overview_lines(overview),
        *(("not reached", each) for each in not_reached),
    ]
    page = render_page(
        "check.html",
        charts,
        run=run,
        findings=findings,
        fixes=[(fix, patch_lines(fix.patch), _before_and_after(fix, charts)) for fix in fixes],
        written=written,
        suppressed=suppressed,
        lines=[*lines, *(("note", note) for note in notes)],
        undecided=undecided,
        charts_drawn=drawn,
        by_rank=by_rank,
    )
    write_files({path: page})


def _before_and_after(fix: ShownFix, charts: Charts) -> list[Chart]:
    """The curves that the fix changes, on the first seed."""
    old, new = curves_of(fix.before), curves_of(fix.after)
    changed = [name for name in _FIX_CURVES if name in old.keys() & new and old[name] != new[name]]
    names = "with the fix", "before"
    return list(filter(None, (charts.overlay(name, [new], [old], names=names) for name in changed)))


def _by_rank(run: Run, distance: Series | None, charts: Charts) -> list[Chart]:
    drawn, ranks = [], curves_by_rank(run)
    for name in ("loss", "grad_norm"):
        drawn += charts.by_rank(name, ranks, f"{CURVES[name]}, on each rank")
    if distance is not None and distance.x:
        drawn.insert(1, charts.add(CURVES["replica_distance"], [("fit", "distance", [distance])]))
    return drawn
