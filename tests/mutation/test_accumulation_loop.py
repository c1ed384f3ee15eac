from pathlib import Path

import pytest

from buglab import loops
from buglab.experiment.noise import Noise
from buglab.experiment.verdicts import judge
from buglab.mutation.catalogue import CATALOGUE
from buglab.trace.events import Clip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script(subject_at):
    return subject_at(Path(loops.__file__).with_name("accumulation.py"))


def test_it_learns_then_overfits_and_restores_its_best_state(script):
    *during, restored = (evaluation.loss for evaluation in script.run.evaluations)
    assert restored == min(during) < 0.6 * script.run.steps[0].loss
    assert during[-1] > 1.1 * restored
    assert {len(step.backwards) for step in script.run.steps} == {3}
    assert sum(clip.before > 1.2 * clip.limit for clip in script.run.of(Clip)) > 5
    assert CATALOGUE["best-state-not-copied"].dormant(script.run) is None


@pytest.mark.parametrize(
    "name", ["best-state-not-copied", "lr-logged-after-step", "item-every-step"]
)
def test_a_mistake_that_leaves_every_update_alone_is_still_seen(script, name):
    _, run = script.checked(name)
    assert [step.loss for step in run.steps] == [step.loss for step in script.run.steps]
    assert judge(script.run, run, Noise()).verdict == "silent"
