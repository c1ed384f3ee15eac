"""How many mistakes `check` finds, and `--fix` mends. Each folder of cases has a README."""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.tables import table
from buglab.commands.check import check_target
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions

CASES = Path(__file__).with_name("bug_reports")
LOOP_MISTAKES = Path(__file__).with_name("loop_mistakes")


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


def fixes(quick: bool) -> str:
    cases = sorted(LOOP_MISTAKES.glob("*/bad.py"))[: 2 if quick else None]
    rows = []
    with LocalRunner(1) as runner, tempfile.TemporaryDirectory() as copies:
        for case in cases:
            folder = shutil.copytree(case.parent, Path(copies, case.parent.name))
            good, bad = str(folder / "good.py"), str(folder / "bad.py")
            result = check_target(script_target(bad), RunOptions(), fix=True, runner=runner)
            found, edited = bool(result.fixes or result.findings), bool(result.written)
            same = (
                edited and diff_sides(*resolve_sides(good, bad, RunOptions()), runner=runner).same
            )
            rows.append((folder.name, found, edited, edited and not result.findings, same))
    columns = ("found", "edited", "edited and clean", "same as the correct script")
    totals = (f"{sum(row[i] for row in rows)} {name}" for i, name in enumerate(columns, 1))
    return table(
        f"Of {len(cases)}: {', '.join(totals)}",
        "`check --fix` on a copy of each mistaken script, and then `diff` against the correct one.",
        ("case", *columns),
        [(name, *("yes" if each else "no" for each in facts)) for name, *facts in rows],
    )
