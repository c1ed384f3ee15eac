"""`diff`: two runs, compared."""

from pathlib import Path

from buglab import output_files
from buglab.analysis.compare import Difference
from buglab.analysis.findings import Finding
from buglab.analysis.new_findings import only_in_new
from buglab.analysis.rules import find
from buglab.analysis.run import Run
from buglab.errors import UsageError
from buglab.execution.runner import Runner
from buglab.experiment import endings
from buglab.gate import results
from buglab.gate.diff_inputs import Live, Side
from buglab.gate.judging import Judged, judge
from buglab.gate.presenting import Presenter
from buglab.gate.suppression import Suppression


def diff_sides(
    old: Side,
    new: Side,
    *,
    exact: bool = False,
    page: Path | None = None,
    runner: Runner | None = None,
) -> results.DiffResult:
    if page is not None:
        _require_page_path(page)
    live = [side for side in (old, new) if isinstance(side, Live)]
    suppression = Suppression(live[-1].job.target) if live else None
    with endings.runner_for(runner, jobs=len(live) or 1) as runner:
        judged = judge(old, new, runner, exact=exact)

    findings, suppressed = _new_findings(judged.old, judged.new, suppression)
    comparison = judged.comparison
    if not findings:
        # After a rounding difference a new finding counts as a difference, unless it is suppressed.
        comparison.differences = [d for d in comparison.differences if d.cause != "finding"]
    if page is not None:
        _write_page(page, judged, old.label, new.label, findings)
    shown_old, shown_new = _presenter(old, new), _presenter(new, old)
    notes = [note for side in live for note in side.notes] + judged.notes
    return results.DiffResult(
        old=old.label,
        new=new.label,
        steps=comparison.steps,
        evaluations=comparison.evaluations,
        differences=tuple(_public(each, shown_old, shown_new) for each in comparison.differences),
        findings=tuple(map(shown_new.finding, findings)),
        suppressed=suppressed,
        rounding_from=comparison.rounding_from,
        uncompared=tuple(comparison.uncompared),
        notes=(*notes, *_notes_on_runs(judged, old.label, new.label), *_page_note(page)),
    )


def _new_findings(old: Run, new: Run, suppression: Suppression | None) -> tuple[list[Finding], int]:
    """Also says how many more there would be without suppression."""
    if not new.trace.outcome.completed:
        return [], 0
    known = find(old)
    if suppression is None:
        return only_in_new(known, find(new)), 0
    suppression.read_comments_of(new.trace)
    found = find(new, suppression.covers)
    return only_in_new(known, found), len(only_in_new(known, suppression.suppressed))


def _notes_on_runs(judged: Judged, old_label: str, new_label: str) -> list[str]:
    old, new = endings.notes_on(judged.old.trace), endings.notes_on(judged.new.trace)
    return [
        *(note if note in new else f"{old_label}: {note}" for note in old),
        *(f"{new_label}: {note}" for note in new if note not in old),
    ]


def _presenter(side: Side, other: Side) -> Presenter:
    """A baseline does not know where its project lies, so it borrows the other side's."""
    for each in (side, other):
        if isinstance(each, Live):
            return Presenter(each.job.target.project.root, each.job.target.file)
    return Presenter(Path.cwd(), Path(side.label))


def _public(difference: Difference, old: Presenter, new: Presenter) -> results.Difference:
    old_site, new_site = difference.old_site, difference.new_site
    return results.Difference(
        step=difference.step,
        cause=difference.cause,
        detail=difference.detail,
        old=difference.old,
        new=difference.new,
        old_location=None if old_site is None else old.location(old_site),
        new_location=None if new_site is None else new.location(new_site),
    )


def _require_page_path(page: Path) -> None:
    output_files.require_writable(page)
    if page.exists() and page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} exists and is not an HTML file; choose another name for --out")


def _write_page(
    page: Path, judged: Judged, old_label: str, new_label: str, findings: list[Finding]
) -> None:
    from buglab.report.diff_page import write_diff_page

    comparison = judged.comparison
    with output_files.replacing(page) as path:
        write_diff_page(path, judged.old, judged.new, comparison, old_label, new_label, findings)


def _page_note(page: Path | None) -> list[str]:
    return [] if page is None else [f"the curves are in {page}"]
