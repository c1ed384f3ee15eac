import json

import pytest

from buglab.lab.claims.cases import cases_of
from buglab.lab.results import Change, Effect, Series
from buglab.report import charts as charts_module
from buglab.report import sections, wording
from buglab.report.charts import Charts
from buglab.report.outputs import lab_page
from buglab.report.patches import patch_lines
from buglab.report.sections import Anchors, timelines
from buglab.report.symptoms import symptom_index


@pytest.fixture
def case_of(results_of):
    return lambda name: cases_of(results_of(name, loop="amp", precision="fp32"))[0]


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("zero-grad-after-backward", ["computed", "wiped", "nothing to clip", "none to use"]),
        ("clip-before-backward", ["wiped", "nothing to clip", "computed", "used"]),
        ("clip-after-step", ["wiped", "computed", "used", "clipped"]),
    ],
)
def test_the_timeline_says_what_happened_to_the_gradient(case_of, name, events):
    sides = timelines(case_of(name).row)
    told = {side: [beat.event for beat in beats if beat.event] for side, beats in sides.items()}
    assert told == {"reference": ["wiped", "computed", "clipped", "used"], "mutant": events}
    moved = "clip" if name.startswith("clip") else "clear"
    assert [b.moment.action for side in sides.values() for b in side if b.is_unmatched] == [
        moved
    ] * 2


def test_an_overflow_is_not_shown_as_a_gradient_under_the_limit(results_of):
    (case,) = cases_of(results_of("step-bypasses-scaler", precision="fp16"))
    told = [[b.event for b in beats if b.event] for beats in timelines(case.row).values()]
    assert [events[-2:] for events in told] == [
        ["not finite", "not used"],
        ["not finite", "used, not finite"],
    ]


def test_a_leak_is_projected_along_its_line(case_of):
    leak = sections.leak_of(case_of("loss-accumulated"), Charts())
    assert leak.projected * leak.fit.slope == pytest.approx(16e9, rel=0.05)
    assert sections.leak_of(case_of("no-grad-missing"), Charts()) is None


@pytest.mark.parametrize(
    ("low", "high", "words"), [(-3, -1, "lower"), (-1, 2, "zero"), (1, 3, "higher"), (0, 0, "same")]
)
def test_an_effect_is_a_finding_only_if_its_interval_leaves_out_zero(low, high, words):
    assert words in sections.interval_of(Effect(5, (low + high) / 2, low, high)).reading


def test_proofs_are_shown_only_where_their_data_is(results_of):
    marks = ["Projection, not a", "ran out of memory", "95% interval", "Decision boundary <"]
    leaking = results_of("no-grad-missing-retained", loop="amp", precision="fp32")
    spiral = results_of("zero-grad-missing", loop="spiral")
    spiral.results[0].effect = Effect(5, -0.04, -0.05, -0.03)
    shown = [[mark in page for mark in marks] for page in map(lab_page, (leaking, spiral))]
    assert shown == [[True, True, False, False], [False, False, True, True]]


def test_symptoms_lead_to_the_mistakes_that_produced_them(results_of):
    index = symptom_index(cases_of(results_of()))
    assert set(index["Rising memory"]) == {"no-grad-missing-retained", "loss-accumulated"}
    assert set(index["A learning rate that swings"]) == {"scheduler-per-batch"}
    assert "zero-grad-after-backward" in index["A flat training loss"]
    assert "clip-after-step" in index["Nothing that you would notice"]
    assert "loss-accumulated" not in index["Nothing that you would notice"]


@pytest.mark.parametrize(
    ("rules", "causes", "finder"),
    [
        (["graph-kept"], ["memory"], "check"),
        ([], ["host syncs", "gradient"], "diff"),
        ([], ["host syncs", "main-process batches", "repeatability"], "neither"),
    ],
)
def test_a_silent_mutant_names_what_finds_it(case_of, rules, causes, finder):
    row = case_of("clip-after-step").row
    row.rules, row.changes = rules, [Change(cause=cause) for cause in causes]
    assert wording.finder(row) == finder


def test_a_band_spans_the_seeds_even_where_they_were_thinned_differently():
    charts = Charts()
    seeds = [Series([1, 2, 3], [1.0, 5.0, 1.0]), Series([1, 3], [2.0, 4.0])]
    charts.overlay("loss", [{"loss": series} for series in seeds], [])
    data = json.loads(charts.as_json())
    low, high = (data["series"][number][1] for number in data["charts"][0]["lines"][0]["band"])
    assert (low, high) == ([1, 3, 1], [2, 5, 4])


def test_a_huge_run_is_thinned_and_keeps_its_spikes(monkeypatch):
    monkeypatch.setattr(charts_module, "_MOST_POINTS", 50)
    charts = Charts()
    spiked = Series(list(range(1000)), [99.0 if step == 417 else 1.0 for step in range(1000)])
    charts.overlay("loss", [{"loss": spiked}], [])
    ((x, y),) = json.loads(charts.as_json())["series"]
    assert len(x) <= 52 and y[x.index(417)] == 99


def test_code_that_looks_like_a_header_stays_in_the_patch():
    lines = patch_lines("--- a/x\r\n+++ b/x\r\n@@ -1,2 +1 @@\r\n--- x\r\n y\r\n")
    assert [(line.kind, line.text) for line in lines[1:]] == [("removed", "-- x"), ("context", "y")]


def test_names_that_differ_never_share_a_link():
    names = ["a@b", "a b", "a-b", "claims", "学", "習"]
    anchors = Anchors()
    ids = [anchors.of_mutant(name) for name in names]
    assert len({*ids, "claims", ""}) == len(names) + 2
    assert ids == [anchors.of_mutant(name) for name in names]


def test_the_first_chart_is_not_one_in_which_the_sides_coincide(results_of):
    (case,) = cases_of(results_of("zero-grad-missing", loop="onecycle"))
    case.row.telling_curve = "grad_norm"  # the clip binds on every update of both sides
    assert case.reference.curves["grad_norm"] == case.mutant.curves["grad_norm"]
    assert sections.charts_of(case, Charts())[0].title == "Gradient norm before clipping"
