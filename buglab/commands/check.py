"""`check`: runs a script, makes the experiments, applies the rules, and gives the answer."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from buglab import output_files
from buglab.analysis.endings import ending, last_words, notes_on, without_unfinished_step
from buglab.analysis.experiments import BLIND_SPOTS, REASONS
from buglab.analysis.overview import not_reached, overview_of
from buglab.analysis.row_sets import evaluations_of_data
from buglab.analysis.run import Run
from buglab.analysis.wording import line_of
from buglab.commands.details import Severity
from buglab.commands.presenting import Presenter, rule_failures
from buglab.commands.results import CheckResult
from buglab.commands.suppression import Suppression
from buglab.commands.tables import parameter_rows, update_rows
from buglab.errors import CannotJudge, UsageError
from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment.follow_ups import examine_loss, resume, traced_back
from buglab.experiment.inspection import inspect
from buglab.experiment.options import RunOptions
from buglab.experiment.runs import LiveRun, no_training, open_runner, require_completed
from buglab.experiment.set_order import examine_set_order
from buglab.fixing.proof import Examined
from buglab.rules.findings import Sighting
from buglab.rules.rank_gradients import collectives_mismatched
from buglab.rules.resuming import step_to_stop_at
from buglab.trace.experiments import Attempt, Experiment, Obstacle
from buglab.trace.watch import BlindSpot

_NOT_TRIED = "no edit was tried, because only a run that ends can prove one; stop it with --steps"


def check_target(
    target: Target,
    options: RunOptions,
    *,
    ignore: Sequence[str] = (),
    fail_on: Severity = "warning",
    page: Path | None = None,
    resume_args: Sequence[str] | None = None,
    fix: bool = False,
    diff: bool = False,
    runner: Runner | None = None,
) -> CheckResult:
    if fail_on not in get_args(Severity):
        raise UsageError(f'fail_on must be "error" or "warning", not {fail_on!r}')
    if page is not None:
        output_files.require_replaceable({page: output_files.Output.PAGE})
    if isinstance(resume_args, str):
        raise UsageError(f"resume_args must be a list of arguments, not the text {resume_args!r}")
    if resume_args and target.function is not None:
        raise UsageError("a function takes no arguments, so resume_args must be empty")
    if fix and diff:
        raise UsageError("fix writes the fixes, and diff only shows them; give one of the two")
    if fix and target.project.root != target.project.scope:
        raise UsageError(f"{target.label} is part of an installed package; --diff prints its fixes")
    job = replace(options.lone_job(target), experiments=True)
    Suppression(job, ignore)  # a misspelt rule must not cost a run
    examine = partial(_examine, ignore=ignore, resume_args=resume_args)
    with open_runner(1, shared=runner) as runner:
        shown = original = examine(LiveRun(job, runner))
        presenter = Presenter(target.project.root, target.file, len(original.run.ranks))
        result, fixes = _result(original, presenter, fail_on), []
        if result.findings and (fix or diff) and original.run.trace.outcome.completed:
            from buglab.commands import fix as fixing
            from buglab.fixing.search import mend

            mending = mend(original, examine)
            shown = mending.mended if fix else original
            result = _result(shown, presenter, fail_on)
            result = fixing.with_fixes(result, original, mending, presenter, write=fix)
            fixing.require_unchanged(original, result, mending.mended)
            result = replace(result, written=fixing.write_fixes(shown) if fix else ())
            fixes = fixing.fixes_for_the_page(mending, result) if page else []
        elif fix or diff:
            untried = (replace(each, not_fixed=_NOT_TRIED) for each in result.findings)
            result = replace(result, findings=tuple(untried))
    refusal = None
    try:
        if result.clean:
            _require_fully_checked(shown.run, result, rule_failures(shown.results))
            _require_resumed(result, shown.results.attempts)
    except CannotJudge as error:
        refusal = str(error)
    if page is not None and result.summary is not None:
        from buglab.report.script_pages import write_check_page

        write_check_page(
            page,
            shown.run,
            shown.results.findings,
            result.summary,
            fixes=fixes,
            written=result.written,
            suppressed=result.suppressed,
            not_reached=result.not_reached,
            notes=result.notes,
            undecided=refusal and refusal.partition("\n")[0],
        )
        result = replace(result, notes=(*result.notes, f"the curves are in {page}"))
        refusal = refusal and f"{refusal}\n\nWhat it did is in {page}"
    if refusal is not None:
        written = f"\n\nFixes were written to {', '.join(result.written)}" * bool(result.written)
        raise CannotJudge(refusal + written)
    return result


def _examine(live: LiveRun, ignore: Sequence[str], resume_args: Sequence[str] | None) -> Examined:
    """Make the experiments that the main run calls for, and apply the rules."""
    run = _fit_for_rules(live.run, live.job.target.label)
    inspect(live, run)
    examine_loss(live, run)
    examine_set_order(live, run)
    if resume_args is not None:
        run.resumed = resume(live, resume_args)
    elif step_to_stop_at(run) is not Obstacle.NO_CHECKPOINT:
        run.resumed = Attempt(Experiment.RESUME, Obstacle.NO_RESUME_ARGS)
    suppression = Suppression(live.job, ignore)
    results = suppression.applied_again(traced_back(suppression.apply_rules(run), live))
    return Examined(live, run, results)


def _result(examined: Examined, presenter: Presenter, fail_on: Severity) -> CheckResult:
    run, results = examined.run, examined.results
    gaps = not_reached(run)
    return CheckResult(
        target=examined.live.job.target.label,
        steps=run.trace.steps,
        evaluations=len(evaluations_of_data(run)),
        findings=tuple(map(presenter.finding, results.findings)),
        suppressed=len(results.suppressed),
        not_reached=(*gaps, *rule_failures(results)),
        notes=tuple(note for note in notes_on(run.trace) if note not in gaps),
        summary=overview_of(run, results.attempts, [line for _, line in results.remarks]),
        fail_on=fail_on,
        _updates=tuple(update_rows(run)),
        _parameters=tuple(parameter_rows(run)),
    )


def _fit_for_rules(run: Run, label: str) -> Run:
    """The run if it completed, or the whole steps of one that timed out. Else CannotJudge."""
    if run.trace.outcome.status == "timeout" and (cut := without_unfinished_step(run)).trace.steps:
        return cut
    try:
        require_completed(run, label)
    except CannotJudge as error:
        # Ranks that hang or fail at a collective have often fallen out of step long before.
        for gap in itertools.islice(collectives_mismatched.detect(run), 1):
            if isinstance(gap, Sighting):
                raise CannotJudge(
                    f"{error}\nEarlier, at {line_of(gap.stack)}: {gap.seen}"
                ) from None
        raise
    return run


def _require_fully_checked(run: Run, result: CheckResult, failures: list[str]) -> None:
    """A finding stands however little was seen. A pass does not."""
    shown = replace(result, fail_on="warning")  # so that its text does not speak of passing
    if run.trace.outcome.status == "timeout":
        raise CannotJudge(
            f"{result.target} {ending(run.trace.outcome)}; raise --timeout, or stop earlier with "
            f"--steps{last_words(run.trace)}\n\nUntil then:\n{shown}"
        )
    warnings = f"\n\n{shown}" if result.findings else ""
    if not run.trace.steps:
        raise CannotJudge(f"{no_training(run, result.target)}{warnings}")
    # Unreadable weights leave the rest of the training in view, and are listed as not reached.
    if spots := [spot for spot in run.blind_spots if spot is not BlindSpot.UNREADABLE_WEIGHTS]:
        raise CannotJudge(f"{result.target} {BLIND_SPOTS[spots[0]]}\n\nThe rest:\n{shown}")
    if faults := [fault for rank in run.ranks for fault in rank.trace.probe_faults]:
        raise CannotJudge(
            f"{result.target} was not fully checked, because buglab's probe failed. That is no "
            f"fault of the script: {'; '.join(dict.fromkeys(faults))}\n\nThe rest:\n{shown}"
        )
    if failures:
        raise CannotJudge(
            f"{result.target} was not fully checked, and nothing else fails it: "
            f"{'; '.join(failures)}; --ignore RULE leaves a rule out{warnings}"
        )


def _require_resumed(result: CheckResult, attempts: list[Attempt]) -> None:
    """An experiment that was asked for and could not run is no pass."""
    for attempt in attempts:
        obstacle = attempt.obstacle if attempt.experiment is Experiment.RESUME else None
        if obstacle is not None and obstacle is not Obstacle.NO_RESUME_ARGS:
            detail = f" ({attempt.detail})" if attempt.detail else ""
            raise CannotJudge(
                f"{result.target}: its resume is unexamined, because {REASONS[obstacle]}{detail}"
                f"\n\nThe unbroken run:\n{replace(result, fail_on='warning')}"
            )
