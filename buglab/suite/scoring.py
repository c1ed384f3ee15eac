"""Putting the tests' outcomes into a run's rows."""

from collections.abc import Callable

from buglab.analysis.rules import apply_rules
from buglab.execution.runner import Runner
from buglab.execution.settings import settings_for
from buglab.experiment.runs import LiveRun
from buglab.lab.plan import Request, subjects_of
from buglab.lab.results import Row
from buglab.mutation.mutant import Mutant
from buglab.suite.hints import hint_for
from buglab.suite.outcomes import CAUGHT, MISSED
from buglab.suite.suite import Suite

_PROVEN_TO_CHANGE = ("crash", "warning", "silent")


class Scoring:
    """Give `add` to the lab. The tests wait for its end, so that neither slows the other."""

    def __init__(self, suite: Suite, request: Request) -> None:
        assert request.target is not None
        self.suite, self._request, self._target = suite, request, request.target
        self._ignored = settings_for(request.target).ignore
        self.rows: list[Row] = []
        self._mutants: list[Mutant] = []

    def add(self, row: Row, mutant: Mutant) -> None:
        if row.verdict in _PROVEN_TO_CHANGE:
            self.rows.append(row)
            self._mutants.append(mutant)

    def finish(
        self, runner: Runner, progress: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        for row, outcome in zip(self.rows, self.suite.judge(self._mutants, progress), strict=True):
            row.tests_status, row.tests_output = outcome.status, outcome.output
            row.tests = outcome.status if outcome.status in (CAUGHT, MISSED) else None
        missed = [row for row in self.rows if row.tests == MISSED]
        found = self._rules_of_reference(runner) if any(row.rules for row in missed) else []
        steps, nproc = self._request.options.steps, self._request.options.nproc
        for row in missed:
            row.tests_hint = hint_for(row, self._target, steps, found, self._ignored, nproc)

    def _rules_of_reference(self, runner: Runner) -> list[str]:
        [subject] = subjects_of(self._request, runner.gpus())
        run = LiveRun(self._request.reference_job(subject), runner).run
        return list(dict.fromkeys(finding.rule for finding in apply_rules(run).findings))
