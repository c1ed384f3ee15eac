"""Exit 0 means identical, or shown to be rounding."""

import random
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from small_loop import CLIP, FORWARD, LOOP, STEP, ZERO, edited

from buglab.analysis.run import Run
from buglab.commands.diff.judging import compare_sides
from buglab.commands.diff.sides import Live, Recorded
from buglab.commands.record import record_target
from buglab.comparison import Ignored
from buglab.errors import CannotJudge
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.trace import storage
from buglab.trace.watch import Lockstep, Watch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ROUNDING = (
    FORWARD,
    "        logits = model(x[rows])\n"
    "        loss = (logits.exp().sum(1).log() - logits[range(16), y[rows]]).sum() / 16\n",
)
AVERAGED = edited(
    ("optimizer = ", "slow = copy.deepcopy(model)\noptimizer = "),
    (
        STEP,
        STEP + "        for a, b in zip(slow.parameters(), model.parameters()):\n"
        "            a.data.lerp_(b.data, 0.1)\n",
    ),
)


@pytest.fixture
def live(write_script):
    def side(*edits, source=LOOP, name="new.py", args=()):
        return Live(
            name, Job(script_target(write_script(edited(*edits, source=source), name), args))
        )

    return side


@pytest.fixture
def recorded(runner, tmp_path):
    def record(side):
        record_target(side.job.target, tmp_path / "old.trace", RunOptions(), runner=runner)
        return Recorded("old.trace", Run(storage.load(tmp_path / "old.trace")))

    return record


@pytest.fixture
def judged(runner):
    def judge(old, new, *ignore, runner=runner):
        return compare_sides(old, new, runner, exact=False, ignore=frozenset(ignore)).comparison

    return judge


@pytest.fixture
def rewritten(live):
    source = (ROOT / "benchmarks" / "rewrites.py").read_text()
    return lambda *args: live(source=source, args=args)


