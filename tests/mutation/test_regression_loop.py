"""The mutants of a model class, a dataset and the seeds, judged on the loop for them."""

from pathlib import Path

import pytest
from findings import find

from buglab import loops
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.experiment.noise import Noise
from buglab.experiment.verdicts import judge, judge_unseeded

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def regression(subject_at):
    return subject_at(Path(loops.__file__).with_name("regression.py"))


def test_the_loop_learns_and_breaks_no_rule(regression):
    run = regression.run
    assert run.evaluations[-1].loss < run.steps[0].loss / 3
    assert find(run) == []


@pytest.mark.parametrize(
    ("name", "verdict", "cause"),
    [
        ("target-broadcast", "warning", "forward"),
        ("layers-in-plain-list", "silent", "gradient"),
        ("buffer-as-attribute", "silent", "checkpoint"),
        ("forward-called-directly", "silent", "forward"),
        ("dataset-row-in-place", "silent", "evaluation"),
        ("tiny-last-batch", "silent", "batch"),
        ("loader-without-workers", "silent", "main-process batches"),
    ],
)
def test_each_mistake_shows_first_in_what_it_touches(regression, name, verdict, cause):
    judgement = judge(regression.run, regression.checked(name)[1], Noise())
    assert (judgement.verdict, judgement.changes[0].cause) == (verdict, cause)


@pytest.mark.parametrize(
    ("name", "message"),
    [("super-init-missing", "Module.__init__"), ("to-result-discarded", "dtype")],
)
def test_two_mistakes_raise_before_the_first_update(regression, name, message):
    (mutant,) = regression.mutants(name)
    trace = regression.submit(mutant).result()
    assert trace.witnessed
    assert trace.steps == 0
    assert message in trace.outcome.message


def test_a_lost_seed_ends_repeatability_but_unseeded_workers_repeat(regression, runner):
    def twice(files):
        jobs = [runner.submit(Job(regression.target, files, seed=None, max_steps=2)) for _ in "ab"]
        return tuple(Run(job.result()) for job in jobs)

    reference = twice({})
    for name, cause in (
        ("seed-missing", "repeatability"),
        ("seed-after-model", "repeatability"),
        ("numpy-unseeded", "repeatability"),
        ("random-unseeded", "repeatability"),
        ("workers-unseeded", "batch"),
    ):
        (mutant,) = regression.mutants(name)
        assert mutant.entry.unseeded
        judgement = judge_unseeded(reference, twice(mutant.files), Noise())
        assert (judgement.verdict, judgement.changes[0].cause) == ("silent", cause), name
