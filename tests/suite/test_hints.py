import subprocess

import pytest

from buglab.execution.target import module_target, script_target
from buglab.lab.results import Change, Row
from buglab.suite.scoring import hint_for


def row_with(*causes, **facts):
    changes = [Change(1, cause, "the number", "2", "16") for cause in causes]
    return Row(**{"verdict": "silent", "changes": changes, **facts})


def call_in(hint):
    """What the hint's test asks of the fixture."""
    calls, names = [], {}

    class Gate:
        def __getattr__(self, method):
            return lambda *args, **options: calls.append((method, *args, options))

    exec(hint, names)
    [test] = [value for name, value in names.items() if name.startswith("test_")]
    test(Gate())
    return calls[0]


def test_a_rule_calls_for_assert_clean_with_the_scripts_arguments(project):
    args = ["--name", 'it\'s "é"\n\\']
    target = script_target(project.root / "src/loop.py", args)
    hint = hint_for(row_with("gradient", rules=["gradient-reused"]), target, 7, ["graph-kept"])
    options = {"args": args, "steps": 7, "ignore": ["graph-kept"]}
    assert call_in(hint) == ("assert_clean", "src/loop.py", options)


@pytest.mark.parametrize(
    "row", [row_with("LR"), row_with(verdict="crash"), row_with("LR", rules=["switched-off"])]
)
def test_any_other_change_calls_for_a_baseline(project, row):
    hint = hint_for(row, module_target("src.loop"), None, ignored=["switched-off"])
    assert call_in(hint) == ("assert_matches_baseline", "-m src.loop", {"exact": True})


@pytest.mark.parametrize(
    ("cause", "advice"), [("host syncs", "Tensor.item"), ("main-process batches", "num_workers")]
)
def test_a_count_is_not_left_to_the_fixture(project, cause, advice):
    hint = hint_for(row_with(cause), script_target("src/loop.py"), None)
    assert "buglab_gate" not in hint
    assert advice in hint and "from 2 to 16" in hint


@pytest.mark.parametrize(
    ("row", "mutated"),
    [
        (row_with("repeatability", "initial weights"), "import random; print(random.random())"),
        (
            row_with(verdict="warning", warnings=["UserWarning: step 3 came late"]),
            "import warnings; warnings.warn('step 4 came late')",
        ),
    ],
)
def test_what_the_fixture_cannot_see_gets_a_test_that_does(project, row, mutated):
    project.write("hint.py", hint_for(row, script_target("src/loop.py"), None))
    run_it = "import hint; [f() for name, f in vars(hint).items() if name.startswith('test_')]"
    command = project.checking(run_it)
    assert subprocess.run(command, shell=True).returncode == 0
    project.write("src/loop.py", mutated)
    assert b"AssertionError" in subprocess.run(command, shell=True, capture_output=True).stderr