@pytest.mark.parametrize("precision", [(), ("--bf16",)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("model", ["mlp", "convolutional", "transformer"])
def test_rewrites_pass_and_changes_fail_alone_or_together(
    model, precision, rewritten, recorded, judged
):
    draw = random.Random(f"{model}{precision}")
    script = model, *precision, f"--seed={draw.randrange(1000)}"
    rewrites = draw.sample(["layer", "loss", "micro-batches", "fused"], 2)
    changes = draw.sample(["gradient", "activation", "late-term", "decay"], 2)
    old = rewritten(*script)
    for side, rewrite, change in zip((old, recorded(old)), rewrites, changes, strict=True):
        rewrite, change = f"--rewrite={rewrite}", f"--change={change}"
        if precision and side is not old:  # a baseline in bf16 cannot resolve a change of 1%
            with pytest.raises(CannotJudge, match="rounding alone"):
                judged(side, rewritten(*script, rewrite))
        else:
            assert judged(side, rewritten(*script, rewrite)).differences == [], rewrite
        assert not judged(side, rewritten(*script, rewrite, change)).same, (rewrite, change)
    assert not judged(old, rewritten(*script, change)).same, change


def test_a_change_below_the_rounding_of_bf16_shows_with_autocast_off(rewritten, judged):
    small = rewritten("mlp", "--bf16", "--rewrite=layer", "--change=gradient", "--size=0.001")
    assert judged(rewritten("mlp", "--bf16"), small).first.cause == "gradient"


def test_casts_by_hand_are_rounding_with_autocast_off_too(live, judged):
    call = "model(x[rows])"
    narrow = edited((FORWARD, f"        with torch.autocast('cpu'):\n    {FORWARD}"))
    cast = (call, "(model(x[rows].bfloat16()).float() * 1.1).to(torch.bfloat16).float() / 1.1")
    comparison = judged(live(source=narrow, name="old.py"), live(cast, source=narrow))
    assert comparison.differences == [] and comparison.rounding_from == 1


class Killing:
    """A runner whose jobs are killed in their second epoch, if `doomed` says so of their watch."""

    def __init__(self, runner, doomed):
        self.runner, self.doomed = runner, doomed

    def submit(self, job):
        if self.doomed(job.watch):
            kill = "        epoch and __import__('os').kill(__import__('os').getpid(), 9)\n"
            source = edited((STEP, STEP + kill), source=job.target.file.read_text())
            job = replace(job, files={job.target.file.name: source.encode()})
        return self.runner.submit(job)


def test_a_further_run_that_is_killed_says_so(live, runner, recorded):
    old, new = live(name="old.py"), live(ROUNDING)
    in_lockstep = Killing(runner, lambda watch: watch.lockstep)
    [note] = compare_sides(old, new, in_lockstep, exact=False).notes
    assert "lockstep could not run, since a further run was killed by SIGKILL" in note
    all_further = Killing(runner, lambda watch: watch.lockstep or watch.nudge)
    with pytest.raises(CannotJudge, match=r"a further run of old.py.* was killed by SIGKILL"):
        compare_sides(old, new, all_further, exact=False)
    with pytest.raises(CannotJudge, match="was killed by SIGKILL"):
        record_target(old.job.target, Path("old.trace"), RunOptions(), runner=all_further)


def test_bf16_is_fp32_up_to_its_rounding_when_asked_and_a_bug_in_it_is_not(rewritten, judged):
    old, new = rewritten("transformer"), rewritten("transformer", "--bf16")
    assert judged(old, new).first.cause == "mode"
    assert judged(old, new, Ignored.AUTOCAST).differences == []
    buggy = rewritten("transformer", "--bf16", "--change=gradient")
    assert judged(old, buggy, Ignored.AUTOCAST).first.cause == "gradient"


@pytest.mark.parametrize(
    ("step", "cause", "edit"),
    [
        (11, "gradient", ("model.parameters(), 0.1", "model.parameters(), 0.1 + epoch // 2")),
        (20, "checkpoint", ("torch.save(", "model[0].weight.data.neg_()\ntorch.save(")),
        (20, "evaluation", ("y[80:])", "y[80:].roll(epoch // 3))")),
        (20, "printed metric", ("total / 5", "total / (5 + epoch // 3)")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rounding_hides_nothing_up_to_the_end(step, cause, edit, live, recorded, judged):
    old, new = live(name="old.py"), live(ROUNDING, edit)
    for side in (old, recorded(old)):
        comparison = judged(side, new)
        assert (comparison.first.step, comparison.first.cause) == (step, cause)
        assert comparison.rounding_from == 1


def test_lockstep_needs_no_second_worker_and_outlives_either_side(live, judged):
    old = live(name="old.py")
    shorter = live(ROUNDING, ("for epoch in range(4)", "for epoch in range(2)"), name="short.py")
    with LocalRunner(1) as alone:
        assert judged(old, live(ROUNDING), runner=alone).differences == []
        for pair in ((old, shorter), (shorter, old)):
            assert judged(*pair, runner=alone).first.step == 11


def test_a_side_that_dies_in_lockstep_leaves_the_other_to_finish(live, runner):
    whole = live(name="old.py").job
    dying = live((STEP, STEP + "        __import__('os').kill(__import__('os').getpid(), 9)\n")).job
    for leads in (True, False):
        pending = [
            runner.submit(replace(job, watch=Watch(lockstep=Lockstep(f"dying-{leads}", role))))
            for job, role in ((whole, leads), (dying, not leads))
        ]
        assert [each.result().outcome.status for each in pending] == ["finished", "died"]


def test_renamed_layers_and_a_split_optimizer_follow_in_lockstep(live, judged):
    split = (
        ("Adam(model", "Adam(model[0][0]"),
        ("optimizer = ", "model = nn.Sequential(model)\noptimizer = "),
        ("scheduler = ", "head = torch.optim.Adam(model[0][3].parameters(), 0.05)\nscheduler = "),
        (ZERO, "        model.zero_grad()\n"),
        (STEP, "        head.step()\n" + STEP),
    )
    constant = edited(("    scheduler.step()\n", ""))
    comparison = judged(
        live(source=constant, name="old.py"), live(ROUNDING, *split, source=constant)
    )
    # Training is the same. The checkpoint's keys have been renamed with the layers.
    assert [each.detail for each in comparison.differences] == ["'0.weight' in model.pt"]
    assert comparison.rounding_from == 1


def test_a_format_1_baseline_is_held_to_the_drift_of_new(live, judged):
    fixtures = ROOT / "tests" / "trace" / "fixtures"
    old = Recorded("old", Run(storage.load(fixtures / "format-1.trace")))
    source = (fixtures / "format_1.py").read_text()
    scaled = "import torch\ntorch.Tensor.backward = lambda t: torch.autograd.backward(t * {})\n"
    rounded = judged(old, live(source=scaled.format(1 + 3e-7) + source))
    assert rounded.differences == [] and rounded.rounding_from is not None
    assert not judged(old, live(source=source.replace("0.25)\n", "0.2)\n"))).same


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("nn.ReLU()", "nn.GELU()"), {"cause": "forward", "layer": "1"}),
        (
            (CLIP, "        model[0].weight.grad.neg_()\n" + CLIP),
            {"cause": "gradient", "layer": "0"},
        ),
        (
            (STEP, STEP + "        model[3].bias.data.mul_(0.5)\n"),
            {
                "step": 2,
                "parameter": "3.bias",
                "detail": "weights that the script changes between updates",
            },
        ),
        (
            ("randperm(80).split(16)", "randperm(80).split(20)"),
            {"cause": "batch", "old": "16 rows", "new": "20 rows"},
        ),
    ],
    ids=["output", "gradient", "edited weights", "batch"],
)
def test_a_difference_says_where(edit, expected, live, judged):
    first = judged(live(name="old.py"), live(edit)).first
    assert {name: getattr(first, name) for name in expected} == expected


def test_a_parameter_that_moves_to_a_group_with_other_decay_is_named(live, judged):
    groups = (
        'AdamW([{"params": [*model.parameters()][:2], "weight_decay": 0.1},'
        ' {"params": [*model.parameters()][2:], "weight_decay": 0}]'
    )
    old = edited(("Adam(model.parameters()", groups))
    new = live(("[:2]", "[:1]"), ("[2:]", "[1:]"), source=old)
    first = judged(live(source=old, name="old.py"), new).first
    assert (first.step, first.cause, first.parameter) == (1, "update", "0.bias")


def test_the_first_step_is_right_when_its_learning_rate_is_zero(live, judged):
    warm = edited(
        ("CosineAnnealingLR(optimizer, T_max=4)", "LambdaLR(optimizer, lambda e: min(e, 1))")
    )
    new = live(("y[rows])", "y[rows], label_smoothing=0.1)"), source=warm)
    assert judged(live(source=warm, name="old.py"), new).first.step == 1


def test_an_average_of_the_weights_is_compared_and_a_constant_is_not(live, judged):
    old = live(source=AVERAGED, name="old.py")
    assert judged(old, live(("b.data, 0.1", "b.data, 0.2"), source=AVERAGED)).first.cause == "state"
    constant = (
        "slow = ",
        "nn.Module.register_buffer(kept := nn.Module(), 'k', torch.ones(2))\nslow = ",
    )
    assert judged(old, live(ROUNDING, constant, source=AVERAGED)).differences == []


def test_replaced_buffers_are_followed_into_a_function_that_takes_them_with_it(live, judged):
    counting = edited(
        ("optimizer = ", "model.register_buffer('seen', torch.zeros(()))\noptimizer = "),
        (STEP, STEP + "        model.seen = model.seen + 1\n"),
        ('torch.save(model.state_dict(), "model.pt")', "model.seen = model.seen + 1"),
    )
    old, inside = live(source=counting, name="old.py"), "def main():\n{}\nmain()\n"
    moved = inside.format(textwrap.indent(counting, "    "))
    assert judged(old, live(source=moved)).differences == []
    assert judged(old, live(("+ 1\n\nmain", "+ 2\n\nmain"), source=moved)).first.cause == "state"


def test_late_noise_hides_no_earlier_difference_and_is_no_pass(live, judged):
    entropy = "    x += epoch // 2 * __import__('secrets').randbits(30) / 2**30\n"
    noisy = edited(("    model.train()\n", "    model.train()\n" + entropy))
    old = live(source=noisy, name="old.py")
    assert judged(old, live((CLIP, ""), source=noisy)).first.step == 1
    with pytest.raises(
        CannotJudge, match=r"(?s)the same up to step 10.*threads or other processes"
    ):
        judged(old, live(source=noisy))


IN_A_THREAD = "import threading\nthread = threading.Thread(target=optimizer.step)\nthread.start()\n"
UNREADABLE = """\
import torch
from torch.testing._internal.two_tensor import TwoTensor

weight = torch.nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)))
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    (weight * weight).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (edited(("model = ", "x[:] = torch.nan\nmodel = ")), "NaN from update 1"),
        (LOOP + IN_A_THREAD, "in a thread"),
        (UNREADABLE, "cannot read"),
    ],
    ids=["NaN", "thread", "tensor subclass"],
)
def test_what_cannot_be_seen_is_neither_the_same_nor_a_baseline(
    source, reason, live, judged, recorded
):
    side = live(source=source)
    with pytest.raises(CannotJudge, match=reason):
        judged(side, side)
    with pytest.raises(CannotJudge, match=reason):
        recorded(side)
