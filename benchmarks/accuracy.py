"""How many re-created public bug reports `check` finds. See bug_reports/README.md."""

import json
from pathlib import Path

from benchmarks.tables import table
from buglab.commands.check import check_target
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

CASES = Path(__file__).with_name("bug_reports")


def measure(quick: bool) -> str:
    cases = sorted(CASES.glob("*/case.json"))[: 2 if quick else None]
    rows, found, placed, quiet = [], 0, 0, 0
    with LocalRunner(1) as runner:
        for case in cases:
            good, bad = (
                check_target(script_target(case.with_name(name)), RunOptions(), runner=runner)
                for name in ("good.py", "bad.py")
            )
            # A finding that the correct script has too is not the mistake.
            alarms = [finding.rule for finding in good.findings]
            new = [finding for finding in bad.findings if finding.rule not in alarms]
            lines = json.loads(case.read_bytes())["lines"]
            found, quiet = found + bool(new), quiet + (not alarms)
            placed += any(finding.location.line in lines for finding in new[:2])
            rules = ", ".join(finding.rule for finding in new)
            rows.append((case.parent.name, rules, ", ".join(alarms)))
    return table(
        f"Of {len(cases)}: {found} found, {placed} on the right line, {quiet} quiet when fixed",
        "`check` on both scripts of each pair. Either of the first two findings may name the line.",
        ("case", "found by", "findings on the correct script"),
        rows,
    )
