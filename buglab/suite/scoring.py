"""Adds the outcomes of the user's tests to a run's rows, with a test for each missed mutant."""

import json
import os
import re
from collections.abc import Callable, Collection, Sequence

from buglab.comparison import Cause
from buglab.execution.runner import Runner
from buglab.execution.settings import settings_for
from buglab.execution.target import Target
from buglab.experiment.runs import LiveRun
from buglab.lab.plan import Request, subjects_of
from buglab.lab.results import Change, Row
from buglab.mutation.mutant import Mutant
from buglab.rules import apply_rules
from buglab.suite.score import CAUGHT, MISSED
from buglab.suite.suite import Suite

_PROVEN_TO_CHANGE = ("crash", "warning", "silent")
# The pytest fixture compares none of these counts.
_COUNTS = {
    Cause.HOST_SYNCS: "count the calls of `Tensor.item` with monkeypatch, and bound them",
    Cause.MAIN_PROCESS_BATCHES: "assert that the loader's `num_workers` is above 0",
}


class Scoring:
    """Collects the lab's rows through `add`. The tests run afterwards, so as not to slow it."""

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


def hint_for(
    row: Row,
    target: Target,
    steps: int | None,
    already_found: Sequence[str] = (),
    ignored: Collection[str] = (),
    nproc: int | None = None,
) -> str:
    """A few lines of pytest that would catch this mutant.

    `already_found` names the rules that the unmutated code breaks, and `ignored` those that the
    settings switch off.
    """
    causes = {change.cause for change in row.changes}
    options = {"args": list(target.args), "steps": steps, "nproc": nproc}
    if set(row.rules) - set(ignored):
        known = [rule for rule in already_found if rule not in ignored]
        call = _call("assert_clean", target, {**options, "ignore": known})
        return f"{_seed_note(row)}def test_the_loop_is_clean(buglab_gate):\n    {call}\n"
    if Cause.REPEATABILITY in causes:  # any other change then comes from runs that were not seeded
        return _repeating(target, nproc)
    if row.verdict == "crash" or causes - _COUNTS.keys():
        # The lab's comparison is exact, so a change may be no larger than rounding.
        call = _call("assert_matches_baseline", target, {**options, "exact": True})
        return (
            f"{_seed_note(row)}# Record the baseline once, with `pytest --buglab-update`.\n"
            f"def test_training_has_not_changed(buglab_gate):\n    {call}\n"
        )
    if row.warnings:
        return _without_warning(row.warnings[0], target, nproc)
    return "".join(map(_counting, row.changes))


def _call(method: str, target: Target, options: dict[str, object]) -> str:
    named = f"-m {target.module}" if target.module else _path(target)
    given = (f"{name}={_literal(value)}" for name, value in options.items() if value)
    return f"buglab_gate.{method}({', '.join([_literal(named), *given])})"


def _seed_note(row: Row) -> str:
    if not row.runs or not (seed := row.runs[0].seed):
        return ""
    return f"# It showed on seed {seed}. The fixture runs seed 0, so add {seed} to your seeds.\n"


def _repeating(target: Target, nproc: int | None) -> str:
    return (
        "# The fixture seeds every run, which hides this. Compare two plain runs: here by what\n"
        "# they print, so leave timings out, or else compare the weights that they save.\n"
        "import subprocess\nimport sys\n\n\n"
        "def test_two_runs_agree():\n"
        f"    command = {_python(target, nproc)}\n"
        "    assert subprocess.check_output(command) == subprocess.check_output(command)\n"
    )


def _without_warning(warning: str, target: Target, nproc: int | None) -> str:
    # Up to the first number or line end, which may vary.
    words = re.split(r"[\d\n]", warning.partition(": ")[2])[0][:60].strip() or warning.split(":")[0]
    return (
        "# Only a warning is new, and the fixture does not compare warnings.\n"
        "import subprocess\nimport sys\n\n\n"
        "def test_training_does_not_warn():\n"
        f"    command = {_python(target, nproc, '-Wdefault')}\n"
        "    run = subprocess.run(command, capture_output=True, text=True, check=True)\n"
        f"    assert {_literal(words)} not in run.stderr\n"
    )


def _counting(change: Change) -> str:
    return (
        f"# Only a count changes, which the fixture does not compare:\n"
        f"# {change.detail} goes from {change.reference} to {change.mutant}.\n"
        f"# To catch it, {_COUNTS[change.cause]}.\n"
    )


def _python(target: Target, nproc: int | None, *flags: str) -> str:
    if nproc:
        launcher = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={nproc}")
        flags = (*flags, *launcher)
    what = ["-m", target.module] if target.module else [_path(target)]
    return f"[sys.executable, {_literal([*flags, *what, *target.args])[1:]}"


def _path(target: Target) -> str:
    """The script's relative path, so that the test works in every checkout."""
    cwd = target.cwd.resolve()
    if os.path.isabs(target.label) and target.file.is_relative_to(cwd):
        return str(target.file.relative_to(cwd))
    return target.label


def _literal(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    is_plain_text = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if is_plain_text else repr(value)
