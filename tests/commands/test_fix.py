"""`check --fix` and `check --diff`, as commands, and the tables for a team's own rules."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import buglab
from buglab.commands import fix

NO_CLEAR = ("    optimizer.zero_grad()\n", "")
NO_EVAL = ("model.eval()\n", "")


def test_without_a_flag_nothing_more_runs_and_the_answer_names_the_flags(cli, loop, jobs):
    cli("check", loop())
    for_a_clean_script = len(jobs)
    done = cli("check", loop(NO_CLEAR))
    assert len(jobs) == 2 * for_a_clean_script
    assert "--diff tries edits" in done.out and "--fix writes them" in done.out
    assert cli("check", "train.py", "--format", "json").json["findings"][0]["patch"] is None


def test_diff_prints_only_a_patch_that_applies_and_keeps_the_exit_code(cli, loop):
    script = loop(NO_CLEAR, NO_EVAL)
    before = script.read_bytes()
    done = cli("check", "train.py", "--diff")
    assert (done.code, script.read_bytes()) == (1, before)
    assert done.out.startswith("--- a/train.py\n") and "2 findings" in done.err
    subprocess.run(["git", "apply"], input=done.out, text=True, check=True)
    assert cli("check", "train.py").code == 0


def test_fix_exits_as_the_mended_script_does_and_says_what_changed(cli, loop):
    done = cli("check", loop(NO_CLEAR), "--fix")
    assert done.code == 0 and "[fixed]" in done.out and "+     optimizer.zero_grad()" in done.out
    effect = r"validation loss ([\d.]+), and ([\d.]+) with the fix \(means of 3 paired seeds"
    assert len(set(re.search(effect, done.out).groups())) == 2


@pytest.mark.slow
def test_a_finding_with_no_known_edit_still_fails_and_says_why(cli, loop):
    script = loop(NO_CLEAR, ("    loss = ", "    torch.manual_seed(1)\n    loss = "))
    done = cli("check", script, "--fix", "--format", "json")
    (left,), (fixed,) = done.json["findings"], done.json["fixes"]
    assert (done.code, done.json["written"], left["rule"]) == (1, ["train.py"], "seed-reset")
    assert left["patch"] is None and "knows no edit" in left["not_fixed"]
    assert fixed["patch"] == done.json["patch"]


@pytest.mark.slow
def test_a_kept_loss_frees_memory_and_leaves_the_weights(loop):
    edits = (
        ("range(6)", "range(20)"),
        ("    optimizer.step()\n", "    optimizer.step()\n    total += loss\n"),
    )
    (finding,) = buglab.check(loop(*edits, before="total = 0\n"), diff=True).findings
    assert "+    total += loss.item()\n" in finding.patch
    assert re.fullmatch(
        r"the weights are the same; [\d.]+ k?B is freed for each step", finding.effect
    )


def test_the_file_keeps_its_encoding_line_ends_indents_and_mode(cli, loop):
    script = loop(NO_CLEAR, before="# coding: latin-1\n# café\n")
    data = script.read_text().replace("    ", "\t").replace("\n", "\r\n").encode("latin-1")
    script.write_bytes(data)
    script.chmod(0o750)
    assert cli("check", script, "--fix").code == 0
    assert script.read_bytes().replace(b"\toptimizer.zero_grad()\r\n", b"") == data
    assert script.stat().st_mode & 0o777 == 0o750


@pytest.mark.slow
def test_a_notebook_gains_one_line(cli, loop, tmp_path):
    lines = loop(NO_CLEAR).read_text().splitlines(keepends=True)
    cells = [["%matplotlib inline\n", *lines[:7]], lines[7:]]
    notebook = {"cells": [{"cell_type": "code", "source": each} for each in cells], "nbformat": 4}
    (path := tmp_path / "train.ipynb").write_text(json.dumps(notebook, indent=1))
    assert cli("check", path, "--fix").code == 0
    cells[1].insert(2, "    optimizer.zero_grad()\n")
    assert path.read_text() == json.dumps(notebook, indent=1)


def test_a_file_that_changed_during_the_run_is_left_alone(cli, loop, monkeypatch):
    script, effects = loop(NO_CLEAR), fix._effects
    saved = script.read_text() + "# saved from an editor\n"
    monkeypatch.setattr(fix, "_effects", lambda each: script.write_text(saved) and effects(each))
    done = cli("check", script, "--fix")
    assert (done.code, script.read_text()) == (3, saved)
    assert "has changed since it was run" in done.err and "+    optimizer.zero_grad()" in done.err


@pytest.mark.slow
def test_suppressed_findings_are_not_fixed_although_their_lines_move(cli, loop):
    comment = ("y).item()", "y).item()  # buglab: ignore[evaluation-in-train-mode]")
    script = loop(NO_CLEAR, NO_EVAL, comment)
    done = cli("check", script, "--fix", "--format", "json")
    assert (done.code, len(done.json["fixes"]), done.json["suppressed"]) == (0, 1, 1)
    assert "eval()" not in script.read_text()


def test_fix_and_diff_together_are_refused(cli, loop):
    assert cli("check", loop(), "--fix", "--diff").code == 2
    with pytest.raises(buglab.UsageError, match="one of the two"):
        buglab.check("train.py", fix=True, diff=True)


@pytest.mark.slow
def test_the_page_shows_the_patch_and_both_runs(cli, loop, tmp_path, open_page):
    cli("check", loop(NO_CLEAR), "--diff", "--out", "run.html")
    section = open_page(tmp_path / "run.html", "#fixes").locator("#fixes")
    assert "optimizer.zero_grad()" in section.locator("ins").inner_text()
    label = section.locator(".plot").first.get_attribute("aria-label")
    assert "with the fix from" in label and "before from" in label


DISTILLING = """
import torch
from torch import nn

