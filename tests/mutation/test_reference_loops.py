import math
from pathlib import Path

import pytest

from buglab import loops
from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.generate import generate
from buglab.trace.events import Conversion

pytestmark = pytest.mark.slow

LOOPS = Path(loops.__file__).parent
CORE_AND_CONTROLS = [name for name, entry in CATALOGUE.items() if entry.group != "further"]
SCALER = {"unscale-missing", "unscale-after-clip", "step-bypasses-scaler"}
SCALER |= {"scaler-update-missing", "loss-not-scaled"}
ABSENT = {
    "spiral": {"scheduler-per-epoch", "no-grad-missing-retained", "loss-accumulated", *SCALER},
    "onecycle": {"scheduler-per-batch", "loss-logged", *SCALER},
    "amp": {"scheduler-per-epoch"},
}


@pytest.fixture(scope="module")
def generated(subject_at):
    found = {}
    for loop, steps in (("spiral", 11), ("onecycle", 5), ("amp", 13)):
        script = subject_at(LOOPS / f"{loop}.py", max_steps=steps)
        found[loop] = script, {m.name: m for m in generate(script.reference)}
    return found


@pytest.mark.parametrize("loop", ABSENT)
def test_each_loop_gets_every_mutant_that_it_has_a_site_for(generated, git_apply, loop):
    script, mutants = generated[loop]
    assert list(dict.fromkeys(m.entry.name for m in mutants.values())) == list(CATALOGUE)
    assert not [name for name, m in mutants.items() if m.not_applicable.startswith("invalid")]
    assert {name for name in CORE_AND_CONTROLS if mutants[name].not_applicable} == ABSENT[loop]
    for mutant in (m for m in mutants.values() if m.files):
        assert git_apply(script.target.project.root, mutant) == mutant.files


def test_the_fp16_mutants_run_and_only_the_scalers_own_checks_raise(generated):
    script, mutants = generated["amp"]
    jobs = {name: script.submit(mutants[name]) for name in CORE_AND_CONTROLS if mutants[name].files}
    runs = {name: Run(job.result()) for name, job in jobs.items()}
    assert all(run.trace.witnessed for run in runs.values())
    assert {name for name, run in runs.items() if not run.trace.outcome.completed} == {
        "convert-after-optimizer-overwrite",
        "zero-grad-after-backward",
        "scaler-update-missing",
        "loss-not-scaled",
    }
    final = {name: run.steps[-1].digest for name, run in runs.items() if run.trace.steps == 13}
    reference = script.run.steps[-1].digest
    assert all(final[name] == reference for name, e in CATALOGUE.items() if e.group == "control")
    assert final["clip-before-backward"] == final["clip-after-step"] != reference
    assert final["unscale-missing"] != reference != final["train-mode-missing"]

    def live_graphs(name):
        return max(forward.live_graphs for forward in runs[name].evaluations[0].forwards)

    assert live_graphs("no-grad-missing-retained") >= live_graphs("no-grad-missing") + 3
    assert runs["loss-accumulated"].steps[10].updates[0].kept_steps >= 10


def test_the_patches_are_the_same_when_the_scaler_is_disabled(generated, subject_at):
    script = subject_at(LOOPS / "amp.py", "--precision", "fp32", max_steps=13)
    patches = {mutant.name: mutant.patch for mutant in generate(script.reference)}
    scaled = {name: mutant.patch for name, mutant in generated["amp"][1].items()}
    # An enabled scaler raises if its step is left out, so only this one has no site there.
    assert patches.pop("updates-stop") and not scaled.pop("updates-stop")
    assert patches == scaled
    assert all("disabled" in CATALOGUE[name].dormant(script.run) for name in SCALER)


def test_a_late_conversion_orphans_the_optimizer_only_under_the_flag(generated, runner):
    script, mutants = generated["onecycle"]
    plain, flagged = (mutants[f"convert-after-optimizer{end}"] for end in ("", "-overwrite"))
    setup = Run(runner.run(Job(script.target, flagged.setup, max_steps=5)))
    late, orphaned = (Run(script.submit(mutant).result()) for mutant in (plain, flagged))
    assert setup.steps[-1].digest == late.steps[-1].digest == script.run.steps[-1].digest
    assert late.of(Conversion)[-1].changed
    assert math.fsum(step.size for step in orphaned.steps) == 0
