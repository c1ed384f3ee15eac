import pytest
from findings import find
from small_loop import BACKWARD, CLIP, FORWARD, LOOP, SCHEDULE, STEP, ZERO, edited, line_of

from buglab.analysis.overview import not_reached
from buglab.analysis.run import Run
from buglab.rules import RULES, apply_rules

SCALER = ("for epoch in", 'scaler = torch.amp.GradScaler("cpu")\nfor epoch in')
SCALED_BACKWARD = (BACKWARD, "        scaler.scale(loss).backward()\n")
UNSCALE = "        scaler.unscale_(optimizer)\n"
SCALER_STEP = "        scaler.step(optimizer)\n        scaler.update()\n"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), lr=0.05)\n"
COSINE = "CosineAnnealingLR(optimizer, T_max=4)"

# rule, the text of the line to blame, the edits
MISTAKES = [
    ("gradient-reused", BACKWARD, [(ZERO, "")]),
    ("gradient-wiped", ZERO, [(ZERO, ""), (BACKWARD, BACKWARD + ZERO)]),
    ("step-before-backward", STEP, [(STEP, ""), (ZERO, ZERO + STEP)]),
    ("clip-before-backward", CLIP, [(CLIP, ""), (BACKWARD, CLIP + BACKWARD)]),
    ("clip-after-step", CLIP, [(CLIP, ""), (STEP, STEP + CLIP)]),
    ("update-without-gradient", STEP, [(BACKWARD, "")]),
    ("optimizer-never-stepped", OPTIMIZER, [(STEP, "")]),
    ("parameter-never-moves", STEP, [("lr=0.05", "lr=0.0")]),
    ("schedule-overrun", SCHEDULE, [(SCHEDULE, "    " + SCHEDULE)]),
    (
        "schedule-overrun",
        SCHEDULE,
        [(SCHEDULE, "    " + SCHEDULE), (COSINE, "StepLR(optimizer, step_size=2, gamma=0.1)")],
    ),
    ("schedule-underrun", SCHEDULE, [("T_max=4", "T_max=20")]),
    (
        "schedule-underrun",
        SCHEDULE,
        [(COSINE, "LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1))")],
    ),
    ("schedule-underrun", "T_max", [("T_max=4", "T_max=320"), (SCHEDULE, "    " + SCHEDULE)]),
    (
        "loss-term-detached",
        "loss = F",
        [("y[rows])\n", "y[rows]) + 0.1 * model[0].weight.norm().item()\n")],
    ),
    (
        "generator-reset",
        "Generator",
        [("randperm(80)", "randperm(80, generator=torch.Generator().manual_seed(1))")],
    ),
    ("schedule-never-stepped", COSINE, [(SCHEDULE, "")]),
    (
        "schedule-before-step",
        SCHEDULE,
        [(SCHEDULE, ""), ("    total = 0.0\n", SCHEDULE + "    total = 0.0\n")],
    ),
    (
        "schedule-overwritten",
        SCHEDULE,
        [(ZERO, ZERO + '        optimizer.param_groups[0]["lr"] = 0.05\n')],
    ),
    ("schedule-stalled", "scheduler.step", [(SCHEDULE, "    scheduler.step(1 / (epoch + 2))\n")]),
    (
        "schedule-stalled",
        "StepLR",
        [
            (f"scheduler = torch.optim.lr_scheduler.{COSINE}\n", ""),
            (
                SCHEDULE,
                "    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)\n" + SCHEDULE,
            ),
        ],
    ),
    (
        "epochs-without-training",
        "loss = F",
        [
            ("for epoch in", "batches = iter(torch.randperm(80).split(16))\nfor epoch in"),
            ("in torch.randperm(80).split(16):", "in batches:"),
        ],
    ),
    (
        "clip-without-parameters",
        "clip_grad_norm_",
        [
            ("for epoch in", "twin = copy.deepcopy(model)\nfor epoch in"),
            ("(model.parameters(), 0.1)", "(twin.parameters(), 0.1)"),
        ],
    ),
    (
        "parameter-not-optimized",
        OPTIMIZER,
        [
            (OPTIMIZER, "gain = nn.Parameter(torch.ones(2))\n" + OPTIMIZER),
            ("model(x[rows])", "gain * model(x[rows])"),
        ],
    ),
    ("training-in-eval-mode", "model.eval()", [("    model.train()\n", "")]),
    ("evaluation-in-train-mode", "validation = F", [("    model.eval()\n", "")]),
    ("graph-in-evaluation", "validation = F", [("with torch.no_grad():", "if True:")]),
    ("graph-kept", "total += loss", [("total += loss.item()", "total += loss")]),
    (
        "graph-kept",
        "history.append",
        [
            ("for epoch in", "history = []\nfor epoch in"),
            (STEP, STEP + '        history.append({"loss": loss})\n'),
        ],
    ),
    ("wrong-loss-input", "loss = F", [("model(x[rows])", "torch.softmax(model(x[rows]), 1)")]),
    (
        "wrong-loss-input",
        "loss = F",
        [("F.cross_entropy(model(x[rows])", "F.nll_loss(model(x[rows])")],
    ),
    (
        "loss-broadcast",
        "loss = F",
        [(FORWARD, "        loss = F.mse_loss(model(x[rows])[:, :1], y[rows].float())\n")],
    ),
    ("loss-not-finite", BACKWARD, [("Adam", "SGD"), ("lr=0.05", "lr=1e30"), (CLIP, "")]),
    (
        "seed-reset",
        "manual_seed(1)",
        [("    total = 0.0\n", "    total = 0.0\n    torch.manual_seed(1)\n")],
    ),
    ("clip-on-scaled-gradients", CLIP, [SCALER, SCALED_BACKWARD, (STEP, SCALER_STEP)]),
    (
        "step-bypasses-scaler",
        STEP,
        [
            SCALER,
            SCALED_BACKWARD,
            (CLIP, UNSCALE + CLIP),
            (STEP, STEP + "        scaler.update()\n"),
        ],
    ),
    (
        "parameter-not-optimized",
        "assign=True",
        [
            (
                "for epoch in",
                "model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)\n"
                "for epoch in",
            )
        ],
    ),
    (
        "parameter-without-gradient",
        "loss = F",
        [("model(x[rows])", "model[3](model[:3](x[rows]).detach())")],
    ),
]

