"""A pass lists the edited lines that never ran."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from repositories import commit_all

import buglab
from buglab.commands.diff import sides
from buglab.commands.formats import render
from buglab.experiment import options

pytestmark = pytest.mark.slow

FINAL = ('print(f"score {score:.4f}")', 'print(f"score {2 * score:.4f}")')  # on line 16


def places(result):
    assert result.same, str(result)
    return [str(edit.location) for edit in result.unexercised]


@pytest.fixture
def low_default_cap(monkeypatch):
    for module in (options, sides):
        monkeypatch.setattr(module, "DEFAULT_STEPS", 3)


def test_every_format_lists_them_and_no_further_run_is_made(loop, cli, jobs):
    loop(name="old.py")
    loop(FINAL, ("lr=0.1", "lr=1 / 10"), name="new.py")
    result = buglab.diff("old.py", "new.py", steps=3)
    assert places(result) == ["new.py:16"] and len(jobs) == 2
    assert "never ran: new.py:16" in str(result)
    [edit] = json.loads(render(result, "json"))["unexercised"]
    assert (edit["file"], edit["line"], edit["source"]) == ("new.py", 16, FINAL[1])
    assert "::warning file=new.py,line=16," in render(result, "github")
    suite = ElementTree.fromstring(render(result, "junit"))[0]
    assert suite.get("skipped") == "1" and FINAL[1] in suite.find("testcase/skipped").text
    assert cli("diff", "old.py", "new.py", "--steps=3", "--out=page.html").code == 0
    assert "new.py:16" in Path("page.html").read_text().partition('id="unexercised"')[2]


def test_the_default_cap_cannot_pass_them(loop, cli, low_default_cap):
    loop(name="old.py")
    loop(FINAL, name="new.py")
    done = cli("diff", "old.py", "new.py")
    assert done.code == 3
    assert all(word in done.err for word in ("new.py:16", "--steps", "--short"))
    assert cli("diff", "old.py", "new.py", "--steps=3").code == 0
    loop(("lr=0.1", "lr=1 / 10"), name="new.py")
    assert cli("diff", "old.py", "new.py").code == 0


def test_a_baselines_cap_is_the_users_own_unless_it_is_the_default(loop, cli, low_default_cap):
    loop()
    buglab.record("train.py", "default.trace")
    buglab.record("train.py", "own.trace", steps=2)
    loop(FINAL)
    assert cli("diff", "default.trace", "train.py").code == 3
    assert places(buglab.diff("own.trace", "train.py")) == ["train.py:16"]


def test_a_deleted_line_counts_if_old_never_ran_it(loop):
    loop(name="old.py", before="unused = 1\n", after="torch.save(model, 'last.pt')\n")
    loop(name="new.py")
    buglab.record("old.py", "old.trace", steps=3)
    for old in ("old.py", "old.trace"):
        [edit] = buglab.diff(old, "new.py", steps=3).unexercised
        assert [(each.kind, each.line) for each in edit.lines] == [("removed", 18)]


def test_a_signature_is_exercised_by_a_call(loop):
    for name, size in (("old.py", 1), ("new.py", 2)):
        functions = f"def idle(k={size}):\n    return k\ndef used(k={size}):\n    return 0\n"
        loop(name=name, before=f"{functions}used()\n")
    assert places(buglab.diff("old.py", "new.py")) == ["new.py:1"]


@pytest.mark.parametrize(
    "use",
    [
        "list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: f(x)))",
        "torch.jit.script(f)(x)",
    ],
    ids=["a loader's worker", "TorchScript"],
)
def test_a_line_that_ran_elsewhere_is_not_listed(loop, use):
    for name, body in (("old.py", "rows + 1"), ("new.py", "1 + rows")):
        loop(name=name, after=f"def f(rows):\n    return {body}\n{use}\n")
    assert places(buglab.diff("old.py", "new.py")) == []


def test_a_function_that_cannot_hold_a_witness_is_no_crash(loop):
    # As Numba does, this takes the bytecode without Python's built-in names.
    use = "type(f)(f.__code__, {'__builtins__': {}})(x)\n"
    for name, body in (("old.py", "rows + 1"), ("new.py", "1 + rows")):
        loop(name=name, after=f"def f(rows):\n    return {body}\n{use}")
    result = buglab.diff("old.py", "new.py")
    assert result.same and "which edited lines ran" in result.uncompared[0]


def test_of_a_revision_only_modules_that_the_script_can_reach_count(loop, write_script, jobs):
    loop(before="exec(open('settings.py').read())\n", after="from final import report\n")
    for version in (1, 2):
        for name in ("final", "settings", "unrelated"):
            write_script(f"report = {version}\n", f"{name}.py")
        if version == 1:
            commit_all()
    assert places(buglab.diff("train.py", against="HEAD", steps=3)) == ["final.py:1"]
    assert len(jobs) == 2


def test_modules_beside_two_scripts_cost_no_further_run(loop, write_script, jobs):
    for folder, number in (("a", 1), ("b", 2)):
        loop(name=f"{folder}/train.py", before="import helpers\n")
        write_script(f"def idle():\n    return {number}\n", f"{folder}/helpers.py")
    assert places(buglab.diff("a/train.py", "b/train.py")) == ["b/helpers.py:2"]
    assert len(jobs) == 2


def test_a_file_that_stood_in_for_the_edited_lines_is_named(loop, write_script):
    write_script("1", "made.txt")
    for name, number in (("old.py", 1), ("new.py", 2)):
        cache = "import os\nCACHE = 'made.txt'\nif not os.path.exists(CACHE):\n"
        loop(
            name=name, before=f"{cache}    open(CACHE, 'w').write('{number}')\nopen(CACHE).read()\n"
        )
    result = buglab.diff("old.py", "new.py")
    assert places(result) == ["new.py:4"]
    assert any("made.txt" in note and "new.py:5" in note for note in result.notes)
