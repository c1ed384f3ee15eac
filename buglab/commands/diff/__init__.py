"""`diff`: runs two versions of a script, compares them, and finds the edits behind a difference."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from buglab import output_files
from buglab.analysis import endings
from buglab.analysis.run import Run
from buglab.commands import details
from buglab.commands.diff import unexercised
from buglab.commands.diff.blame import Blamed, Remembering, blame_edits
from buglab.commands.diff.judging import Judged, compare_sides
from buglab.commands.diff.sides import Live, Side
from buglab.commands.diff.suspects import Explanation, explain
from buglab.commands.presenting import Presenter, rule_failures
from buglab.commands.results import DiffResult
from buglab.commands.suppression import Suppression
from buglab.comparison import Cause, Difference, Ignored
from buglab.errors import CannotJudge, UsageError, unknown_name
from buglab.execution.hardware import usable_cores
from buglab.execution.runner import Runner
from buglab.experiment.inspection import inspect
from buglab.experiment.runs import open_runner
from buglab.experiment.set_order import examine_set_order
from buglab.rules import RULES_ACROSS_RANKS, RuleResults, apply_rules
from buglab.rules.findings import Finding, only_in_new
from buglab.source.coverage_markers import WITNESS

_ALWAYS_LOADED = ("python", "torch", "numpy")


def diff_sides(
    old: Side,
    new: Side,
    *,
    exact: bool = False,
    ignore: Sequence[str] = (),
    blame: bool = False,
    page: Path | None = None,
    runner: Runner | None = None,
) -> DiffResult:
    ignored = _ignored_kinds(ignore)
    if page is not None:
        output_files.require_replaceable({page: output_files.Output.PAGE})
    live = [side for side in (old, new) if isinstance(side, Live)]
    if blame and len(live) < 2:
        raise UsageError(
            "--blame applies edits to the old source, which a baseline does not hold; give two "
            "scripts, or a git revision with --against"
        )
    suppression = Suppression(live[-1].job) if live else None
    with open_runner(min(2, usable_cores()), shared=runner) as runner:
        runner = Remembering(runner) if blame else runner
        judge = functools.partial(compare_sides, runner=runner, exact=exact, ignore=ignored)
        judged, witnessed = _judge_with_witnesses(old, new, judge)
        comparison, runs = judged.comparison, (judged.old, judged.new)
        explanation, blamed = Explanation(), Blamed()
        if comparison.first and blame:
            blamed = blame_edits(live[0], live[1], judged, judge)
        elif comparison.first:
            explanation = explain(comparison.first, old, new, runs, runner)
        never_ran = unexercised.find(*witnessed, runs, runner)
        ruled = _new_findings(judged, suppression)

    if site := explanation.library_site:
        comparison.differences[0] = replace(comparison.differences[0], old_site=None, new_site=site)
    comparison.uncompared += never_ran.uncompared
    findings = ruled.findings
    comparison.uncompared += rule_failures(ruled)
    # Rounding may have hidden what the mistake does, and so may the luck of a race between ranks.
    counted = [f for f in findings if comparison.rounding_from or f.rule in RULES_ACROSS_RANKS]
    if counted and comparison.same:
        found, step = counted[0], comparison.rounding_from or comparison.steps
        only_new = Difference(step, Cause.FINDING, "what check finds", "nothing", found.rule)
        ranks = found.ranks if judged.new.trace.peers else ()
        comparison.differences.append(replace(only_new, new_site=found.site, ranks=ranks))
    if comparison.same and isinstance(new, Live):
        unexercised.require_exercised(never_ran.edits, new, judged.new)
    shown_old, shown_new = _presenter(old, new), _presenter(new, old)
    shown_new = replace(shown_new, world_size=len(judged.new.ranks))
    notes = [note for side in live for note in side.notes] + judged.notes
    notes += [*explanation.notes, *blamed.notes, *_notes_on_changes(judged.old, judged.new)]
    notes += [*never_ran.notes, *_notes_on_runs(judged, old.label, new.label)]
    if not comparison.same and not blame:
        how = "--blame" if len(live) == 2 else "with two scripts or --against, --blame"
        notes.append(f"{how} tries the edits one at a time, and lists each that changes the run")
    groups = tuple(_public_blame(*group, shown_new) for group in blamed.groups)
    result = DiffResult(
        old=old.label,
        new=new.label,
        steps=comparison.steps,
        evaluations=comparison.evaluations,
        differences=tuple(_public(each, shown_old, shown_new) for each in comparison.differences),
        findings=tuple(map(shown_new.finding, findings)),
        suppressed=len(ruled.suppressed),
        rounding_from=comparison.rounding_from,
        uncompared=tuple(comparison.uncompared),
        edits=explanation.edits or tuple(edit for group in groups for edit in group.edits),
        unexercised=tuple(never_ran.edits),
        blame=groups,
        notes=tuple(notes),
    )
    if page is None:
        return result
    _write_page(page, judged, result, findings)
    return replace(result, notes=(*result.notes, f"the curves are in {page}"))


def _judge_with_witnesses(
    old: Side, new: Side, judge: Callable[[Side, Side], Judged]
) -> tuple[Judged, tuple[Side, Side]]:
    """Also returns the sides as they ran.

    A witness fails where its function is compiled from bytecode, as by Numba, or is sent to another
    interpreter. That is no fault of the script, which then runs without them.
    """
    sides = unexercised.with_witnesses(old, new)
    try:
        judged = judge(*sides)
        if WITNESS not in judged.new.trace.outcome.traceback:
            return judged, sides
    except CannotJudge as error:
        if WITNESS not in str(error):
            raise
    return judge(old, new), (old, new)


def _ignored_kinds(names: Sequence[str]) -> frozenset[Ignored]:
    if isinstance(names, str):
        raise UsageError(f'ignore must be a list such as ["printed"], not the string {names!r}')
    known = [kind.value for kind in Ignored]
    for name in names:
        if name not in known:
            raise unknown_name("kind of difference", name, known)
    return frozenset(map(Ignored, names))


def _new_findings(judged: Judged, suppression: Suppression | None) -> RuleResults:
    """Make `check`'s experiments on NEW if it trains differently, and on OLD if they find more."""
    old, new = judged.live
    if old and new and judged.comparison.same:
        examine_set_order(old, judged.old)
        examine_set_order(new, judged.new)
    ruled = _only_in_new(judged.old, judged.new, suppression)
    if judged.comparison.same or judged.comparison.weights_identical or new is None:
        return ruled
    inspect(new, judged.new)
    inspected = _only_in_new(judged.old, judged.new, suppression)
    known = (*ruled.findings, *ruled.suppressed)
    if not (added := only_in_new(known, (*inspected.findings, *inspected.suppressed))):
        return inspected
    if old is None:
        rules = ", ".join(dict.fromkeys(each.rule for each in added))
        judged.notes.append(f"a baseline cannot be run again, so OLD may also have {rules}")
        return inspected
    inspect(old, judged.old)
    return _only_in_new(judged.old, judged.new, suppression)


