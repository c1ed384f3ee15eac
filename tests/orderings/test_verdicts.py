import dataclasses

import pytest

from buglab.orderings.orders import Leaf

pytestmark = pytest.mark.slow

SCALED = """
scaler = torch.amp.GradScaler("cpu")
for _ in range(3):
    opt.zero_grad()
    loss = mse(net(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    scaler.step(opt)
    scaler.update()
"""


def counts(loop):
    return {verdict: number for verdict, number in loop.counts.items() if number}


def by_order(loop):
    return {
        order: (loop.classes[run.behaviour], run.raised_in, [loop.series[i] for i in curves])
        for run in loop.runs
        for curves in [run.curves.values()]
        for order in Leaf(tuple(run.order), run.prefix).orders()
    }


def test_five_statements_give_what_a_brute_force_without_buglab_gave(five):
    (loop,) = five.loops.values()
    assert counts(loop) == {"equivalent": 3, "silent": 52, "crash": 65}
    assert (loop.orders, loop.run, loop.inferred, loop.mispredicted) == (120, 76, 44, 0)
    assert [rule.text for rule in loop.rules] == [
        "forward before backward",
        "backward before clip",
        "clip before step",
        "zero_grad not between backward and step",
    ]


def test_a_class_has_its_shortest_example_and_the_mutants_that_it_equals(five):
    (loop,) = five.loops.values()
    equal = {mutant: behaviour for behaviour in loop.classes for mutant in behaviour.mutants}
    assert equal["zero-grad-after-step"].example_moves == "as written"
    assert equal["clip-before-backward"] is equal["clip-after-step"]
    assert equal["clip-after-step"].example_moves == "clip moved below step"
    assert "zero-grad-missing" not in equal
    # A step that finds no gradient, for whichever reason, leaves the weights as they were.
    nothing_learned = equal["zero-grad-after-backward"]
    assert (nothing_learned.orders, nothing_learned.looks) == (30, "broken")
    assert by_order(loop)[0, 4, 1, 2, 3][0] is nothing_learned


def test_pruning_equals_brute_force(study):
    chosen = ("backward", "unscale", "step", "update")
    pruned, brute = study(SCALED, *chosen), study(SCALED, *chosen, prune=False)
    assert pruned.inferred > 0 and (brute.run, brute.inferred) == (24, 0)
    assert by_order(pruned) == by_order(brute)
    assert dataclasses.replace(pruned, run=24, inferred=0, runs=brute.runs) == brute
    assert any(each.verdict == "crash" and each.updates for each in pruned.classes)


def test_an_order_that_fails_only_late_is_a_crash(study):
    loop = study(
        """
        for step in range(30):
            mse(net(x), y).backward()
            opt.step()
            opt.zero_grad()
        assert net[0].weight.grad is None, "not cleared"
        """
    )
    behaviour, raised_in, _ = by_order(loop)[2, 0, 1]
    assert (behaviour.verdict, behaviour.updates) == ("crash", 30)
    assert behaviour.error == "AssertionError: not cleared" and raised_in.startswith("assert")
    assert loop.inferred == 0


def test_a_log_line_that_reads_the_loss_stays_and_gets_into_the_rules(study):
    loop = study(
        """
        def train():
            loss = mse(net(x), y)
            print(loss.item())
            opt.zero_grad()
            loss.backward()
            opt.step()
        for _ in range(3):
            train()
        """,
        *("forward", "zero_grad", "backward"),
    )
    behaviour, raised_in, _ = by_order(loop)[1, 0, 2]
    assert behaviour.error.startswith("UnboundLocalError") and raised_in == "print(loss.item())"
    assert [(each.name, each.position) for each in loop.fixed] == [("line 11", 1), ("line 14", 3)]
    assert loop.mispredicted == 0


def test_a_clip_that_never_binds_makes_its_misplacement_dormant(study):
    loop = study(
        """
        for _ in range(3):
            opt.zero_grad()
            mse(net(x), y).backward()
            clip(net.parameters(), 1000.0)
            opt.step()
        """,
        *("clip", "step"),
    )
    assert counts(loop) == {"equivalent": 1, "dormant": 1}
    assert "the clip never takes effect" in loop.classes[1].sentence
    assert "clip-after-step" in loop.classes[1].mutants and loop.rules == []


def test_a_schedule_before_the_step_is_a_warning(study):
    loop = study(
        """
        schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
        for _ in range(3):
            mse(net(x), y).backward()
            opt.step()
            schedule.step()
        """,
        *("step", "schedule"),
    )
    assert counts(loop) == {"equivalent": 1, "warning": 1}
    assert loop.classes[1].mutants == ["scheduler-before-step"]
    assert [rule.text for rule in loop.rules] == ["step before schedule"]


def test_a_script_that_does_not_repeat_has_no_valid_order_and_no_rules(study):
    loop = study(
        """
        import random
        x = x + random.SystemRandom().random()
        for _ in range(3):
            loss = mse(net(x), y)
            loss.backward()
            opt.step()
        """,
        *("forward", "backward"),
    )
    assert counts(loop) == {"inconclusive": 1, "crash": 1}
    assert (loop.rules, loop.mispredicted) == ([], None)
    assert any("does not repeat" in note for note in loop.notes)
