"""The claims and the table of conditions, on a stored `run --all`."""

import copy
import dataclasses

import pytest

from buglab.lab.claims import judge_claims
from buglab.lab.claims.further import FURTHER_CLAIMS
from buglab.report.crib_sheet import conditions_map
from buglab.report.markdown import summary_markdown
from buglab.report.outputs import write_outputs

NOT_CONFIRMED = {
    "clip-saves-transformers": "not tested",
    "high-rate-gives-nan": "conditional",
    "attribute-is-not-moved": "not tested",
    "item-waits-for-gpu": "not tested",
    "workers-need-seeding": "refuted",
}


@pytest.fixture(scope="module")
def results(conditions_results):
    return conditions_results


def judged(results, rows=None):
    if rows is not None:
        results = dataclasses.replace(results, results=list(rows))
    return {judgement.name: judgement for judgement in judge_claims(results)}


def test_the_further_claims_on_a_real_run(results):
    found = judged(results)
    outcomes = {claim.name: found[claim.name].outcome for claim in FURTHER_CLAIMS}
    assert {name: o for name, o in outcomes.items() if o != "confirmed"} == NOT_CONFIRMED
    assert found["item-waits-for-gpu"].condition == "it needs a GPU"
    assert all(each.tried for each in found.values() if each.outcome == "refuted")


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        (
            "training-diverges",
            "when the optimizer is SGD with momentum and the gradient is not clipped",
        ),
        ("validation-corrupted", "when the model has dropout, or when the model has BatchNorm"),
        ("early-clip-does-nothing", "when each update has one backward pass"),
        ("late-zero-grad-wipes", "when no GradScaler is enabled"),
    ],
)
def test_a_condition_is_explained_whatever_the_loops_are_called(results, name, condition):
    def renamed(items):
        return [dataclasses.replace(item, loop=item.loop[::-1]) for item in items]

    others = dataclasses.replace(results, experiments=renamed(results.experiments))
    assert judged(others, renamed(results.results))[name].condition == condition


@pytest.mark.parametrize("claim", FURTHER_CLAIMS, ids=lambda claim: claim.name)
def test_no_further_claim_holds_on_the_runs_of_an_unrelated_mutant(results, claim):
    is_of_a_control = claim.name.endswith("-is-valid")
    other = "zero-grad-missing" if is_of_a_control else "zero-grad-after-step"
    rows = [row for row in results.results if row.mutant == other]
    swapped = (dataclasses.replace(row, entry=entry) for row in rows for entry in claim.mutants)
    evidence = judged(results, swapped)[claim.name].evidence
    assert evidence and not any(each.holds for each in evidence)


def test_a_claim_is_not_refuted_without_a_trial_under_its_conditions(results):
    rows = (row for row in results.results if row.loop != "spiral-sgd-unclipped")
    found = judged(results, rows)["training-diverges"]
    assert found.outcome == "not tested" and "the gradient is not clipped" in found.condition
    assert "some with" in found.tried


def test_a_split_that_the_claims_causes_do_not_explain_is_not_explained_by_chance(results):
    rows = [copy.deepcopy(row) for row in results.results if row.mutant == "zero-grad-missing"]
    for row in rows:
        row.runs[0].measures.loss_is_finite = row.loop != "transformer"
    assert "no recorded condition" in judged(results, rows)["training-diverges"].condition


def test_a_cause_is_not_ruled_out_because_no_loop_had_it_alone(results):
    rows = (row for row in results.results if row.loop in ("amp", "spiral"))
    assert judged(results, rows)["validation-corrupted"].condition.endswith("has BatchNorm")


def test_bytes_under_autocast_decide_no_claim(results):
    rows = [copy.deepcopy(row) for row in results.results if row.mutant == "loss-accumulated"]
    before = judged(results, rows)["summed-loss-explodes"]
    for row in rows:
        row.runs[0].measures.leak.slope *= 1 if row.precision == "fp32" else 1000
    after = judged(results, rows)["summed-loss-explodes"]
    assert (after.outcome, after.condition) == (before.outcome, before.condition)


def test_the_map_shows_how_a_missing_zero_grad_looks_under_each_condition(results):
    found = conditions_map(results)
    looks = (case.row.looks for case in found.mistakes["zero-grad-missing"])
    assert dict(zip(map(str, found.columns), looks, strict=True)) == {
        "Adam with clipping": "better",
        "Adam with no clipping": "worse",
        "SGD with clipping": "worse",
        "SGD with no clipping": "broken",
    }
    assert "| zero-grad-missing | **silent, looks better**: " in summary_markdown(results)


def test_one_condition_makes_no_map(results_of):
    assert conditions_map(results_of("zero-grad-missing")) is None


@pytest.mark.slow
def test_a_cell_of_the_map_leads_to_its_trial(results, open_page, tmp_path):
    rows = [row for row in results.results if row.mutant == "zero-grad-missing"]
    report = write_outputs(dataclasses.replace(results, results=rows), tmp_path)
    page = open_page(report, viewport={"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".by-condition a", has_text="broken").click()
    page.locator("[id='zero-grad-missing--spiral-sgd-unclipped-cpu-fp32']").wait_for()