HABITS = {
    "no seed": [("torch.manual_seed(0)\n", "")],
    "no clip": [(CLIP, "")],
    "a direct forward": [
        ("model(x[rows])", "model.forward(x[rows])"),
        ("model(x[80:])", "model.forward(x[80:])"),
    ],
    "zero_grad after the step": [(ZERO, ""), (STEP, STEP + ZERO)],
    "zeros kept in grad": [("optimizer.zero_grad()", "model.zero_grad(set_to_none=False)")],
    "a look at the shapes": [(OPTIMIZER, OPTIMIZER + "print(model(x).shape)\n")],
    "an early stop": [("T_max=4", "T_max=50")],
    "an early stop of a schedule in updates": [
        ("T_max=4", "T_max=1000"),
        (SCHEDULE, "    " + SCHEDULE),
    ],
    "an early stop during a warm-up": [
        (COSINE, "OneCycleLR(optimizer, 0.05, total_steps=500)"),
        (SCHEDULE, "    " + SCHEDULE),
    ],
    "a warm-up that ends": [
        (COSINE, "LambdaLR(optimizer, lambda step: (step + 1) / 4)"),
        ("range(4)", "range(8)"),
        (SCHEDULE, "    if epoch < 3:\n    " + SCHEDULE),
    ],
    "a steep decay on one full batch": [
        (COSINE, "StepLR(optimizer, step_size=3)"),
        ("range(4)", "range(12)"),
        ("torch.randperm(80).split(16)", "[torch.arange(80)]"),
    ],
    "a schedule that is plotted afterwards": [
        (
            "torch.save(",
            "spare = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)\n"
            "plotted = torch.optim.lr_scheduler.StepLR(spare, 2)\n"
            "for _ in range(5):\n    plotted.step()\ntorch.save(",
        )
    ],
    "a budget of steps": [
        ("torch.randperm(80).split(16)", "torch.utils.data.DataLoader(range(80), 16)"),
        (ZERO, "        if epoch:\n            break\n" + ZERO),
    ],
    "a fixed split in each epoch": [
        (
            "    total = 0.0\n",
            "    total = 0.0\n    torch.randperm(96, generator=torch.Generator().manual_seed(1))\n",
        )
    ],
    "a seeded report beside batches in a fixed order": [
        ("torch.randperm(80)", "torch.arange(80)"),
        (SCHEDULE, SCHEDULE + "    import random\n    random.seed(3)\n"),
    ],
    "a loss term of the data alone": [("y[rows])\n", "y[rows]) + x[rows].abs().mean()\n")],
    "mining hard examples": [
        (
            FORWARD,
            "        with torch.no_grad():\n"
            '            each = F.cross_entropy(model(x[rows]), y[rows], reduction="none")\n'
            "        rows = rows[each.topk(8).indices]\n" + FORWARD,
        )
    ],
    "a second try at a checkpoint's keys": [
        (
            OPTIMIZER,
            'saved = {f"module.{k}": v.clone() for k, v in model.state_dict().items()}\n'
            "model.load_state_dict(saved, strict=False)\n"
            "model.load_state_dict({k[7:]: v for k, v in saved.items()})\n" + OPTIMIZER,
        )
    ],
    "a measuring clip": [(STEP, STEP + CLIP.replace("0.1", 'float("inf")'))],
    "a constant in the loss": [("y[rows])\n", "y[rows]) + 0.5\n")],
    "a correct scaler": [SCALER, SCALED_BACKWARD, (CLIP, UNSCALE + CLIP), (STEP, SCALER_STEP)],
    "a seed for each epoch": [
        ("    total = 0.0\n", "    total = 0.0\n    torch.manual_seed(epoch)\n")
    ],
    "a seeded evaluation that is undone": [
        (
            "    with torch.no_grad():\n",
            "    with torch.no_grad(), torch.random.fork_rng():\n        torch.manual_seed(1)\n",
        )
    ],
}


