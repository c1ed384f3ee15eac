"""Each kind of mistake is mended, and the mended script trains as the correct one does."""

import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from buglab.commands.check import check_target
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.fixing.mistake import REPAIRS, Candidate
from buglab.source.edits import Alter

CORRECT = """\
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.GRU(4, 8, batch_first=True)
        self.layers = nn.ModuleList([nn.Linear(8, 8)])
        self.head = nn.Linear(8, 3)
        self.size = nn.Linear(8, 1)

    def forward(self, x):
        h = self.reader(x)[0].mean(1)
        for layer in self.layers:
            h = F.dropout(layer(h), 0.2, training=self.training)
        return self.head(h), self.size(h)


def train(model, loader, optimizer, weights):
    model.train()
    for i, (x, y, size) in enumerate(loader):
        logits, guess = model(x)
        loss = F.cross_entropy(logits, y) + F.mse_loss(guess.squeeze(-1), size)
        (loss / 2).backward()
        if i % 2:
            nn.utils.clip_grad_norm_(weights, 0.1)
            optimizer.step()
            optimizer.zero_grad()


def main():
    torch.manual_seed(0)
    x = torch.randn(58, 5, 4)
    rows = [TensorDataset(x, x[:, 0, :3].argmax(1), x.mean((1, 2))) for x in x.split(48)]
    sampler = DistributedSampler(rows[0], num_replicas=1, rank=0)
    loader = DataLoader(rows[0], batch_size=8, sampler=sampler)
    held_out = DataLoader(rows[1], batch_size=4)
    model = Net()
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        train(model, loader, optimizer, weights)
        scheduler.step()
        model.eval()
        with torch.no_grad():
            total = sum(F.cross_entropy(model(x)[0], y, reduction="sum") for x, y, _ in held_out)
        print(f"loss {total / 10:.4f}")
        if epoch == 1:
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)


main()
"""
CLEAR = "            optimizer.zero_grad()\n"
CLIP = "            nn.utils.clip_grad_norm_(weights, 0.1)\n"
BACKWARD = "        (loss / 2).backward()\n"
BUILD = "    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)\n"
# For each mistake: the rule that finds it, and then pairs of correct and mistaken code.
MISTAKES = {
    "no clear under accumulation": ("gradient-reused", CLEAR, ""),
    "a clear on each micro-batch": ("gradient-wiped", CLEAR, "", BACKWARD, CLEAR[4:] + BACKWARD),
    "a late clip": ("clip-after-step", CLIP, "", CLEAR, CLIP + CLEAR),
    "a spent generator": (
        "clip-without-parameters",
        "list(model.parameters())",
        "model.parameters()",
    ),
    "no scheduler step": ("schedule-never-stepped", "        scheduler.step()\n", ""),
    "a softmax at the loss": ("wrong-loss-input", "self.head(h),", "self.head(h).softmax(1),"),
    "a broadcast": ("loss-broadcast", "guess.squeeze(-1)", "guess"),
    "no training flag": ("dropout-ignores-mode", ", training=self.training", ""),
    "drop_last": ("evaluation-drops-rows", "batch_size=4", "batch_size=4, drop_last=True"),
    "no batch_first": ("rows-mixed", ", batch_first=True", ""),
    "no set_epoch": ("batches-repeat", "        sampler.set_epoch(epoch)\n", ""),
    "no copy": ("checkpoint-aliased", "copy.deepcopy(model.state_dict())", "model.state_dict()"),
    "a plain list": (
        "parameter-not-optimized",
        "nn.ModuleList([nn.Linear(8, 8)])",
        "[nn.Linear(8, 8)]",
    ),
}


@pytest.fixture
def mended(runner, write_script, tmp_path, monkeypatch):
    """Write the mistakes into a script, and check it with `fix`."""
    monkeypatch.chdir(tmp_path)

    def mend(source, *edits):
        write_script(source, "correct.py")
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert source.count(old) == 1
            source = source.replace(old, new)
        return check_target(
            script_target(write_script(source)), RunOptions(), fix=True, runner=runner
        )

    return mend


def trains_as_the_correct_script(runner):
    return diff_sides(*resolve_sides("correct.py", "train.py", RunOptions()), runner=runner).same


def test_a_correct_script_is_not_edited(mended, tmp_path):
    result = mended(CORRECT)
    assert (result.clean, result.fixes, result.patch, result.written) == (True, (), None, ())
    assert (tmp_path / "train.py").read_text() == CORRECT


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_mended(mended, runner, mistake):
    rule, *edits = MISTAKES[mistake]
    result = mended(CORRECT, *edits)
    assert result.clean, str(result)
    assert [each.rule for each in result.fixes] == [rule]
    assert trains_as_the_correct_script(runner)


