"""The mechanism under the experiments. Each script declares an experiment of its own."""

import pytest

from buglab.commands.check import check_target
from buglab.errors import CannotJudge
from buglab.execution.target import script_target
from buglab.experiment.inspection import MOST_UPDATES
from buglab.experiment.options import RunOptions
from buglab.trace.experiments import Attempt, Experiment, Obstacle

LOOP = """
import random, torch
from torch.utils.data import DataLoader
from buglab.probe.inspection.experiment import When, experiment
from buglab.probe.inspection.inspector import EXPERIMENTS
from buglab.probe.inspection.tape import ancestors
from buglab.trace.events import Backward, Printed, Update
from buglab.trace.experiments import Experiment
from buglab.trace.experiments import Evidence
EXPERIMENTS.clear()
{declaration}
EXPERIMENTS.append(experiment(Experiment.RESUME, When.{when})(perform))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows, offset = torch.randn(400, 4), 0
for epoch in range(3):
    for x in DataLoader(rows, 4, shuffle=True):
        x[:, :2].mul_(random.random())  # edited
        loss = torch.sub(model(x), 1).square().mean() + offset
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        print(sum(model(x).sum().item() for x in DataLoader(rows, 2)) + offset)
"""
SHIFTING = """
def shift(measured):
    global offset
    offset = measured["by"] = 100
def perform(scene):
    trials = [scene.trials.run(), scene.trials.run(shift), scene.trials.run()]
    before, shifted, after = ({number} for trial in trials)
    numbers = {{"moved": round(shifted - before), "again": after - before, **trials[1].measured}}
    yield Evidence("a-rule", (), {{**numbers, "updates": len(trials[1].of(Update))}})
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("when", "number", "updates"),
    [
        ("UPDATE", "trial.of(Backward)[0].loss", 1),
        ("EVALUATION", "float(trial.of(Printed)[0].text)", 0),
    ],
)
def test_a_trial_shows_its_change_and_leaves_nothing_behind(
    inspected_trace_of, monkeypatch, start_method, when, number, updates
):
    monkeypatch.setenv("BUGLAB_START_METHOD", start_method)  # "spawn" makes each trial a job
    source = LOOP.format(declaration=SHIFTING.format(number=number), when=when)
    [found] = inspected_trace_of(source, threads=2).evidence
    assert found.numbers == {"moved": 100, "again": 0, "by": 100, "updates": updates}


def test_a_trial_in_which_the_script_fails_says_so(inspected_trace_of):
    declaration = """
def perform(scene):
    trial = scene.trials.run(lambda _: globals().update(offset=None))
    yield Evidence("a-rule", (), names={"error": trial.error, "after": scene.trials.run().error})
"""
    [found] = inspected_trace_of(LOOP.format(declaration=declaration, when="UPDATE")).evidence
    assert found.names == {"error": "TypeError", "after": ""}


def test_the_tape_follows_a_write_through_a_view_and_holds_none_of_the_probes_work(
    inspected_trace_of,
):
    declaration = """
def perform(scene):
    operations = scene.tape.operations
    difference = next(each for each in operations if each.name == "sub")
    edit = next(each for each in ancestors([difference]) if each.name == "mul")
    evaluated = sum(each.in_evaluation and each.name == "addmm" for each in operations)
    numbers = {"steps": operations[-1].step, "evaluated": evaluated}
    yield Evidence("a-rule", edit.stack, numbers, {each.name: "" for each in operations})
"""
    trace = inspected_trace_of(LOOP.format(declaration=declaration, when="END"))
    [found] = trace.evidence
    assert "# edited" in found.stack[-1].text and "_foreach_norm" not in found.names
    assert trace.steps > MOST_UPDATES and found.numbers == {"steps": 4, "evaluated": 4}


def test_an_inspection_that_fails_is_said_and_costs_no_finding(inspected_trace_of):
    source = LOOP.format(declaration="perform = None", when="END")
    source = source.replace(
        "for epoch", "assert not torch._C._len_torch_dispatch_stack(), 'watched'\nfor epoch"
    )
    failure = Attempt(Experiment.PADDING, Obstacle.INSPECTION_FAILED, "AssertionError: watched")
    assert failure in inspected_trace_of(source).attempts


IMPATIENT = """
import concurrent.futures, os, time
import buglab.probe.inspection.trials
buglab.probe.inspection.trials._POLL_SECONDS = 0.5
pool = concurrent.futures.ThreadPoolExecutor(1)
script = pool.submit(os.getpid).result()
def change(measured):
    measured["is_fork"] = os.getpid() != script
    {wait}
def perform(scene):
    yield Evidence("a-rule", (), scene.trials.run(change).unless_failed().measured)
