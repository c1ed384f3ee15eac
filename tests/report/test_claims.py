import dataclasses

import pytest

from buglab.lab.claims import judge_claims
from buglab.lab.claims.cases import cases_of
from buglab.lab.claims.core import CORE_CLAIMS
from buglab.lab.claims.judging import THE_EIGHT
from buglab.lab.results import Trait

# On the stored run: the outcome, and a mutant whose real measurements would give the opposite.
MEASURED = {
    "conversion-orphans-optimizer": ("conditional", "zero-grad-after-backward"),
    "gradients-pile-up": ("confirmed", "clip-after-step"),
    "training-diverges": ("not tested", "clip-after-step"),
    "late-zero-grad-accumulates": ("refuted", "zero-grad-missing"),
    "late-zero-grad-wipes": ("conditional", "zero-grad-missing"),
    "early-clip-does-nothing": ("confirmed", "zero-grad-missing"),
    "late-clip-does-nothing": ("confirmed", "zero-grad-missing"),
    "schedule-too-fast": ("confirmed", "scheduler-before-step"),
    "first-rate-skipped": ("confirmed", "scheduler-per-batch"),
    "scheduler-order-warns": ("confirmed", "scheduler-per-batch"),
    "trains-in-eval-mode": ("confirmed", "clip-after-step"),
    "validation-corrupted": ("conditional", "no-grad-missing"),
    "evaluation-leaks": ("conditional", "no-grad-missing-retained"),
    "summed-loss-keeps-graphs": ("confirmed", "clip-after-step"),
    "summed-loss-explodes": ("not tested", "loss-accumulated"),
    "logging-pins-graph": ("refuted", "loss-accumulated"),
}
BY_NAME = {claim.name: claim for claim in CORE_CLAIMS}


def judged(results):
    return {judgement.name: judgement for judgement in judge_claims(results)}


def test_the_claims_on_a_real_run(results_of):
    found = judged(results_of())
    assert {name: found[name].outcome for name in BY_NAME} == {
        name: outcome for name, (outcome, _) in MEASURED.items()
    }
    # That release recorded no conditions, so the trials are named.
    assert found["validation-corrupted"].condition.startswith("on amp cpu fp32, ")
    assert "it needs a trial when" in found["training-diverges"].condition
    assert found["evaluation-leaks"].condition == "when the losses are summed as tensors"
    assert found["conversion-orphans-optimizer"].condition.startswith(
        "under set_overwrite_module_params_on_conversion(True), on "
    )


@pytest.mark.parametrize("name", BY_NAME)
def test_each_claim_comes_out_differently_on_other_data(results_of, name):
    outcome, other = MEASURED[name]
    results = results_of(other, loop="amp", precision="fp32")
    for experiment in results.experiments:
        experiment.traits = [Trait.MOMENTUM, Trait.DROPOUT]
    results.results = [
        dataclasses.replace(row, entry=entry)
        for row in results.results
        for entry in BY_NAME[name].mutants
    ]
    for case in cases_of(results):
        if leak := case.mutant.measures.leak:
            leak.slope *= 100
    assert judged(results)[name].outcome in {"confirmed", "refuted"} - {outcome}


def test_a_claim_whose_mutant_did_not_run_is_not_tested(results_of):
    assert {each.outcome for each in judge_claims(results_of("loss-not-scaled"))} == {"not tested"}


def test_a_loop_that_cannot_show_the_mistake_tests_nothing(results_of):
    found = judged(results_of("train-mode-missing", loop="spiral"))["trains-in-eval-mode"]
    assert (found.outcome, found.condition) == (
        "not tested",
        "none of the loops that ran can test it",
    )


def test_raising_is_judged_in_each_precision(results_of):
    results = results_of(*THE_EIGHT)

    def outcomes():
        found = judged(results)
        return [found[f"none-raises-{precision}"].outcome for precision in ("fp32", "bf16", "fp16")]

    assert outcomes() == ["confirmed", "not tested", "refuted"]  # one had no place in bf16
    for row in results.results:
        if row.device == "cpu":
            row.verdict = "crash" if row.precision == "fp32" else "equivalent"
    assert outcomes() == ["refuted", "confirmed", "confirmed"]


def test_somebody_s_own_loop_is_no_test_of_a_tutorial(own_results):
    assert judge_claims(own_results()) == []