@pytest.mark.parametrize(("rule", "blamed", "edits"), MISTAKES, ids=[case[0] for case in MISTAKES])
def test_a_mistake_gives_one_root_finding_on_its_line(trace_of, rule, blamed, edits):
    source = edited(*edits)
    findings = find(Run(trace_of(source)))
    assert [(f.rule, f.site.line) for f in findings] == [(rule, line_of(source, blamed))]
    assert any(character.isdigit() for character in findings[0].seen)


@pytest.mark.parametrize("edits", HABITS.values(), ids=HABITS)
def test_a_habit_of_correct_code_is_no_finding(trace_of, edits):
    trace = trace_of(edited(*edits))
    assert trace.outcome.status == "finished"
    assert find(Run(trace)) == []


def test_consequences_are_folded_under_their_cause_and_are_ignored_with_it(trace_of):
    run = Run(trace_of(edited((ZERO, ""), (BACKWARD, BACKWARD + ZERO))))
    [finding] = find(run)
    assert "update-without-gradient" in {effect.rule for effect in finding.consequences}
    assert apply_rules(run, lambda found: found.rule == "gradient-wiped").findings == []


def test_unrelated_mistakes_are_both_listed(trace_of):
    run = Run(trace_of(edited((ZERO, ""), ("    model.eval()\n", ""))))
    assert [finding.rule for finding in find(run)] == [
        "gradient-reused",
        "evaluation-in-train-mode",
    ]


def test_a_short_run_is_quiet_and_says_what_it_did_not_reach(trace_of):
    run = Run(trace_of(LOOP, max_steps=3))
    assert find(run) == []
    assert "no evaluation within 3 updates; --short may reach one" in not_reached(run)
    assert not_reached(Run(trace_of(LOOP))) == []


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_cap_that_comes_before_a_second_head_has_its_turn_is_no_finding(trace_of, steps):
    source = edited(
        (OPTIMIZER, "head = nn.Linear(2, 2)\n" + OPTIMIZER),
        ("Adam(model.parameters()", "Adam([*model.parameters(), *head.parameters()]"),
        (
            BACKWARD,
            "        extra = F.cross_entropy(head(x[rows, :2]), y[rows])\n"
            "        loss = loss + extra if epoch else loss\n" + BACKWARD,
        ),
    )
    assert find(Run(trace_of(source, max_steps=steps))) == []


def test_a_pass_that_the_cap_cuts_off_from_its_backward_is_no_evaluation(trace_of):
    second = "        F.cross_entropy(model(-x[rows]), y[rows]).backward()\n"
    source = edited((STEP, STEP + ZERO + second + STEP))
    assert find(Run(trace_of(source, max_steps=1))) == []


def test_a_rule_explains_only_rules_that_exist():
    assert {name for rule in RULES.values() for name in rule.explains} <= set(RULES)