def network():
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))

torch.manual_seed(0)
student, teacher = network(), network().eval()
groups = [{"params": layer.parameters()} for layer in student]
groups[0]["weight_decay"] = 0
optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)
for tokens in torch.randint(50, (5, 16)):
    optimizer.zero_grad()
    targets = teacher(tokens).softmax(-1).detach()
    nn.functional.cross_entropy(student(tokens), targets).backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_the_tables_have_a_row_for_each_update_and_parameter(write_script):
    result = buglab.check(write_script(DISTILLING))
    assert result.updates.step.tolist() == [1, 2, 3, 4, 5]
    assert result.updates[["loss", "grad_norm"]].gt(0).all().all()
    assert (set(result.updates.lr), set(result.updates.skipped)) == ({0.01}, {False})
    assert result.updates.scale.isna().all()
    rows = result.parameters.fillna("-").sort_values(["model", "name"]).to_numpy().tolist()
    assert rows == [
        ["Sequential.0.weight", "student", 400, "AdamW", 0.0, True, True],
        ["Sequential.1.bias", "student", 50, "AdamW", 0.1, True, True],
        ["Sequential.1.weight", "student", 400, "AdamW", 0.1, True, True],
        ["Sequential.0.weight", "teacher", 400, "-", 0.0, False, False],
        ["Sequential.1.bias", "teacher", 50, "-", 0.0, False, False],
        ["Sequential.1.weight", "teacher", 400, "-", 0.0, False, False],
    ]


@pytest.mark.slow
def test_the_documented_rules_pass_a_correct_loop_and_fail_a_wrong_one(write_script):
    page = (Path(__file__).parents[2] / "docs" / "check.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(import math\n.*?)```", page, re.DOTALL)
    write_script(example, "test_training.py")
    write_script(DISTILLING)
    wrong = DISTILLING.replace(".detach()", "").replace("student(tokens)", "3 * student(tokens)")
    write_script(wrong, "wrong.py")
    write_script(example.replace("train.py", "wrong.py"), "test_wrong.py")
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-p", "no:cacheprovider"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert output.count("PASSED test_training.py") == 2, output
    assert output.count("FAILED test_wrong.py") == 2 and "AssertionError: wrong.py" not in output
