"""`diff` shows the edited lines that had run when the difference showed."""

import json
from pathlib import Path

import pytest

import buglab

pytestmark = pytest.mark.slow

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


def test_the_guilty_edit_leads_however_many_harmless_ones_ran_after_it(loop):
    padding = "".join(f"    kept{n} = 0\n" for n in range(5))
    loop((LOSS, f"{padding}    seen = 1\n{padding}{LOSS}"), name="old.py")
    later = (LOSS, f"{padding}    seen = 2\n{padding}{LOSS}"), ("loss =", "error =")
    loop(*later, ("loss.back", "error.back"), ("randn(16, 1)", "randn(16, 1) + 1"), name="new.py")
    assert buglab.diff("old.py", "new.py").edits[0].location.line == 5


def test_half_of_a_harmless_rewrite_is_not_taken_for_the_cause(loop):
    padding = "    kept = 0\n" * 5
    loop((LOSS, padding + LOSS), name="old.py")
    split = (
        "    loss = nn.functional.mse_loss(model(x), y, reduction='sum')\n    loss = loss / 16\n"
    )
    loop((LOSS, padding + split), ("randn(16, 1)", "randn(16, 1) + 1"), name="new.py")
    assert [edit.location.line for edit in buglab.diff("old.py", "new.py").edits] == [5, 15]


def test_against_a_baseline_what_sets_up_the_difference_leads(loop):
    loop(name="old.py")
    buglab.record("old.py", "old.trace")
    loop(("lr=0.1", "lr=0.2"), ("optimizer.zero_grad()", "model.zero_grad()"), name="new.py")
    assert buglab.diff("old.trace", "new.py").edits[0].location.line == 7


def test_a_changed_file_that_the_script_read_is_named(loop, write_script):
    loop(("lr=0.1", "lr=float(open('rate.txt').read())"), after="open('same.txt').read()\n")
    for name in ("rate.txt", "same.txt", "unread.txt"):
        write_script("0.1", name)
    buglab.record("train.py", "old.trace")
    for name in ("rate.txt", "unread.txt"):
        write_script("0.2", name)
    result = buglab.diff("old.trace", "train.py")
    assert [str(edit.location) for edit in result.edits] == ["rate.txt"]
    assert "rate.txt has changed" in str(result)


LIBRARY = """\
import torch

__version__ = "{version}"


def fit(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        wanted = y * {scale}
        output = model(x, {extra})
        loss = torch.nn.functional.mse_loss(output, wanted)
        kept = 0
        kept += 1
        kept += 2
        kept += 3
        kept += 4
        logged = "{version}"
        loss.backward()
        optimizer.step()
"""
USER = """\
import torch, trainer
class Net(torch.nn.Linear):
    def forward(self, x, count=None):
        return super().forward(x)
trainer.fit(Net(4, 1), torch.randn(8, 4), torch.randn(8, 1))
"""


def test_after_an_upgrade_the_line_inside_the_library_is_named(write_script, monkeypatch):
    write_script("", "app/pyproject.toml")
    write_script(USER, "app/train.py")
    library = write_script(LIBRARY.format(version=1, scale=1, extra=""), "installed/trainer.py")
    monkeypatch.setenv("PYTHONPATH", str(library.parent))
    buglab.record("app/train.py", "old.trace")
    assert str(library.parent) not in Path("old.trace").read_text()
    library.write_text(LIBRARY.format(version=2, scale=2, extra="count=torch.tensor(8)"))
    result = buglab.diff("old.trace", "app/train.py")
    assert result.cause == "forward"  # the extra argument has left the output as it was
    assert str(result.differences[0].new_location) == f"{library}:12"
    assert changed(result.edits[0])[2] == ("added", "wanted = y * 2")
    assert all("logged" not in (line.source or "") for each in result.edits for line in each.lines)


def test_an_edit_that_first_ran_just_before_the_difference_leads(loop):
    step, padding = "    optimizer.step()\n", "    kept = 0\n" * 5
    for name, scale in (("old.py", 1), ("new.py", 2)):
        late = f"{step}{padding}    if step == 3:\n        y = y * {scale}\n"
        loop((step, late), (LOSS, f"    seen = {scale}\n{LOSS}"), name=name)
    buglab.record("old.py", "old.trace")
    sources = [edit.location.source.strip() for edit in buglab.diff("old.trace", "new.py").edits]
    assert sources == ["y = y * 2", "seen = 2"]
