"""The pages that `buglab check --out` and `buglab diff --out` write about a user's script."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buglab.analysis.overview import Overview, overview_lines
from buglab.analysis.row_sets import evaluations_of_data
from buglab.analysis.run import Run
from buglab.comparison import Cause, Comparison, Difference
from buglab.comparison.difference import are_laid_out_alike, rank_pairs
from buglab.lab.curves import curves_by_rank, curves_of, gaps_between, printed_number
from buglab.lab.results import Change, Series
from buglab.output_files import replace_outputs
from buglab.report.charts import CURVES, Chart, Charts, separation
from buglab.report.html import render_page
from buglab.report.patches import PatchLine, patch_lines
from buglab.rules.findings import Finding

_FIX_CURVES = ("validation_loss", "loss", "grad_norm", "lr", "kept_steps")
_CURVE_OF_CAUSE = {
    Cause.LR: "lr",
    Cause.EVALUATION: "validation_loss",
    Cause.MEMORY: "kept_steps",
}
# Of a chart's height: two lines that are nearer than this look like one.
_VISIBLE = 0.05
_DECADES = 8  # that a layer's bar spans, from float32's rounding up to a gap of 1
Curves = Mapping[str, Series]
EditList = Sequence[tuple[str, Sequence[PatchLine]]]  # each edit's file and line, and its patch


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
        evaluations=len(evaluations_of_data(run)),
        findings=findings,
        fixes=[(fix, patch_lines(fix.patch), _before_and_after(fix, charts)) for fix in fixes],
        written=written,
        suppressed=suppressed,
        lines=[*lines, *(("note", note) for note in notes)],
        undecided=undecided,
        charts_drawn=drawn,
        by_rank=by_rank,
    )
    replace_outputs({path: page})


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


def _bar_percent(gap: float) -> float:
    """The length of a layer's bar, on a log scale."""
    if not 0 < gap < 1:
        return 100 if gap else 0
    return max(1, 100 + 100 * math.log10(gap) / _DECADES)


def write_diff_page(
    path: Path,
    sides: Sequence[tuple[str, Run]],
    comparison: Comparison,
    findings: Sequence[Finding],
    *,
    edits: EditList = (),
    unexercised: EditList = (),
    blame: Sequence[tuple[str, EditList]] = (),
    notes: Sequence[str] = (),
) -> None:
    """`sides` are OLD and NEW, each with its label. In `blame`, edits follow their effect."""
    (old_label, old), (new_label, new) = sides
    first, charts = comparison.first, Charts()
    step, rank = (first.step, (*first.ranks, 0)[0]) if first else (None, 0)
    has_ranks, is_alike = bool(old.trace.peers or new.trace.peers), are_laid_out_alike(old, new)
    shown = list(rank_pairs(old, new))[rank]
    before = curves_of(shown[0], keep=step)
    after = curves_of(shown[1], keep=step) | (gaps_between(*shown, keep=step) if is_alike else {})
    for curves, job in ((before, old), (after, new)) if rank else ():
        curves |= {k: v for k, v in curves_of(job, keep=step).items() if k == "replica_distance"}
    leading = _leading_curve(first, before, after)
    if len(old.ranks) != len(new.ranks):  # a rank's loss differs in any case
        leading = "grad_norm" if first else None
    names = dict.fromkeys([leading or "loss", *CURVES])
    if not any(any(side["kept_steps"].y) for side in (before, after) if "kept_steps" in side):
        del names["kept_steps"]
    drawn = [charts.overlay(name, [before], [after], step, ("old", "new")) for name in names]
    if printed := printed_number(*shown, map(Change.of, comparison.differences), ()):
        leads = leading is None or (first is not None and first.cause is Cause.PRINTED)
        drawn.insert(0 if leads else 1, charts.printed(printed, ("old", "new")))
    page = render_page(
        "diff.html",
        charts,
        comparison=comparison,
        sides=[("old", old_label, old), ("new", new_label, new)],
        findings=findings,
        edits=edits,
        unexercised=unexercised,
        blame=blame,
        notes=notes,
        layer_gaps=[(name, gap, _bar_percent(gap)) for name, gap in comparison.layer_gaps.items()],
        charts_drawn=[chart for chart in drawn if chart],
        rank=rank if has_ranks else None,
        curves_show_it=bool(leading or printed),
    )
    replace_outputs({path: page})


def _leading_curve(first: Difference | None, old: Curves, new: Curves) -> str | None:
    """The curve to show first: one that visibly differs, or else one that plots the difference."""
    preferred = _CURVE_OF_CAUSE.get(first.cause, "loss") if first else "loss"
    for name in (preferred, "validation_loss", "loss", "grad_norm", "lr"):
        if name in old and name in new and separation(old[name], new[name]) > _VISIBLE:
            return name
    gaps = (name for name in ("weight_distance", "loss_gap") if name in new and any(new[name].y))
    return next(gaps, preferred if old.get(preferred) != new.get(preferred) else None)
