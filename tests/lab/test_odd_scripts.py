import dataclasses
import json

import pytest
from small_loop import LOOP, edited

from buglab.mutation.catalogue import CATALOGUE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("half", ["find", "edit"])
def test_an_operator_that_raises_costs_only_its_own_mutant(cli, project, monkeypatch, half):
    def trip(*_):
        raise KeyError("odd")

    faulty = dataclasses.replace(CATALOGUE["clip-after-step"], **{half: trip})
    monkeypatch.setitem(CATALOGUE, faulty.name, faulty)
    words = "--only", "zero-grad-missing,clip-after-step", "--seeds", 1, "--steps", 3
    code, out, _ = cli("run", "train.py", *words, "--format", "json")
    sound, skipped = json.loads(out)["results"]
    assert (code, sound["verdict"], skipped["verdict"]) == (0, "silent", "skipped")
    assert skipped["reason"].startswith("invalid patch: ")
    assert "KeyError: 'odd'" in skipped["reason"]


def test_a_script_that_does_not_repeat_is_told_so_and_gets_a_spread(cli, project):
    unseedable = "import os; torch.manual_seed(int.from_bytes(os.urandom(3), 'big'))"
    project.write_text(edited(("torch.manual_seed(0)", unseedable)))
    words = "--only", "zero-grad-after-step", "--seeds", 1, "--steps", 7, "--out", "out"
    code, out, _ = cli("run", "train.py", *words)
    assert code == 0 and "inconclusive" in out
    assert "note: the reference does not repeat" in out
    assert "7 updates and 1 evaluation; `looks` uses the validation loss" in out
    results = json.loads((project.parent / "out" / "results.json").read_text())
    assert len(results["experiments"][0]["references"]) == 5


@pytest.mark.parametrize("command", [["run", "--seeds", 1], ["mutants"]])
def test_a_notebooks_skipped_lines_are_mentioned(cli, project, command):
    cell = {"cell_type": "code", "source": f"%matplotlib inline\n{LOOP}".splitlines(True)}
    project.with_name("train.ipynb").write_text(json.dumps({"cells": [cell], "nbformat": 4}))
    code, out, err = cli(*command, "train.ipynb", "--only", "zero-grad-missing", "--steps", 3)
    notes = [line for line in (out + err).splitlines() if line.startswith("note: ")]
    assert code == 0 and any("magic" in note for note in notes)
