"""One cause is one finding, and a run that is cut anywhere gains none."""

from dataclasses import replace

import pytest
from findings import find
from trace_builder import BODY, HEAD, Loop

from buglab.analysis.endings import without_unfinished_step
from buglab.analysis.overview import overview_lines, overview_of
from buglab.analysis.run import Run
from buglab.rules import RULES, apply_rules
from buglab.rules.findings import Rule, Severity, Sighting
from buglab.trace.events import Forward, Read
from buglab.trace.experiments import Attempt, Experiment, Obstacle


def layers(loop, graph):
    loop.forward(BODY, graph=graph)
    loop.forward(HEAD, graph=graph)


def evaluate(loop, graph):
    layers(loop, graph)  # blamed
    loop.emit(Read, method="item")


@pytest.mark.parametrize(
    ("rule", "graph"), [("graph-in-evaluation", True), ("evaluation-in-train-mode", False)]
)
def test_a_mistake_that_shows_at_each_layer_is_found_once_where_they_are_called(rule, graph):
    loop = Loop(dropout=not graph)
    loop.train_steps(6)
    evaluate(loop, graph)
    loop.print("validation")
    evaluate(loop, graph)
    [finding] = find(loop.run())
    assert finding.rule == rule and finding.site.text.endswith("# blamed")
    assert [site.function for site in finding.related] == ["layers", "layers"]


def test_two_functions_with_the_same_mistake_are_two_findings():
    def score(loop):
        loop.forward()
        loop.emit(Read, method="item")

    loop = Loop()
    loop.train_steps(6)
    evaluate(loop, True)
    score(loop)
    assert [finding.site.function for finding in find(loop.run())] == ["evaluate", "score"]


def test_a_missing_backward_pass_is_one_finding_for_two_optimizers():
    loop = Loop(optimized=BODY)
    second = loop.optimizer(HEAD)
    for _ in range(6):
        loop.forward()
        loop.step()
        loop.step(second)
    [finding] = find(loop.run())
    assert finding.rule == "update-without-gradient"
    assert "loop.step(second)" in [site.text.strip() for site in finding.related]


def test_a_chain_of_consequences_is_one_finding_and_as_severe_as_its_worst_link(monkeypatch):
    loop = Loop()
    loop.train_steps(6)
    chain = [("a", Severity.WARNING, "b"), ("b", Severity.WARNING, "c"), ("c", Severity.ERROR, "")]
    for name, severity, effect in chain:
        rule = Rule(name, severity, "", "", "", lambda run: [Sighting((), "")], (effect,))
        monkeypatch.setitem(RULES, name, rule)
    [finding] = apply_rules(loop.run()).findings
    assert (finding.rule, finding.severity) == ("a", Severity.ERROR)
    assert [effect.rule for effect in finding.consequences] == ["b", "c"]


def test_a_correct_loop_has_no_finding_wherever_the_time_runs_out():
    loop = Loop(dropout=True, optimized=BODY)
    second, scheduler = loop.optimizer(HEAD), loop.scheduler(horizon=8)
    for _ in range(8):
        loop.train()
        loop.forward()
        loop.loss()
        loop.backward()
        loop.clip(0.5)
        loop.step()
        loop.step(second)
        loop.zero_grad()
        loop.scheduler_step(scheduler)
        loop.eval()
        loop.evaluate()
    trace, steps = loop.run("timeout").trace, set()
    for end in range(1, len(trace.events)):
        *events, last = trace.events[:end]
        if isinstance(last, Forward):  # it had not returned
            last = replace(last, graph=False, backward=None)
        run = without_unfinished_step(Run(replace(trace, events=[*events, last])))
        steps.add(run.trace.steps)
        if run.trace.steps:
            assert find(run) == []
            assert all(len(step.updates) == 2 for step in run.steps)
    assert steps == set(range(9))


def test_an_experiment_that_ran_once_ran_and_the_others_say_why_not():
    attempts = [
        Attempt(Experiment.OTHER_ROWS, Obstacle.REPLAY_RAISED),
        Attempt(Experiment.OTHER_ROWS),
        Attempt(Experiment.PADDING, Obstacle.REPLAY_RAISED, "KeyError"),
        Attempt(Experiment.LATER_TOKENS, Obstacle.NO_NEXT_TOKEN),
        Attempt(Experiment.PADDING, Obstacle.DOES_NOT_APPLY),
    ][::-1]
    ran, blocked = list(overview_lines(overview_of(Loop().run(), attempts)))[-2:]
    assert ran[0] == "experiments run" and "other rows" in ran[1] and "padding" not in ran[1]
    assert blocked[0] == "could not run" and blocked[1].endswith("(KeyError)")
    assert "later tokens" not in ran[1] + blocked[1]
