"""Which trials the default run holds, and what `--all` adds."""

import pytest

from buglab.lab import expectations, plan
from buglab.lab.plan import LOOPS
from buglab.mutation import generate
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.mutant import Group
from buglab.report.results_file import load


def by_default(loop):
    return {name for name, entry in CATALOGUE.items() if LOOPS[loop].runs_by_default(entry)}


@pytest.mark.parametrize("loop", ["spiral", "amp", "onecycle"])
def test_a_tutorial_loop_runs_every_core_mistake_and_control(loop):
    assert by_default(loop) >= {n for n, e in CATALOGUE.items() if e.group is not Group.FURTHER}


@pytest.mark.parametrize("loop", ["spiral-unclipped", "spiral-sgd", "spiral-sgd-unclipped"])
def test_a_condition_runs_the_core_mistakes_of_zero_grad_the_clip_and_the_schedule(loop):
    assert {name for name in by_default(loop) if CATALOGUE[name].group is Group.CORE} == {
        *("zero-grad-missing", "zero-grad-after-backward", "clip-before-backward"),
        *("clip-after-step", "scheduler-per-batch", "scheduler-per-epoch", "scheduler-before-step"),
    }


def test_every_mistake_is_in_the_default_run_and_names_only_loops_that_exist():
    assert set().union(*map(by_default, LOOPS)) == set(CATALOGUE)
    assert {loop for entry in CATALOGUE.values() for loop in entry.loops} <= set(LOOPS)


def test_expect_does_not_miss_the_trials_that_only_all_runs(cli, project, monkeypatch):
    core, further = "zero-grad-missing", "lr-too-high"
    monkeypatch.setattr(plan, "LOOPS", {"onecycle": LOOPS["onecycle"]})
    monkeypatch.setattr(generate, "CATALOGUE", {name: CATALOGUE[name] for name in (core, further)})
    one_seed = "--device", "cpu", "--seeds", 1, "--out", "out"

    cli("run", "--all", *one_seed, "--write-verdicts", "all.csv")
    whole = load("out")
    assert [row.mutant for row in whole.results] == [core, further]
    cli("run", *one_seed, "--write-verdicts", "default.csv")
    default = load("out")
    assert [row.mutant for row in default.results] == [core]

    for results, file in ((default, "all.csv"), (whole, "default.csv")):
        expected = expectations.read(project.with_name(file))
        outcome = expectations.check(results, expected, is_partial=False)
        assert (outcome.checked, outcome.changed) == (1, [])
        assert outcome.not_checked[0].startswith("1 not checked")