def _only_in_new(old: Run, new: Run, suppression: Suppression | None) -> RuleResults:
    if not new.trace.outcome.completed:
        return RuleResults()
    known = apply_rules(old).findings
    ruled = apply_rules(new) if suppression is None else suppression.apply_rules(new)
    return RuleResults(
        only_in_new(known, ruled.findings), only_in_new(known, ruled.suppressed), ruled.failures
    )


def _notes_on_changes(old: Run, new: Run) -> Iterator[str]:
    """The libraries whose versions differ."""
    before, after = (
        run.trace.libraries
        | {name: v for name, v in run.trace.environment.items() if name in _ALWAYS_LOADED}
        for run in (old, new)
    )
    if changed := [name for name in sorted(before.keys() & after) if before[name] != after[name]]:
        versions = (f"{name} from {before[name]} to {after[name]}" for name in changed)
        yield f"versions have changed: {', '.join(versions)}"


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


def _public(difference: Difference, old: Presenter, new: Presenter) -> details.Difference:
    old_site, new_site = difference.old_site, difference.new_site
    return details.Difference(
        step=difference.step,
        cause=difference.cause.value,
        detail=difference.detail,
        old=difference.old,
        new=difference.new,
        old_location=None if old_site is None else old.location(old_site),
        new_location=None if new_site is None else new.location(new_site),
        layer=difference.layer,
        parameter=difference.parameter,
        ranks=difference.ranks,
    )


def _public_blame(
    edits: tuple[details.Edit, ...], effect: Difference | CannotJudge, shown: Presenter
) -> details.Blame:
    if isinstance(effect, CannotJudge):
        return details.Blame(edits=edits, effect=None, undecided=str(effect).partition("\n")[0])
    # Its lines are those of a script with only some of the edits, which the user does not have.
    effect = replace(effect, old_site=None, new_site=None)
    return details.Blame(edits=edits, effect=_public(effect, shown, shown))


def _write_page(page: Path, judged: Judged, result: DiffResult, findings: list[Finding]) -> None:
    from buglab.report.patches import PatchLine
    from buglab.report.script_pages import EditList, write_diff_page

    def listed(edits: Sequence[details.Edit]) -> EditList:
        return [
            (str(edit.location), [PatchLine(each.kind, each.source or "…") for each in edit.lines])
            for edit in edits
        ]

    write_diff_page(
        page,
        ((result.old, judged.old), (result.new, judged.new)),
        judged.comparison,
        findings,
        edits=[] if result.blame else listed(result.edits),
        unexercised=listed(result.unexercised),
        blame=[(details.effect_text(group), listed(group.edits)) for group in result.blame],
        notes=result.notes,
    )
