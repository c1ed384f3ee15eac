"""`check`: one run, and the rules applied to it."""

from collections.abc import Sequence

from buglab.execution.runner import Runner
from buglab.execution.target import Target
from buglab.experiment import endings
from buglab.experiment.options import RunOptions
from buglab.gate.results import CheckResult


def check_target(
    target: Target, limits: RunOptions, *, ignore: Sequence[str] = (), runner: Runner | None = None
) -> CheckResult:
    with endings.runner_for(runner, jobs=1) as runner:
        pending = runner.submit(limits.job(target))
        # These load while the worker imports torch.
        from buglab.analysis.rules import find, not_reached
        from buglab.analysis.run import Run
        from buglab.gate.presenting import Presenter
        from buglab.gate.suppression import Suppression

        suppression = Suppression(target, ignore)
        trace = pending.result()
    endings.require_completed(trace, target.label)
    suppression.read_comments_of(trace)
    run = Run(trace)
    findings = find(run, suppression.covers)
    # A loop that never reaches an update may have a finding that says why.
    if not trace.steps and not findings:
        raise endings.no_training(trace, target.label)
    return CheckResult(
        target=target.label,
        steps=trace.steps,
        evaluations=len(run.evaluations),
        findings=tuple(map(Presenter(target.project.root, target.file).finding, findings)),
        suppressed=len(suppression.suppressed),
        not_reached=tuple(not_reached(run)),
        notes=tuple(endings.notes_on(trace)),
    )
