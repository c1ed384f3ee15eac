"""`check`: one run, and the rules applied to it."""

from collections.abc import Sequence

from buglab.analysis.endings import notes_on
from buglab.analysis.rules import not_reached
from buglab.errors import CannotJudge
from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment.options import RunOptions
from buglab.experiment.runs import LiveRun, no_training, open_runner, require_completed
from buglab.gate.presenting import Presenter, rule_failures
from buglab.gate.results import CheckResult
from buglab.gate.suppression import Suppression


def check_target(
    target: Target, options: RunOptions, *, ignore: Sequence[str] = (), runner: Runner | None = None
) -> CheckResult:
    suppression = Suppression(target, ignore)
    with open_runner(1, shared=runner) as runner:
        run = LiveRun(options.lone_job(target), runner).run
    require_completed(run, target.label)
    ruled = suppression.apply_rules(run)
    failures = rule_failures(ruled)
    # A loop that never reaches an update may have a finding that says why.
    if not run.trace.steps and not ruled.findings:
        raise no_training(run, target.label)
    if failures and not ruled.findings:
        raise CannotJudge(
            f"{target.label} was not fully checked, and the other rules found nothing: "
            f"{'; '.join(failures)}; --ignore RULE leaves a rule out"
        )
    return CheckResult(
        target=target.label,
        steps=run.trace.steps,
        evaluations=len(run.evaluations),
        findings=tuple(map(Presenter(target.project.root, target.file).finding, ruled.findings)),
        suppressed=len(ruled.suppressed),
        not_reached=(*not_reached(run), *failures),
        notes=tuple(notes_on(run.trace)),
    )
