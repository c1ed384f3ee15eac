"""Curves of mutants that do not train the reference's weights, or not to the end."""

import pytest

from buglab.lab.laboratory import run_lab
from buglab.lab.plan import Request

pytestmark = pytest.mark.slow

MUTANTS = "convert-after-optimizer-overwrite", "seed-missing", "updates-stop", "clip-after-step"


@pytest.fixture(scope="module")
def curves(runner):
    request = Request(loops=("onecycle",), only=MUTANTS, devices=("cpu",), seeds=1)
    results = run_lab(request, runner)
    reference = results.experiments[0].references[0].curves
    return {"reference": reference} | {row.mutant: row.runs[0].curves for row in results.results}


def test_curves_go_on_after_the_last_update(curves):
    reference, stopped = curves["reference"], curves["updates-stop"]
    assert stopped["lr"].x == [1, 2, 3, 4]
    for name in ("loss", "validation_loss"):
        assert stopped[name].x == reference[name].x
    assert set(stopped["validation_loss"].y) == {reference["validation_loss"].y[0]}
    distance = stopped["weight_distance"].y
    assert distance[:4] == [0] * 4 and 0 < distance[4] < distance[-1] and len(distance) == 12


@pytest.mark.parametrize("mutant", ["convert-after-optimizer-overwrite", "seed-missing"])
def test_no_distance_is_drawn_between_other_parameters_or_other_seeds(curves, mutant):
    assert "loss" in curves[mutant] and "weight_distance" not in curves[mutant]


def test_a_clip_after_the_step_is_not_drawn_as_the_next_step_s(curves):
    assert "grad_norm_before_clip" in curves["reference"]
    assert "grad_norm_before_clip" not in curves["clip-after-step"]
