"""Each check of `report_audit.py` passes on sound results, and fails on its own fault."""

import copy

import pytest
import report_audit as audit

from buglab.lab.claims.cases import cases_of
from buglab.lab.results import Observation, Series
from buglab.lab.sentences import sentence_of
from buglab.report.outputs import write_outputs

pytestmark = pytest.mark.slow

MUTANTS = ("zero-grad-missing", "convert-after-optimizer", "loss-accumulated", "unscale-missing")
LEFT_OUT = "zero-grad-missing", "bf16"


@pytest.fixture
def results(results_of):
    """Stored results, with their sentences and their memory as they are made now."""
    results = results_of(*MUTANTS, loop="amp", precision="fp32")
    for case in cases_of(results):
        case.row.sentence = sentence_of(case.row, case.experiment)
        own, flat = case.mutant, Series(list(range(12)), [0.0] * 12)
        own.curves["memory"] = case.reference.curves["memory"] = flat
        if leak := own.measures.leak:
            own.curves["memory"] = Series(flat.x, [leak.slope * x for x in flat.x])
            own.measures.peak_training_bytes = 2 * case.reference.measures.peak_training_bytes
    return results


@pytest.fixture
def problems(open_page, tmp_path):
    def of(results, *checks):
        tab = open_page(write_outputs(results, tmp_path))
        page = tab.evaluate(audit.READ_PAGE)
        tab.close()
        return [problem for check in checks for problem in check(page)]

    return of


def run_of(results, mutant):
    return next(row for row in results.results if row.mutant == mutant).runs[0]


def test_sound_results_pass(results, problems):
    assert problems(results, *audit.CHECKS[:-1]) == []


def test_a_figure_that_its_chart_lacks(results, problems):
    curves = run_of(results, "zero-grad-missing").curves
    curves["validation_loss"].y[-1] *= 1.02
    curves["grad_norm_before_clip"].y[1] *= 1.02
    curves["weight_distance"].y = [0.0] * len(curves["weight_distance"].y)
    for row in results.results:
        row.sentence = row.sentence.replace("in 144 updates", "in 150 updates")
    run_of(results, "loss-accumulated").curves["memory"].y = [10.0 * x for x in range(12)]
    found = "\n".join(problems(results, audit.sentences_match_their_charts))
    for words in ("ends at", "update 2, the", "distance stays 0", "150 is in no", "grows by"):
        assert words in found


def test_a_mean_of_the_training_loss_is_drawn_where_a_sentence_quotes_it(results, problems):
    for case in cases_of(results):
        case.experiment.metric = "training loss"
        case.row.sentence = sentence_of(case.row, case.experiment)
    assert problems(results, audit.sentences_match_their_charts) == []
    run_of(results, "zero-grad-missing").measures.final_loss *= 1.02
    (found,) = problems(results, audit.sentences_match_their_charts)
    assert "training loss averages" in found


def test_curves_that_differ_where_nothing_changed(results, problems):
    run_of(results, "convert-after-optimizer").curves["memory"] = Series([1, 2], [0.0, -110_000.0])
    run_of(results, "unscale-missing").curves["weight_distance"].y[5] = 0.1
    assert len(problems(results, audit.unchanged_trials_coincide)) == 2


def test_a_claim_whose_link_lacks_its_count(results, problems, monkeypatch):
    monkeypatch.setattr("buglab.report.sections.measurements", lambda *_: [])
    run_of(results, "loss-accumulated").curves.pop("kept_steps")
    found = problems(results, audit.claims_link_to_their_evidence)
    assert any("summed-loss-keeps-graphs: its evidence lacks" in each for each in found)


@pytest.mark.parametrize(("digest", "contradicts"), [("same", False), ("other", True)])
def test_runs_that_are_called_identical_must_be_shown_so(results, problems, digest, contradicts):
    row = results.results[0]
    row.entry = "workers-unseeded"
    row.unseeded_runs = [Observation(curves=row.runs[0].curves) for _ in range(2)]
    for run, each in zip(row.unseeded_runs, ("same", digest), strict=True):
        run.measures = copy.copy(row.runs[0].measures)
        run.measures.weights_digest = each
    assert bool(problems(results, audit.claims_link_to_their_evidence)) == contradicts


def test_a_cell_with_no_verdict_or_no_reason(results_of, problems):
    results = results_of("zero-grad-missing", "unscale-missing", loop="amp")
    results.results = [row for row in results.results if (row.entry, row.precision) != LEFT_OUT]
    for row in results.results:
        row.reason = ""
    found = "\n".join(problems(results, audit.cells_have_a_verdict_or_a_reason))
    assert "zero-grad-missing: a cell has no verdict" in found and "gives no reason" in found


def test_a_leak_that_stays_below_the_reference(results, problems):
    own = run_of(results, "loss-accumulated")
    own.curves["memory"].y = [level - 1e6 for level in own.curves["memory"].y]
    own.measures.peak_training_bytes = 1000
    assert len(problems(results, audit.leaks_rise_above_the_reference)) == 2


def test_a_mistake_that_is_counted_or_expected_but_not_listed(results, problems, monkeypatch):
    monkeypatch.setattr("buglab.report.wording.Tally.headline", "2 of 5 mistakes were silent.")
    found = problems(results, audit.every_mistake_is_listed)
    assert found[0].startswith("the page lists 4 mistakes") and len(found) == 1 + 16