@pytest.mark.slow
def test_it_repeats_until_no_proven_fix_is_left(mended, runner):
    chosen = [MISTAKES[name] for name in ("a late clip", "no training flag", "no copy")]
    result = mended(CORRECT, *(code for _, *edits in chosen for code in edits))
    assert result.clean and {each.rule for each in result.fixes} == {rule for rule, *_ in chosen}
    assert trains_as_the_correct_script(runner)


ATTENTION = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)

    def forward(self, tokens):
        x = self.embed(tokens)
        later = torch.ones(6, 6).triu(1).bool()
        scores = (x @ x.transpose(1, 2)).masked_fill(later, float("-inf"))
        return self.head(scores.softmax(dim=-1) @ x)


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for text in torch.randint(11, (8, 4, 7)):
    optimizer.zero_grad()
    logits = model(text[:, :-1])
    nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).backward()
    optimizer.step()
"""


def test_an_optimizer_that_never_steps_gets_its_step(mended, runner):
    result = mended(ATTENTION, "    optimizer.step()\n", "")
    assert [each.rule for each in result.fixes] == ["optimizer-never-stepped"]
    assert trains_as_the_correct_script(runner)


def test_attention_is_normalised_over_the_keys(mended, tmp_path):
    result = mended(ATTENTION, "dim=-1", "dim=1")
    assert [each.rule for each in result.fixes] == ["future-tokens-seen"]
    assert (tmp_path / "train.py").read_text() == ATTENTION


@pytest.mark.slow
def test_two_proven_edits_that_train_differently_are_shown_and_not_applied(mended, tmp_path):
    gentle = "CosineAnnealingLR(optimizer, 4)", "ExponentialLR(optimizer, 0.98)"
    passing = (
        "train(model, loader, optimizer, weights)",
        "train(model, loader, optimizer, weights, scheduler)",
    )
    source = CORRECT.replace(*gentle).replace(*passing)
    result = mended(source, "        scheduler.step()\n", "")
    (finding,) = result.findings
    assert (finding.patch, result.written, len(finding.alternatives)) == (None, (), 2)
    assert str(result).count("scheduler.step()\n") == 2
    assert "scheduler.step()" not in (tmp_path / "train.py").read_text()


@pytest.mark.slow
def test_an_edit_that_changes_the_training_batches_does_not_mend_an_evaluation(mended):
    shared = "def batches(rows, **options):\n    return DataLoader(rows, **options)\n\n\ndef main"
    source = CORRECT.replace("= DataLoader(", "= batches(").replace("def main", shared)
    source = source.replace("batch_size=8", "batch_size=7")
    result = mended(source, "(rows, **options)\n\n", "(rows, drop_last=True, **options)\n\n")
    (finding,) = result.findings
    assert finding.rule == "evaluation-drops-rows" and not result.written
    assert "none proven" in finding.not_fixed


def test_train_mode_is_not_restored_where_that_would_switch_on_a_frozen_layer(mended):
    source = """\
import torch
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
model[0].eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        print(model(torch.ones(2, 4)).sum().item())
"""
    (finding,) = mended(source).findings
    assert "switches on layers that the script kept in eval mode" in finding.not_fixed


@pytest.mark.slow
def test_a_sigmoid_stays_where_the_script_cuts_its_output_at_a_half(mended):
    source = """\
import torch
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randint(2, (16, 1)).float()
model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    optimizer.zero_grad()
    output = model(x)
    nn.functional.binary_cross_entropy_with_logits(output, y).backward()
    optimizer.step()
print(((output > 0) == y).float().mean().item())
"""
    assert [each.rule for each in mended(source).fixes] == ["wrong-loss-input"]
    result = mended(source, "output > 0", "output > 0.5")
    assert [each.rule for each in result.findings] == ["wrong-loss-input"] and not result.written


SMALL = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
X = torch.randn(48, 6)
Y = X[:, :3].argmax(1)
model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(3):
    model.train()
    for x, y in zip(X[:32].split(8), Y.split(8)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        print(F.cross_entropy(model(X[32:]), Y[32:]).item())
"""
EVALUATION = SMALL[SMALL.index("    with torch.no_grad") :]
UNREACHED = "def top(x):\n    p = model(x)\n    return p[0]\nif epoch > 5:\n    print(top(X))\n"
LAYERS = "nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 3))"
SOFTMAX = "nn.Linear(8, 3))", "nn.Linear(8, 3), nn.Softmax(dim=1))"


def with_module(*lines):
    """Edits that give SMALL a model with these lines as its `forward`."""
    module = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 6), nn.Linear(6, 3)
        self.softmax = nn.Softmax(dim=1)

    def forward(self, x):
"""
    return "model = " + LAYERS, module + "".join(f"        {x}\n" for x in lines) + "model = Net()"


def with_parent(*lines):
    """Edits that give SMALL a model with this `forward`, whose children end in a softmax."""
    module = """\
