"""`--blame` lists each edit that changes the run, and no other."""

from pathlib import Path

import pytest
from repositories import commit_all

import buglab
from buglab.commands.formats import render

pytestmark = pytest.mark.slow

RATE = ("lr=0.1", "lr=0.2")  # on line 7
METRIC = ("{score:.4f}", "{2 * score:.4f}")  # on line 16
RENAME = ("optimizer", "sgd")


def blamed(old="old.py", new="new.py", **options):
    result = buglab.diff(old, new, blame=True, **options)
    return [
        ([str(edit.location) for edit in group.edits], group.effect.cause) for group in result.blame
    ]


def test_a_meant_change_does_not_hide_a_broken_metric(loop, cli):
    loop(name="old.py")
    loop(RATE, METRIC, ("loss =", "error ="), ("loss.back", "error.back"), name="new.py")
    assert "--blame" in cli("diff", "old.py", "new.py").out
    done = cli("diff", "old.py", "new.py", "--blame", "--format=json", "--out=page.html")
    found = [(each["edits"][0]["line"], each["effect"]["cause"]) for each in done.json["blame"]]
    assert done.code == 1 and found == [(7, "LR"), (16, "printed metric")]
    assert "1 other edit made no difference" in done.json["notes"]
    assert "new.py:16" in Path("page.html").read_text().partition('id="blame"')[2]


def test_the_fixture_fails_with_the_list(loop, runner, tmp_path):
    from buglab.commands.fixture import Gate

    loop(name="old.py")
    loop(RATE, name="new.py")
    with pytest.raises(AssertionError, match=r"(?s)new.py:7.*effect: step 1: LR"):
        Gate(runner, tmp_path, iter(()), False, print).assert_same("old.py", "new.py", blame=True)


def test_a_shared_import_does_not_tie_a_harmless_edit_to_a_guilty_one(loop):
    loop(name="old.py")
    harmless = ("range(6)", "range(math.floor(6.5))")
    loop(("lr=0.1", "lr=math.sqrt(0.1)"), harmless, name="new.py", before="import math\n")
    assert blamed() == [(["new.py:1", "new.py:8"], "LR")]


def test_edits_that_crash_apart_form_one_group(loop, write_script):
    write_script("rate: 0.1\nunused: 1\nsteps: 6\n", "run.yaml")
    read = "settings = dict(line.split(': ') for line in open('run.yaml'))\n"
    uses = ("lr=0.1", "lr=float(settings['rate'])"), ("range(6)", "range(int(settings['steps']))")
    script = loop(*uses, before=read)
    write_script("", "README.md")
    commit_all()
    write_script("speed: 0.2\nunused: 2\nsteps: 4\n", "run.yaml")
    write_script("more", "README.md")
    script.write_text(script.read_text().replace("'rate'", "'speed'"))
    assert blamed("train.py", None, against="HEAD") == [
        (["train.py:8", "run.yaml:1"], "LR"),
        (["run.yaml:3"], "update"),
    ]


def test_edits_that_matter_only_together_form_one_group(loop):
    both = ("lr=0.1", "lr=0.1 + first * second")
    loop(both, name="old.py", before="first = 0\nkept = 0\nsecond = 0\n")
    loop(both, METRIC, name="new.py", before="first = 1\nkept = 0\nsecond = 1\n")
    assert blamed() == [(["new.py:1", "new.py:3"], "LR"), (["new.py:19"], "printed metric")]


def test_edits_that_cancel_out_and_a_moved_line_are_not_blamed(loop):
    zero, step = "    optimizer.zero_grad()\n", "    optimizer.step()\n"
    loop(("lr=0.1", "lr=0.1 * scale"), name="old.py", before="scale = 1\n")
    moved = (zero, ""), (step, step + zero)
    loop(("lr=0.1", "lr=0.05 * scale"), *moved, METRIC, name="new.py", before="scale = 2\n")
    assert blamed() == [(["new.py:17"], "printed metric")]


def test_the_edit_that_crashes_is_named_beside_the_others(loop):
    loop(name="old.py")
    loop(RATE, ("model.eval()", "model.evaluate()"), name="new.py")
    assert blamed() == [(["new.py:7"], "LR"), (["new.py:13"], "crash")]


def test_a_file_that_native_code_reads_is_found(loop, write_script):
    size = ("lr=0.1", "lr=os.path.getsize('table.bin') / 10")
    loop(size, before="import os\n")
    for text in ("a", "ab"):
        write_script(text, "table.bin"), write_script(text, "notes.txt")
        if text == "a":
            commit_all()
    assert blamed("train.py", None, against="HEAD") == [(["table.bin"], "LR")]


def test_other_arguments_are_not_held_against_an_edit(loop):
    rate = ("lr=0.1", "lr=float(sys.argv[1])")
    loop(rate, name="old.py", before="import sys\n")
    loop(rate, METRIC, ("range(6)", "range(3 + 3)"), name="new.py", before="import sys\n")
    result = buglab.diff("old.py", "new.py", old_args=["0.1"], new_args=["0.2"], blame=True)
    assert [str(edit.location) for edit in result.edits] == ["new.py:17"]
    assert any("arguments" in note and "learning rate" in note for note in result.notes)
    assert "::error file=new.py,line=17," in render(result, "github")


def test_it_costs_nothing_for_runs_that_are_the_same_and_needs_the_old_source(loop, jobs, cli):
    loop(name="old.py")
    loop(RENAME, name="new.py")
    assert blamed() == [] and len(jobs) == 2
    buglab.record("old.py", "old.trace")
    done = cli("diff", "old.trace", "new.py", "--blame")
    assert done.code == 2 and "--against" in done.err
