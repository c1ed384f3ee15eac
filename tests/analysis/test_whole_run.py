"""Real runs with mistakes that show only late, at the end, or in the log, and their look-alikes."""

import pytest
from findings import find
from small_loop import BACKWARD, FORWARD, SCHEDULE, STEP, edited, line_of

from buglab.analysis.run import Run
from buglab.comparison.older_baselines import with_older_losses
from buglab.trace.events import Printed

pytestmark = pytest.mark.slow

COSINE = "CosineAnnealingLR(optimizer, T_max=4)"
EACH_UPDATE = (SCHEDULE, "    " + SCHEDULE)


def function_of_step(factor):
    return COSINE, f"LambdaLR(optimizer, lambda step: {factor})"


# rule, the text of the line to blame, the edits
MISTAKES = [
    ("updates-stop", "optimizer.step", [(STEP, "        if epoch < 2:\n    " + STEP)]),
    (
        "wrong-loss-input",
        "loss = F",
        [("model(x[rows])", "model(x[rows]).softmax(1) if epoch else model(x[rows])")],
    ),
    (
        "loss-not-finite",
        "loss.backward",
        [
            ("for epoch in", "factors = [float('nan')] + [1] * 19\nfor epoch in"),
            (BACKWARD, "        loss = loss * factors.pop()\n" + BACKWARD),
        ],
    ),
    ("schedule-underrun", "LambdaLR", [function_of_step("1 - step / 320"), EACH_UPDATE]),
    ("schedule-overrun", SCHEDULE, [function_of_step("max(0.1, 1 - step * 0.9 / 4)"), EACH_UPDATE]),
    (
        "schedule-never-stepped",
        "OneCycleLR",
        [
            (COSINE, "OneCycleLR(optimizer, 0.05, total_steps=20)"),
            (SCHEDULE, "    optimizer.param_groups[0]['lr'] = 0.05 / (epoch + 1)\n"),
        ],
    ),
    (
        "parameter-not-optimized",
        "deepcopy(model)",
        [(SCHEDULE, SCHEDULE + "    model = copy.deepcopy(model) if epoch == 1 else model\n")],
    ),
    (
        "parameter-not-optimized",
        "model[3] = ",
        [
            ("optimizer.zero_grad", "model.zero_grad"),
            (SCHEDULE, SCHEDULE + "    if epoch == 1:\n        model[3] = nn.Linear(16, 2)\n"),
        ],
    ),
]

CORRECT = {
    "a function that fits": [function_of_step("1 - step / 20"), EACH_UPDATE],
    "warm restarts": [function_of_step("1 - step % 4 / 4"), EACH_UPDATE],
    "a floor for the second half": [function_of_step("max(0.1, 1 - step / 10)"), EACH_UPDATE],
    "an early stop": [function_of_step("1 - step / 50")],
    "a pass for importances after training": [
        (
            "torch.save(",
            "for row in range(9):\n    model(x[row:row + 2]).sum().backward()\ntorch.save(",
        )
    ],
    "a ramped term with no graph": [
        ("for epoch in", "ramp = iter(range(1, 99))\nfor epoch in"),
        (FORWARD, FORWARD + "        loss = loss + 0.01 * next(ramp)\n"),
    ],
}


@pytest.mark.parametrize(("rule", "blamed", "edits"), MISTAKES, ids=[case[0] for case in MISTAKES])
def test_a_mistake_gives_one_finding_on_its_line(trace_of, rule, blamed, edits):
    source = edited(*edits)
    findings = find(Run(trace_of(source)))
    assert [(f.rule, f.site.line) for f in findings] == [(rule, line_of(source, blamed))]


@pytest.mark.parametrize("edits", CORRECT.values(), ids=CORRECT)
def test_a_correct_look_alike_is_no_finding(trace_of, edits):
    trace = trace_of(edited(*edits))
    assert trace.outcome.status == "finished", trace.outcome.traceback
    assert find(Run(trace)) == []


def test_a_summed_loss_is_the_mean_of_the_targets_that_count(trace_of):
    summed = 'y[80:], ignore_index=0, reduction="sum").item() / y[80:].sum().item()'
    run = Run(trace_of(edited(("y[80:]).item()", summed))))
    shown = float(run.of(Printed)[-1].text.split()[-1])
    last = run.evaluations[-1]
    assert last.loss == pytest.approx(shown, abs=1e-4)
    assert with_older_losses(last).loss == pytest.approx(last.loss * last.losses[0].counted)
    assert last.losses[0].counted < 1


def test_a_clip_is_not_blamed_for_a_gradient_that_is_zero(trace_of):
    run = Run(trace_of(edited((BACKWARD, "        (0 * loss).backward()\n"))))
    found = [each.rule for root in find(run) for each in (root, *root.consequences)]
    assert not [rule for rule in found if rule.startswith("clip-")]
