import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_loop import BACKWARD, LOOP, STEP, ZERO, edited

from buglab.analysis.run import Run
from buglab.experiment.noise import Noise
from buglab.experiment.verdicts import judge
from buglab.lab.curves import MOST_POINTS, thin
from buglab.lab.measures import Spread, looks_of, looks_over_seeds, paired_effect
from buglab.lab.rows import timeline_of

NOISY = edited(("    total = 0.0\n", "    total = 0.0\n    if epoch == 2:\n        torch.seed()\n"))


@pytest.mark.parametrize(
    ("verdict", "cause", "edits"),
    [
        ("crash", None, [(BACKWARD, BACKWARD + BACKWARD)]),
        ("warning", None, [("loss.item()\n", "float(loss)\n")]),
        ("silent", "gradient", [(ZERO, "")]),
        ("silent", "host syncs", [(STEP, STEP + "        loss.item()\n")]),
        ("equivalent", None, [(ZERO, ""), (STEP, STEP + ZERO)]),
    ],
)
def test_the_verdict_follows_from_the_two_traces(trace_of, verdict, cause, edits):
    judgement = judge(Run(trace_of(LOOP)), Run(trace_of(edited(*edits))), Noise())
    assert judgement.verdict == verdict
    assert [change.cause for change in judgement.changes[:1]] == [cause] * bool(cause)


def test_noise_hides_only_what_comes_after_it(trace_of):
    reference = Run(trace_of(NOISY))
    noise = Noise.between(reference, Run(trace_of(NOISY)))
    assert noise.first.step == 11
    early = edited((ZERO, ""), source=NOISY)
    late = edited(("0.1)", "0.1 + epoch // 3)"), source=NOISY)
    assert judge(reference, Run(trace_of(early)), noise).verdict == "silent"
    assert judge(reference, Run(trace_of(late)), noise).verdict == "inconclusive"


def test_a_timeline_shows_where_the_gradient_is_wiped(trace_of):
    run = Run(trace_of(edited((ZERO, ""), (BACKWARD, BACKWARD + ZERO))))
    moments = timeline_of(run, 2)
    assert [m.action for m in moments] == ["forward", "backward", "clear", "clip", "step"]
    assert [bool(m.grad_norm) for m in moments] == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("final", "looks"),
    [(0.2, "better"), (0.52, "normal"), (1.0, "worse"), (1.9, "broken"), (math.nan, "broken")],
)
def test_looks_is_judged_against_the_spread_over_seeds(final, looks):
    assert Spread.of([0.45, 0.5, 0.55], start=2.0).looks([final]) == looks


def test_weights_that_never_move_look_broken_however_wide_the_spread(trace_of):
    wide = Spread.of([0.0, 50.0], start=2.0)
    still = Run(trace_of(edited((ZERO, ""), (BACKWARD, BACKWARD + ZERO))))
    assert looks_of([still], wide, "training loss") == "broken"
    assert looks_of([Run(trace_of(LOOP))], wide, "training loss") == "normal"


@pytest.mark.parametrize(
    ("finals", "looks"),
    [
        ([0.30, 0.36, 0.41], "better"),
        ([0.65, 0.71, 0.76], "worse"),
        ([0.39, 0.39, 0.70], "unclear"),  # the middle run is out of range, which may be luck
        ([0.62, 0.63, 0.40], "unclear"),
        ([0.45, 0.50, 0.90], "unclear"),  # the middle run is in range, and another far outside
        ([0.45, 0.50, math.inf], "unclear"),
        ([0.59, 0.41, 0.50], "normal"),
        ([0.51, 0.56, 0.61], "normal"),  # one seed is just outside, and the effect is small
        ([0.70, 0.80, 900.0], "broken"),  # an interval that wide proves nothing normal
        ([0.70, 0.80, math.inf], "broken"),
        ([0.39], "better"),  # one seed has no interval, and its row says so
    ],
)
def test_better_and_worse_need_an_interval_that_excludes_zero(finals, looks):
    reference = [0.45, 0.5, 0.55]
    spread, effect = Spread.of(reference, start=2.0), paired_effect(reference, finals)
    assert looks_over_seeds(finals, spread, effect) == looks


def test_the_paired_effect_has_students_interval():
    effect = paired_effect([1.0, 2.0, 3.0], [0.9, 1.8, 2.7])
    assert (effect.mean, effect.high - effect.mean) == pytest.approx((-0.2, 0.24841), abs=1e-5)
    assert paired_effect([1.0], [0.9]) is None
    assert paired_effect([1.0, 2.0, 3.0], [0.9, 1.8, math.nan]) is None


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(length=st.integers(1, 5000), places=st.tuples(*[st.floats(0, 1)] * 3))
def test_thinning_keeps_spikes_gaps_and_the_first_differing_step(length, places):
    spike, gap, keep = (round(place * (length - 1)) for place in places)
    values = [math.sin(step) for step in range(length)]
    values[gap], values[spike] = math.nan, 50.0
    series = thin(list(enumerate(values)), keep)
    assert {0, spike, gap, keep, length - 1} <= set(series.x)
    assert series.x == sorted(set(series.x)) and len(series.x) <= MOST_POINTS + 7
