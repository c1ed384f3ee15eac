import dataclasses

import pytest
from small_loop import BACKWARD, CLIP, FORWARD, LOOP, STEP, ZERO, edited

from buglab.analysis.run import Run
from buglab.comparison import compare
from buglab.comparison.first_step import setup_difference
from buglab.comparison.variation import noisy_outputs
from buglab.experiment.noise import Noise

# The same loss, with other rounding.
ROUNDING = (
    FORWARD,
    "        logits = model(x[rows])\n"
    "        loss = (logits.exp().sum(1).log() - logits[range(16), y[rows]]).sum() / 16\n",
)
SAVE = 'torch.save(model.state_dict(), "model.pt")'

# first step, cause, the edits
CHANGES = [
    (1, "initial weights", [("optimizer = ", "nn.init.zeros_(model[3].bias)\noptimizer = ")]),
    (1, "batch", [("randperm(80).split", "randperm(80).flip(0).split")]),
    (
        6,
        "RNG",
        [
            (
                "    total = 0.0\n",
                "    total = 0.0\n    order = torch.randperm(80)\n    torch.rand(epoch)\n",
            ),
            ("in torch.randperm(80).split", "in order.split"),
        ],
    ),
    (6, "mode", [("    model.train()\n", "")]),
    (1, "forward", [("y[rows])", "y[rows], label_smoothing=0.1)")]),
    (1, "gradient", [(CLIP, "")]),
    (2, "gradient", [(ZERO, "")]),
    (6, "LR", [("T_max=4", "T_max=5")]),
    (1, "update", [("lr=0.05", "lr=0.05, weight_decay=0.01")]),
    (21, "update", [("range(4)", "range(5)")]),
    (5, "evaluation", [("    model.eval()\n", "")]),
    (5, "evaluation", [("x[80:]), y[80:]", "x[:16]), y[:16]")]),
    (20, "checkpoint", [("torch.save(model.state_dict()", "torch.save(model[0].state_dict()")]),
    (20, "checkpoint", [(SAVE, "")]),
    (5, "printed metric", [("total / 5", "total / 6")]),
    (5, "memory", [("with torch.no_grad():", "if True:")]),
    (4, "memory", [("total += loss.item()", "total += loss")]),
]

REFACTORS = {
    "a valid reorder": [(ZERO, ""), (BACKWARD, ZERO + BACKWARD)],
    "fewer digits": [("{validation:.4f}", "{validation:.2f}")],
    "another file name": [("model.pt", "weights.pt")],
    "parameters in another order": [
        ("Adam(model.parameters()", "Adam([*model.parameters()][::-1]")
    ],
    "evaluation in two batches": [
        (
            "F.cross_entropy(model(x[80:]), y[80:])",
            "F.cross_entropy(torch.cat([model(part) for part in x[80:].split(10)]), y[80:])",
        )
    ],
    "an extra evaluation": [("    print(f", "        model(x[:80]).mean().item()\n    print(f")],
}


def only_printed(comparison):
    return {difference.cause for difference in comparison.differences} == {"printed metric"}


@pytest.fixture
def run_of(trace_of):
    def run(*edits, source=LOOP, **options):
        trace = trace_of(edited(*edits, source=source), **options)
        assert trace.outcome.completed, trace.outcome.traceback
        return Run(trace)

    return run


@pytest.mark.parametrize(("step", "cause", "edits"), CHANGES, ids=[case[1] for case in CHANGES])
def test_a_change_is_traced_to_its_first_step_and_cause(run_of, step, cause, edits):
    first = compare(run_of(), run_of(*edits)).first
    assert (first.step, first.cause) == (step, cause)
    assert first.old != first.new


@pytest.mark.parametrize("edits", REFACTORS.values(), ids=REFACTORS)
def test_a_refactor_is_the_same_in_both_directions(run_of, edits):
    old, new = run_of(), run_of(*edits)
    assert compare(old, new).differences == []
    assert compare(new, old).differences == []


VALIDATE = "        validation = F.cross_entropy(model(x[80:]), y[80:]).item()\n"
FIT = "        fit = F.cross_entropy(model(x[:80]), y[:80]).item()\n"


def test_metrics_may_be_computed_and_printed_in_another_order(run_of):
    old = run_of((VALIDATE, FIT + VALIDATE + "        print(fit)\n        print(validation)\n"))
    new = run_of((VALIDATE, VALIDATE + FIT + "        print(validation)\n        print(fit)\n"))
    assert compare(old, new).differences == []


def test_logging_may_be_added_and_may_not_vanish(run_of):
    logging = run_of((STEP, STEP + '        print("loss", loss.item())\n'))
    assert compare(run_of(), logging).same
    assert only_printed(compare(logging, run_of()))


def test_a_field_added_to_a_line_does_not_hide_a_changed_metric(run_of):
    longer = ("{validation:.4f}", "{validation:.4f} last {loss.item():.4f}")
    assert compare(run_of(), run_of(longer)).same
    assert only_printed(compare(run_of(longer), run_of()))
    assert only_printed(compare(run_of(), run_of(longer, ("total / 5", "total / 6"))))