class Child(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(1)

class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Child(6, 3)
        self.other = Child(6, 3)
        self.after = nn.Linear(3, 3)

    def forward(self, x):
"""
    module += "".join(f"        {x}\n" for x in lines) + "model = Parent()"
    loss = (
        "first, second = model(x)\n        (F.cross_entropy(first, y) + F.cross_entropy(second, y))"
    )
    return "model = " + LAYERS, module, "F.cross_entropy(model(x), y)", loss, EVALUATION, ""


@pytest.mark.parametrize(
    "edits",
    [
        (*SOFTMAX, EVALUATION, EVALUATION + "        print(model(X[32:]).max(1).values.mean())\n"),
        (*SOFTMAX, EVALUATION, EVALUATION + UNREACHED),
        with_module("return self.softmax(self.head(x * self.softmax(self.body(x))))"),
        with_module("p = self.head(self.body(x)).softmax(1)", "self.last = p.detach()", "return p"),
        with_parent("p = self.net(x)", "return p, self.after(p)"),
        with_parent("return self.net(x), self.after(self.other(x))"),
    ],
    ids=[
        "printed",
        "in code that did not run",
        "the layer is a gate too",
        "kept",
        "by a parent",
        "by a parent, from a second instance",
    ],
)
def test_a_softmax_whose_output_has_another_use_is_left_to_the_user(mended, edits):
    result = mended(SMALL, *edits)
    (finding,) = (each for each in result.findings if each.rule == "wrong-loss-input")
    assert not result.written and len(finding.alternatives) == 1
    assert re.match(r"train.py:\d+ uses the probabilities too", finding.not_fixed)


def test_a_softmax_whose_output_is_only_ranked_is_removed(mended):
    accuracy = "        _, best = torch.max(model(X[32:]).data, 1)\n"
    accuracy += "        print((best == Y[32:]).sum(), model(X[32:]).topk(2)[1][0])\n"
    assert mended(SMALL, *SOFTMAX, EVALUATION, EVALUATION + accuracy).written


def test_a_softmax_stays_in_a_module_whose_calls_cannot_be_followed(mended):
    in_a_list = "self.net = Child(6, 3)", "self.nets = nn.ModuleList([Child(6, 3)])"
    edits = with_parent("p = self.nets[0](x)", "return p, self.after(p)")
    result = mended(SMALL, *edits, *in_a_list)
    assert not result.written and "may need the probabilities" in str(result)


def test_a_softmax_that_a_parent_only_hands_on_is_removed(mended):
    assert mended(SMALL, *with_parent("return self.net(x), self.after(x[:, :3])")).written


def test_a_detach_that_may_freeze_layers_on_purpose_is_left_to_the_user(mended):
    result = mended(SMALL, *with_module("return self.head(self.body(x).detach())"))
    (finding,) = result.findings
    assert not result.written and "may mean to freeze" in finding.not_fixed


def test_a_frozen_layer_stays_frozen_although_no_update_was_made_in_train_mode(mended):
    frozen = "nn.Linear(6, 8)", "nn.BatchNorm1d(6), nn.Linear(6, 8)"
    edits = "for epoch", "model[0].eval()\nfor epoch", "    model.train()\n", "    model.eval()\n"
    result = mended(SMALL, *frozen, *edits)
    assert not result.written and "switches on layers" in result.findings[0].not_fixed


def test_a_generator_gets_no_grad_as_a_decorator(mended):
    losses = "def losses():\n    for x, y in zip(X[32:].split(8), Y[32:].split(8)):\n"
    losses += "        yield F.cross_entropy(model(x), y).item()\n"
    result = mended(SMALL, "for epoch", losses + "for epoch", EVALUATION, "    print(*losses())\n")
    assert "+@torch.no_grad()\n def losses" in result.patch and result.clean


def test_comments_stay_with_the_statements_that_go_under_no_grad(mended, tmp_path):
    halves = """\
    first = F.cross_entropy(model(X[32:40]), Y[32:40])

    # The second half
    second = F.cross_entropy(model(X[40:]), Y[40:])
"""
    mended(SMALL, EVALUATION, halves + "    print(first.item(), second.item())\n")
    assert textwrap.indent(halves, "    ") in (tmp_path / "train.py").read_text()


def test_eval_mode_is_set_by_the_caller_of_a_function_that_serves_both_phases(mended, runner):
    source = SMALL[: SMALL.index("for epoch")]
    source += """\
def run(rows, is_training):
    losses = []
    for x, y in zip(X[rows].split(8), Y[rows].split(8)):
        with torch.set_grad_enabled(is_training):
            loss = F.cross_entropy(model(x), y)
        if is_training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses.append(loss.item())
    print(sum(losses) / len(losses))
for epoch in range(3):
    model.train()
    run(slice(32), True)
    model.eval()
    run(slice(32, 48), False)
"""
    result = mended(source, "    model.eval()\n", "")
    assert result.clean, str(result)
    assert trains_as_the_correct_script(runner)


def test_trials_that_share_a_model_do_not_get_one_optimizer(mended):
    start, end = SMALL.index("optimizer = "), SMALL.index("    model.eval()")
    trials = "for trial in range(3):\n" + textwrap.indent(SMALL[start:end], "    ")
    result = mended(SMALL[:start] + trials + SMALL[end:], "lr=0.1", "lr=0.1, momentum=0.9")
    assert not result.written and "may need a new model" in result.findings[0].not_fixed


@pytest.mark.parametrize(
    ("rows", "is_applied"), [("torch.arange(32) % 3 != epoch", False), ("torch.randperm(32)", True)]
)
@pytest.mark.parametrize(
    "batches",
    [
        "zip(X[:32][rows].split(8), Y[:32][rows].split(8))",
        "DataLoader(TensorDataset(X[:32][rows], Y[:32][rows]), 8)",
    ],
)
def test_an_optimizer_is_moved_out_of_epochs_but_not_out_of_folds(
    mended, batches, rows, is_applied
):
    result = mended(
        SMALL,
        *("import nn\n", "import nn\nfrom torch.utils.data import DataLoader, TensorDataset\n"),
        *("optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n", ""),
        *("model.train()", f"model.train()\n{BUILD}    rows = {rows}"),
        *("zip(X[:32].split(8), Y.split(8))", batches),
    )
    assert bool(result.written) == is_applied
    assert is_applied or "may need a new model" in result.findings[0].not_fixed


def test_a_softmax_does_not_follow_a_mask_onto_the_wrong_axis(mended):
    lengths = "(torch.arange(6) < torch.randint(2, 7, (8, 4, 1)))"
    result = mended(
        ATTENTION,
        *("torch.ones(6, 6).triu(1).bool()", "(tokens == 0)[:, :, None]"),
        *('float("-inf")', "-1e9"),
        *("scores.softmax(dim=-1) @ x", "(scores.softmax(dim=-1) @ x)[:, 0]"),
        *("torch.randint(11, (8, 4, 7))", f"torch.randint(1, 11, (8, 4, 6)) * {lengths}"),
        *("text[:, :-1]", "text"),
        *("logits.flatten(0, 1), text[:, 1:].flatten()", "logits, text[:, 1]"),
    )
    assert not result.written and "the mask's axis" in result.findings[0].not_fixed


def example(name):
    return (Path(__file__).parents[2] / "benchmarks" / "loop_mistakes" / name).read_text()


def test_a_line_that_broadcasts_on_several_call_paths_is_edited_once(mended):
    result = mended(example("regression_targets_broadcast/bad.py"))
    assert result.clean and result.patch.count(".squeeze(-1)") == 2


def test_a_method_steps_the_scheduler_that_another_method_built(mended, runner):
    source = example("solver_scheduler_never_stepped/good.py")
    assert mended(source, "            self.lr_scheduler.step()\n", "").clean
    assert trains_as_the_correct_script(runner)


def test_a_repair_that_crashes_costs_only_its_own_edits(mended, monkeypatch):
    def fail_to_propose(mistake):
        yield [][0]

    def fail_to_write(mistake):
        yield Candidate([Alter(mistake.path.file, mistake.path.statement, lambda old: 1 / 0)])

    crashing, no_clear = [fail_to_propose, fail_to_write], ("        optimizer.zero_grad()\n", "")
    monkeypatch.setitem(REPAIRS, "gradient-reused", [*crashing, *REPAIRS["gradient-reused"]])
    assert mended(SMALL, *no_clear).clean
    monkeypatch.setitem(REPAIRS, "gradient-reused", crashing)
    (finding,) = mended(SMALL, *no_clear).findings
    assert "failed with IndexError" in finding.not_fixed
    assert "failed with ZeroDivisionError" in finding.not_fixed


def test_an_effect_names_no_loss_where_the_script_has_none(mended):
    by_hand = "F.cross_entropy(model(x), y).backward()", "model(x).backward(torch.ones(8, 3) / 99)"
    result = mended(SMALL, *by_hand, EVALUATION, "", "        optimizer.zero_grad()\n", "")
    assert result.fixes[0].effect == "the run changes, and buglab sees no training loss to compare"


def test_a_patch_that_reaches_above_the_working_folder_applies_at_the_root(
    runner, write_script, tmp_path, monkeypatch
):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    script = write_script(SMALL.replace("        optimizer.zero_grad()\n", ""))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    result = check_target(script_target(script), RunOptions(), diff=True, runner=runner)
    subprocess.run(["git", "apply"], input=result.patch, text=True, cwd=tmp_path, check=True)
    assert "optimizer.zero_grad()" in script.read_text()
