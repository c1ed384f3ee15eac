"""The `--tests` example of docs/lab.md, on two mutants: each test run has to import torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from buglab.cli import main

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/line_fit"
ONLY = "zero-grad-missing,zero-grad-after-backward,zero-grad-after-step"


def test_the_fixture_takes_the_example_from_a_low_score_to_a_full_one(
    tmp_path, monkeypatch, capsys, runner, run_commands_on
):
    root = tmp_path / "line_fit"
    shutil.copytree(EXAMPLE, root, ignore=shutil.ignore_patterns("baselines", "reports"))
    monkeypatch.chdir(root)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    run_commands_on(runner)

    def run(command, *more):
        code = main(["run", "train.py", "--only", ONLY, "--seeds", "1", "--tests", command, *more])
        results = json.loads(Path("reports/latest/results.json").read_text())
        assert results["tests_command"] == command
        return code, {row["mutant"]: row for row in results["results"]}

    code, rows = run("pytest tests/test_loss.py")
    assert code == 1
    assert {name: row["tests"] for name, row in rows.items()} == {
        "zero-grad-missing": "missed",
        "zero-grad-after-backward": "caught",
        "zero-grad-after-step": None,  # it is equivalent
    }
    hint = rows["zero-grad-missing"]["tests_hint"]
    assert hint in Path("tests/test_gate.py").read_text()
    assert hint.splitlines()[-1] in capsys.readouterr().out

    # One of the tests names the original by its absolute path, which must make no difference.
    gate = Path("tests/test_gate.py")
    absolute = f"assert_clean({str(root / 'train.py')!r})"
    gate.write_text(gate.read_text().replace('assert_clean("train.py")', absolute))
    subprocess.run(["pytest", "--buglab-update", "tests/test_gate.py"], check=True)
    code, rows = run("pytest -x tests/test_gate.py")
    assert code == 0
    assert [row["tests"] for row in rows.values()] == ["caught", "caught", None]
    assert "gradient-reused" in rows["zero-grad-missing"]["tests_output"]
