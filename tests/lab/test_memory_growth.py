"""Planted leaks of known size, beside a one-off allocation that is far larger."""

import pytest

from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.lab import memory_growth
from buglab.lab.measures import VALIDATION, measure

LOOP = """\
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(8, 4), torch.randn(8, 1)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
kept, cache = [], None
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
                if batch == 3 and cache is None:
                    cache = torch.empty(5_000_000, dtype=torch.uint8)
        del held, error
"""
SIZE = 100_000
BLOCK = f"torch.empty({SIZE}, dtype=torch.uint8)"


@pytest.fixture
def run_with(runner, write_script):
    def run(training="", evaluation="", steps=70):
        parts = {"training": training, "evaluation": evaluation, "graphs": bool(evaluation)}
        path = write_script(LOOP.format(steps=steps, **parts))
        trace = runner.run(Job(script_target(path, []), measure_memory=True))
        assert trace.outcome.completed, trace.outcome.traceback
        if trace.environment["memory_source"] != "C heap":
            pytest.skip("needs glibc's count of the heap")
        return Run(trace)

    return run


def test_a_correct_loop_is_flat_however_long_its_trace_grows(run_with):
    run = run_with(steps=600)
    measures = measure(run, VALIDATION)
    assert (measures.leak, measures.bytes_per_step) == (None, 0)
    # The list of its events alone takes over 20 kB.
    assert max(abs(level) for _, level in memory_growth.growth_by_step(run)) < 5_000


@pytest.mark.parametrize("every", [1, 5])
def test_a_leak_in_training_is_measured_within_a_tenth(run_with, every):
    run = run_with(f"if step % {every} == 0: kept.append((loss, {BLOCK}))")
    leak = measure(run, VALIDATION).leak
    assert (leak.per, leak.slope) == ("step", pytest.approx(SIZE / every, rel=0.1))
    assert leak.slope == pytest.approx(leak.points.y[-1] / leak.points.x[-1], rel=0.02)
    (first, _), *_, (last, level) = memory_growth.growth_by_step(run)
    assert level == pytest.approx((last - first) * SIZE / every, rel=0.1)


def test_a_leak_that_keeps_no_graph_shows_in_the_curve(run_with):
    run = run_with(f"kept.append({BLOCK})")
    assert measure(run, VALIDATION).bytes_per_step == pytest.approx(SIZE, rel=0.1)
    assert memory_growth.growth_by_step(run)[-1][1] == pytest.approx(65 * SIZE, rel=0.1)


def test_a_leak_in_evaluation_is_measured_within_a_tenth_where_it_happens(run_with):
    run = run_with(evaluation=f"held.append((error, {BLOCK}))")
    leak = measure(run, VALIDATION).leak
    assert (leak.per, leak.slope) == ("evaluation batch", pytest.approx(SIZE, rel=0.1))
    assert memory_growth.growth_in_evaluation(run)[-1] == (6, pytest.approx(5 * SIZE, rel=0.1))
    assert abs(memory_growth.growth_by_step(run)[-1][1]) < SIZE / 10


def test_no_slope_is_stated_on_a_few_readings(run_with):
    assert measure(run_with("kept.append(loss)", steps=9), VALIDATION).leak is None
