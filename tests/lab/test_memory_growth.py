"""Planted leaks of known size, and the reference loops' own."""

import itertools

import pytest

from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.lab import memory_growth
from buglab.lab.measures import VALIDATION, measure
from buglab.report.results_file import load

pytestmark = pytest.mark.slow

LOOP = """\
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(8, 4), torch.randn(8, 1)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
kept = []
for step in range(1, {steps} + 1):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    {training}
    if step % 20 == 0:
        held = []
        with torch.set_grad_enabled({graphs}):
            for batch in range(6):
                error = nn.functional.mse_loss(model(x), y)
                error.item()
                {evaluation}
        del held, error
"""
SIZE = 100_000
FIRST_USE = 50_000  # what torch and Python allocate the first time that they do things
BLOCK = f"torch.empty({SIZE}, dtype=torch.uint8)"


@pytest.fixture
def run_with(runner, write_script):
    def run(training="", evaluation="", steps=70):
        parts = {"training": training, "evaluation": evaluation, "graphs": bool(evaluation)}
        path = write_script(LOOP.format(steps=steps, **parts))
        trace = runner.run(Job(script_target(path, []), measure_memory=True, experiments=True))
        assert trace.outcome.completed, trace.outcome.traceback
        if trace.environment["memory_source"] != "C heap":
            pytest.skip("needs glibc's count of the heap")
        return Run(trace)

    return run


def test_a_correct_loop_is_flat_however_long_its_trace_grows(run_with):
    run = run_with(steps=600)
    measures = measure(run, VALIDATION)
    assert (measures.leak, measures.bytes_per_step) == (None, 0)
    levels = [level for _, level in memory_growth.growth_by_step(run)]
    assert min(levels) >= 0 and max(levels) < FIRST_USE
    # The list of its events alone takes over 20 kB.
    assert max(levels[25:]) - min(levels[25:]) < 5_000


@pytest.mark.parametrize("every", [1, 5])
def test_a_leak_in_training_is_measured_within_a_tenth(run_with, every):
    run = run_with(f"if step % {every} == 0: kept.append((loss, {BLOCK}))")
    leak = measure(run, VALIDATION).leak
    assert (leak.per, leak.slope) == ("step", pytest.approx(SIZE / every, rel=0.1))
    assert leak.slope == pytest.approx(leak.points.y[-1] / leak.points.x[-1], rel=0.05)
    (first, _), *_, (last, level) = memory_growth.growth_by_step(run)
    assert level == pytest.approx((last - first) * SIZE / every, rel=0.1)


def test_a_leak_that_keeps_no_graph_shows_in_the_curve(run_with):
    run = run_with(f"kept.append({BLOCK})")
    assert measure(run, VALIDATION).bytes_per_step == pytest.approx(SIZE, rel=0.1)
    assert memory_growth.growth_by_step(run)[-1][1] == pytest.approx(69 * SIZE, rel=0.1)


def test_a_leak_in_evaluation_is_measured_within_a_tenth_where_it_happens(run_with):
    run = run_with(evaluation=f"held.append((error, {BLOCK}))")
    leak = measure(run, VALIDATION).leak
    assert (leak.per, leak.slope) == ("evaluation batch", pytest.approx(SIZE, rel=0.1))
    (_, before), *_, (passes, peak) = memory_growth.growth_in_evaluation(run)
    assert (passes, peak - before) == (6, pytest.approx(5 * SIZE, rel=0.1))
    assert 0 <= memory_growth.growth_by_step(run)[-1][1] < FIRST_USE


def test_no_slope_is_stated_on_a_few_readings(run_with):
    assert measure(run_with("kept.append(loss)", steps=7), VALIDATION).leak is None


def test_a_cache_that_fills_once_shows_in_the_curve_and_leaves_the_slope(run_with):
    cache = "cache = torch.empty(5_000_000 * (step > 30), dtype=torch.uint8)"
    run = run_with(f"kept.append((loss, {BLOCK})); {cache}")
    assert measure(run, VALIDATION).leak.slope == pytest.approx(SIZE, rel=0.1)
    assert memory_growth.growth_by_step(run)[-1][1] == pytest.approx(69 * SIZE + 5e6, rel=0.1)


def test_the_readings_do_not_depend_on_the_jobs_that_ran_before(run_with):
    """Python frees these cycles when its count of new objects says so, and a fork inherits that."""
    runs = [run_with(f"cycle = [loss, {BLOCK}]; cycle.append(cycle)") for _ in range(4)]
    first, *later = ([level for _, level in memory_growth.growth_by_step(run)] for run in runs)
    assert any(after < before - SIZE for before, after in itertools.pairwise(first))
    for levels in later:
        assert levels == pytest.approx(first, abs=3_000)


def test_a_summed_loss_climbs_from_the_references_level_and_drops_each_epoch(cli, project):
    words = "--loop", "amp", "--precision", "fp32", "--device", "cpu", "--seeds", 1, "--steps", 36
    cli("run", *words, "--only", "loss-accumulated,loss-logged", "--out", "out")
    results = load("out")
    if results.environment["memory_source"] != "C heap":
        pytest.skip("needs glibc's count of the heap")
    reference = results.experiments[0].references[0]
    leaking, unchanged = (row.runs[0] for row in results.results)
    usual, leak = reference.curves["memory"].y, leaking.measures.leak

    assert unchanged.curves["memory"].y == pytest.approx(usual, abs=3_000)
    assert (leak.drops, leak.drops_between_epochs) == (1, True)
    above = [new - old for old, new in zip(usual, leaking.curves["memory"].y, strict=True)]
    # `train_loss` holds one epoch's 12 graphs until the end of the next.
    kept = [*range(24), *range(12, 24)]
    # To within one graph, since the mutant's own arithmetic allocates a little on first use.
    assert [level / leak.slope for level in above] == pytest.approx(kept, abs=1)
    assert leaking.measures.peak_training_bytes > reference.measures.peak_training_bytes + 100_000
    page = project.with_name("out").joinpath("report.html").read_text()
    assert "drops as an epoch begins" in page and "still holds the graphs of 12 steps" in page


def test_the_probes_tracing_of_lines_is_not_the_scripts_memory(cli, project):
    """The probe traces lines until the gradients are cleared, here through a whole forward pass."""
    words = "--loop", "onecycle", "--device", "cpu", "--seeds", 1, "--out", "out"
    cli("run", *words, "--only", "zero-grad-after-forward")
    results = load("out")
    if results.environment["memory_source"] != "C heap":
        pytest.skip("needs glibc's count of the heap")
    reference, control = results.experiments[0].references[0], results.results[0].runs[0]
    assert control.curves["memory"].y == pytest.approx(reference.curves["memory"].y, abs=10_000)