"""


@pytest.mark.parametrize(
    ("wait", "is_fork"),
    [
        ("while os.getpid() != script and time.process_time() < 1.5: pass", True),
        ("pool.submit(int).result()", False),
        ("done = pool.submit(int)\n    while not done.done(): pass", False),
        ("if os.getpid() != script: os.kill(os.getpid(), 9)", False),
    ],
    ids=["slow", "hung", "polling", "killed"],
)
def test_a_slow_fork_is_awaited_and_a_lost_one_is_made_again_as_a_job(
    inspected_trace_of, wait, is_fork
):
    source = LOOP.format(declaration=IMPATIENT.format(wait=wait), when="UPDATE")
    trace = inspected_trace_of(source, timeout=60 if is_fork else 16)
    assert [each.numbers for each in trace.evidence] == [{"is_fork": is_fork}]
    assert Attempt(Experiment.RESUME) in trace.attempts


def test_a_script_does_not_pass_if_the_run_for_its_experiments_is_killed(runner, write_script):
    declaration = "import os\nperform = lambda scene: os.kill(os.getpid(), 9)"
    target = script_target(write_script(LOOP.format(declaration=declaration, when="UPDATE")))
    with pytest.raises(CannotJudge, match="the run for its experiments was killed by SIGKILL"):
        check_target(target, RunOptions(), runner=runner)


def test_an_experiment_that_reads_a_full_tape_has_not_run(inspected_trace_of):
    declaration = """
import buglab.probe.inspection.tape
buglab.probe.inspection.tape._MOST_OPERATIONS = 20
def perform(scene):
    yield Evidence("a-rule", ())
def listen(scene):
    scene.trials.run(lambda _: scene.tape.listeners.append(lambda *_: None)).unless_failed()
    yield Evidence("half-changed", ())
EXPERIMENTS.append(experiment(Experiment.METRICS, When.START)(listen))
"""
    trace = inspected_trace_of(LOOP.format(declaration=declaration, when="END"))
    assert [each.rule for each in trace.evidence] == ["a-rule"]
    for name in (Experiment.RESUME, Experiment.METRICS):
        assert [e.obstacle for e in trace.attempts if e.experiment is name] == [Obstacle.TAPE_FULL]


def test_when_the_jobs_run_out_that_is_said_and_later_experiments_still_run(
    inspected_trace_of, monkeypatch
):
    declaration = """
import buglab.probe.inspection.trials
buglab.probe.inspection.trials.MOST_TRIAL_JOBS = 2
def perform(scene):
    yield Evidence("a-rule", ())
def greedy(scene):
    while scene.trials.run():
        yield Evidence("a-trial", ())
EXPERIMENTS.append(experiment(Experiment.METRICS, When.START)(greedy))
"""
    monkeypatch.setenv("BUGLAB_START_METHOD", "spawn")
    monkeypatch.setattr("buglab.experiment.inspection.MOST_TRIAL_JOBS", 2)
    trace = inspected_trace_of(LOOP.format(declaration=declaration, when="END"))
    assert [each.rule for each in trace.evidence] == ["a-trial", "a-trial", "a-rule"]
    assert Attempt(Experiment.METRICS, Obstacle.TOO_MANY_TRIALS) in trace.attempts


def test_a_trial_neither_removes_the_scripts_folders_nor_leaves_its_own(inspected_trace_of):
    declaration = """
import os, tempfile
folder = tempfile.TemporaryDirectory()
def perform(scene):
    errors = [scene.trials.run(until=50).error for _ in range(2)]
    yield Evidence("a-rule", (), names={"errors": "".join(errors)})
"""
    source = LOOP.format(declaration=declaration, when="START")
    trace = inspected_trace_of(source + "    os.mkdir(f'{folder.name}/{epoch}')\nfolder.cleanup()")
    assert [each.names for each in trace.evidence] == [{"errors": ""}]
    assert Obstacle.INSPECTION_FAILED not in {each.obstacle for each in trace.attempts}


@pytest.mark.parametrize("interval", [10, 40, 150])
def test_the_experiments_cost_the_same_however_late_the_script_evaluates(
    inspected_trace_of, monkeypatch, interval
):
    outputs = []
    monkeypatch.setattr(
        "buglab.experiment.inspection._take_findings",
        lambda main, inspected: outputs.append(inspected.output),
    )
    inspected_trace_of(f"""
import os, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 301):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).sub(1).square().mean().backward()
    os.write(1, b"backward\\n")
    optimizer.step()
    if step % {interval} == 0:
        with torch.no_grad():
            print(f"{{model(torch.ones(8, 4)).square().mean():.4f}}")
""")
    # Four on the tape, six to print a result twice, one to seek padding, and two for the slope.
    assert [each.count("backward") for each in outputs] == [13]


SLICES = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    optimizer.zero_grad()
    (loss := model(torch.randn(8, 4)).sub(1).square().mean()).backward()
    optimizer.step()
"""


def test_an_evaluation_in_the_middle_of_an_interval_is_reached(inspected_trace_of):
    evaluation = """\
    if step % 20 == 10:
        with torch.no_grad():
            print(f"{model(torch.ones(8, 4)).square().mean():.4f}")
"""
    obstacles = {each.obstacle for each in inspected_trace_of(SLICES + evaluation).attempts}
    assert not obstacles & {Obstacle.EVALUATION_TOO_LATE, Obstacle.REPORT_TOO_LATE}


def test_a_progress_line_does_not_stand_for_a_result_that_was_not_reached(inspected_trace_of):
    trace = inspected_trace_of(SLICES + "    print('batch', step)\nprint(f'loss {loss:.4f}')")
    assert Attempt(Experiment.SHARES, Obstacle.REPORT_TOO_LATE) in trace.attempts
