"""`diff` shows the edited lines that had run when the difference showed."""

import json
from pathlib import Path

import pytest

import buglab

LOSS = "    loss = nn.functional.mse_loss(model(x), y)\n"
BY_HAND = (
    LOSS,
    "    out = model(x)\n    wanted = y * 0.95\n    loss = (out - wanted).square().mean()\n",
)
UNUSED = "def unused():\n    return 1\n\n\nA = B = 0\nC = 0\nD = 0\nE = 0\n"


def changed(edit):
    return [
        (each.kind, (each.source or "?").strip()) for each in edit.lines if each.kind != "context"
    ]


@pytest.fixture
def edited(loop):
    """Of five edits, one is to a comment, one never runs and one runs after the last update."""
    loop(BY_HAND, name="old.py", before=UNUSED + "# one\n", after="done = 1\n")
    before = UNUSED.replace("return 1", "return 2").replace("E = 0", "F = 0") + "# two\n"
    loop(BY_HAND, ("0.95", "0.59"), name="new.py", before=before, after="done = 2\n")


def test_only_edits_that_had_run_are_shown_and_the_nearest_leads(edited, cli):
    result = buglab.diff("old.py", "new.py")
    assert list(map(changed, result.edits)) == [
        [("removed", "wanted = y * 0.95"), ("added", "wanted = y * 0.59")],
        [("removed", "E = 0"), ("added", "F = 0")],
    ]
    assert "  +   20 |     wanted = y * 0.59\n      21 |     loss =" in str(result)
    edit = cli("diff", "old.py", "new.py", "--format", "json").json["edits"][0]
    assert (edit["file"], edit["line"], edit["lines"][0]["kind"]) == ("new.py", 20, "context")


def test_a_baseline_knows_which_lines_changed_without_holding_their_text(edited):
    buglab.record("old.py", "old.trace")
    assert "y * 0.95" not in Path("old.trace").read_text()
    assert list(map(changed, buglab.diff("old.trace", "new.py").edits)) == [
        [("removed", "?"), ("added", "wanted = y * 0.59")],
        [("removed", "?"), ("added", "F = 0")],
    ]


def test_a_moved_line_is_shown_where_it_was_and_where_it_is(loop):
    zero, backward = "    optimizer.zero_grad()\n", "    loss.backward()\n"
    loop(name="old.py")
    loop((zero, ""), (backward, backward + zero), name="new.py")
    [edit] = buglab.diff("old.py", "new.py").edits
    assert changed(edit) == [("removed", zero.strip()), ("added", zero.strip())]
    assert "loss.backward()" in [each.source.strip() for each in edit.lines]


def test_a_deleted_line_counts_only_if_it_had_run(loop):
    never = (LOSS, LOSS + "    if step > 99:\n        pass\n")
    loop(never, ("pass\n", "pass\n        never = 1\n"), name="old.py")
    loop(never, ("    optimizer.zero_grad()\n", ""), name="new.py")
    [edit] = buglab.diff("old.py", "new.py").edits
    assert changed(edit) == [("removed", "optimizer.zero_grad()")]


def test_modules_beside_two_scripts_are_paired(loop, write_script):
    for folder, rate in (("a", 0.1), ("b", 0.2)):
        loop(("lr=0.1", "lr=RATE"), name=f"{folder}/train.py", before="from rates import RATE\n")
        write_script(f"RATE = {rate}\n", f"{folder}/rates.py")
    [edit] = buglab.diff("a/train.py", "b/train.py").edits
    assert str(edit.location) == "b/rates.py:1"
    assert changed(edit) == [("removed", "RATE = 0.1"), ("added", "RATE = 0.2")]


def test_an_edit_in_a_notebook_is_placed_in_its_cell(loop):
    source = loop(("lr=0.1", "lr=RATE")).read_text()
    for name, rate in (("old", 0.1), ("new", 0.2)):
        texts = ["%time x = 1", f"import os\nRATE = {rate}", source]
        cells = [{"cell_type": "code", "source": text} for text in texts]
        Path(f"{name}.ipynb").write_text(json.dumps({"cells": cells}))
    [edit] = buglab.diff("old.ipynb", "new.ipynb").edits
    assert str(edit.location) == "new.ipynb:cell 2:2"
