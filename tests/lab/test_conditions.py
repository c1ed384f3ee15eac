"""The lab under several conditions, on real runs."""

import json

import pytest

from buglab.lab.claims import judge_claims
from buglab.lab.results import Trait
from buglab.report.crib_sheet import conditions_map
from buglab.report.results_file import load

pytestmark = pytest.mark.slow

ONE_SEED = "--device", "cpu", "--seeds", 1, "--out", "out"


def claim(results, name):
    return next(each for each in judge_claims(results) if each.name == name)


def test_without_zero_grad_sgd_diverges_unless_a_clip_hides_it(cli, project):
    only = "--only", "zero-grad-missing"
    cli("run", "--loop", "spiral-sgd,spiral-sgd-unclipped", *only, *ONE_SEED)
    results = load("out")
    clipped, unclipped = (row.runs[0].measures.final_loss for row in results.results)
    assert clipped < 0.1 and unclipped > 10
    assert claim(results, "training-diverges").condition == (
        "when the optimizer is SGD with momentum and the gradient is not clipped"
    )
    found = conditions_map(results)
    assert list(map(str, found.columns)) == ["SGD with clipping", "SGD with no clipping"]
    assert found.mistakes["zero-grad-missing"][1].row.looks == "broken"


def test_the_recurrent_nets_gradients_explode_without_its_clip(cli, project):
    cli("run", "--loop", "recurrent", "--only", "clip-missing", *ONE_SEED)
    results = load("out")
    assert results.experiments[0].traits == [Trait.MOMENTUM, Trait.CLIP, Trait.RECURRENT]
    assert claim(results, "clip-saves-recurrent-nets").outcome == "confirmed"


@pytest.mark.parametrize(("words", "seeds"), [((), 5), (("--seeds", 1), 1)])
def test_a_mutant_outside_the_range_runs_on_more_seeds_if_it_may(cli, project, words, seeds):
    only = "--only", "scheduler-per-epoch,zero-grad-after-step", "--device", "cpu"
    out = cli("run", "--loop", "onecycle", *only, *words, "--format", "json")[1]
    row, control = json.loads(out)["results"]
    assert (row["looks"], row["looks_seeds"]) == ("worse", seeds)
    assert [run["seed"] for run in row["runs"]] == list(range(seeds))
    assert row["effect"] is None if seeds == 1 else row["effect"]["low"] > 0
    assert len(control["runs"]) == 1