def test_a_count_that_is_off_by_one_is_not_taken_for_a_counter(run_of):
    counted = edited((STEP, STEP + '        print("ones", int(y[rows].sum()))\n'))
    changed = run_of((".sum()))", ".sum()) + 1)"), source=counted)
    assert only_printed(compare(run_of(source=counted), changed))


def test_losing_every_evaluation_is_a_difference_and_gaining_one_is_not(run_of):
    blind = run_of((VALIDATE, "        pass\n"), (" validation {validation:.4f}", ""))
    assert compare(run_of(), blind).first.cause == "evaluation"
    assert compare(blind, run_of()).same


def test_a_number_that_a_checkpoint_no_longer_holds_is_a_difference(run_of):
    full = run_of((SAVE, 'torch.save({"model": model.state_dict(), "epoch": epoch}, "model.pt")'))
    assert compare(full, run_of()).first.cause == "checkpoint"
    assert compare(run_of(), full).same


def test_using_less_memory_is_no_difference(run_of):
    wasteful = run_of(("with torch.no_grad():", "if True:"), ("loss.item()\n", "loss\n"))
    assert compare(wasteful, run_of()).same


def test_what_looks_like_rounding_is_undecided_without_a_proof(run_of):
    old, new = run_of(), run_of(ROUNDING)
    comparison = compare(old, new)
    assert comparison.same and not comparison.weights_identical
    assert comparison.rounding_from == 1 and comparison.undecided_after == 0
    assert compare(old, new, exact=True).first.step == 1


@pytest.mark.parametrize(
    ("step", "cause", "edit"),
    [
        (6, "LR", ("T_max=4", "T_max=5")),
        (6, "mode", ("    model.train()\n", "")),
        (11, "batch", ("randperm(80).split", "randperm(80).roll(epoch // 2).split")),
        (2, "gradient", (ZERO, "")),
    ],
)
def test_rounding_does_not_hide_a_later_change(run_of, step, cause, edit):
    comparison = compare(run_of(), run_of(ROUNDING, edit))
    assert comparison.rounding_from == 1
    assert (comparison.first.step, comparison.first.cause) == (step, cause)


def test_the_first_step_is_found_between_two_exact_digests(run_of):
    nudge = (
        STEP,
        STEP + "        if epoch == 2 and total == 0:\n            model[0].bias.data += 0.1\n",
    )
    assert compare(run_of(), run_of(nudge)).first.step == 12


def test_a_printed_time_is_no_difference_and_a_metric_beside_it_is(run_of):
    timed = edited(
        ("for epoch in", "start = time.time()\nfor epoch in"),
        ("{validation:.4f}", "{validation:.4f} in {time.time() - start:.6f} s"),
    )
    old = run_of(source=timed)
    noisy = noisy_outputs(old, run_of(source=timed, fast_clock=True))
    assert compare(old, run_of(source=timed), noisy=noisy).same
    assert only_printed(compare(old, run_of(("total / 5", "total / 6"), source=timed), noisy=noisy))


def test_a_metric_that_is_only_written_to_a_file_is_compared(run_of):
    logged = edited(
        (SAVE, 'with open("log.csv", "w") as log:\n    log.write(f"a,b\\n{epoch},{total}\\n")')
    )
    changed = run_of(("{total}", "{total / 5}"), source=logged)
    assert only_printed(compare(run_of(source=logged), changed))


def test_runs_with_different_caps_are_compared_as_far_as_both_go(run_of):
    comparison = compare(run_of(max_steps=11), run_of())
    assert comparison.same and comparison.steps == 11
    assert "after 11" in comparison.uncompared[0]


def test_a_seed_from_the_clock_is_named_as_the_source_of_noise(run_of):
    source = edited(("manual_seed(0)", "manual_seed(time.time_ns() % 2**31)"))
    assert "train.py:8" in Noise.between(run_of(source=source), run_of(source=source)).explanation


def test_of_several_changed_numbers_in_a_checkpoint_the_first_by_name_is_reported(run_of):
    def saving(value):
        numbers = f"dict.fromkeys('lkjihgfedcba', {value})"
        return SAVE, f'torch.save(model.state_dict() | {numbers}, "model.pt")'

    assert compare(run_of(saving(0.5)), run_of(saving(0.7))).first.detail.startswith("'a' in")


@pytest.mark.parametrize(("number", "differs"), [(1, False), (2, True)])
def test_only_format_1_excuses_the_seventh_digit_of_a_setting(trace_of, number, differs):
    old, new = (
        trace_of(edited(("lr=0.05", f"lr=0.05, weight_decay={decay}")))
        for decay in (0.1, 0.1000004)
    )
    old = dataclasses.replace(old, format=number)
    found = setup_difference(Run(old), Run(new), 1)
    assert (found and found.new) == ("weight_decay=0.1000004" if differs else None)
