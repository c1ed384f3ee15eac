"""`--short` reaches a long run's evaluation and save, and is never taken for a mistake."""

import pytest
from edits import replaced

import buglab
from buglab.trace.events import Checkpoint, Update

pytestmark = pytest.mark.slow

BY_STEPS = """\
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held_out = torch.randn(16, 4)
for step in range(1, 600_000):
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()
    if step % 5000 == 0:
        model.eval()
        with torch.no_grad():
            print(nn.functional.mse_loss(model(held_out), held_out[:, :1]).item())
        model.train()
        if step % 20_000 == 0:
            torch.save(model.state_dict(), "last.pt")
"""
BY_EPOCHS = """\
import torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)
ACCUMULATE, EPOCHS = 1, 3
data, held_out = torch.randn(8000, 4), torch.randn(400, 4)
loader = DataLoader(data, 8 // ACCUMULATE or 1, shuffle=False)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
length = EPOCHS * len(loader) // ACCUMULATE
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
@torch.no_grad()
def score(rows):
    model.eval()
    outputs = torch.cat([model(x) for x in DataLoader(rows, 8)])
    model.train()
    return outputs.square().mean().item()
for epoch in range(EPOCHS):
    total = 0.0
    for i, x in enumerate(loader):
        loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
        (loss / ACCUMULATE).backward()
        total += loss.item() * len(x)
        if (i + 1) % ACCUMULATE == 0:
            optimizer.step(), optimizer.zero_grad(), schedule.step()
    assert i + 1 == len(loader)
    print(f"{total / len(loader.dataset):.8f} {score(held_out):.6f}")
    torch.save(model.state_dict(), "last.pt")
"""


@pytest.fixture
def edited(write_script):
    def write(source, *edits, name="train.py"):
        return write_script(replaced(source, edits), name)

    return write


def test_a_mistake_after_the_first_evaluation_is_reached(edited):
    old, new = edited(BY_STEPS), edited(BY_STEPS, ("model.train()", "pass"), name="new.py")
    unshortened = buglab.check(new, steps=60)
    assert unshortened.clean and "--short" in unshortened.not_reached[0]
    right = buglab.check(old, short=True)
    assert right.clean and (right.steps, right.not_reached) == (300, ())
    assert "5,000 to 50 at train.py:12; 20,000 to 50 at train.py:17" in str(right)
    found = buglab.check(new, short=True, steps=120).findings
    assert [finding.rule for finding in found] == ["training-in-eval-mode"]
    assert not buglab.diff(old, new, short=True, steps=60).same


@pytest.mark.parametrize(
    ("test", "steps"),
    [
        ("step % 5000 == 4999", [49, 99]),
        ("not step % 1e4", [50, 100]),
        ("(8 * step) % 80_000 == 0", [50, 100]),
        ("step % 60 == 0", [60]),  # it comes round by itself
        ("len(x) % 5000 == 0 or (step * step) % 2500 == 1", [1]),  # neither counts steps
        ("any(row % 5000 == 50 for row in (step, 0))", [50]),
        ("'%d' % step == '7'", [7]),
    ],
)
def test_only_long_intervals_of_a_counter_are_scaled(trace_of, test, steps):
    source = BY_STEPS.replace("step % 5000 == 0", test).replace("step % 20_000 == 0", "True")
    trace = trace_of(source, short=True, max_steps=110)
    assert [save.step for save in trace.of(Checkpoint)] == steps


@pytest.mark.parametrize("accumulate", [1, 5, 32])
def test_a_cut_pass_ends_with_an_update_and_raises_no_alarm(edited, accumulate):
    result = buglab.check(edited(BY_EPOCHS, ("= 1, 3", f"= {accumulate}, 3")), short=True)
    assert (result.findings, result.steps) == ((), 36) and result.evaluations
    assert f"cut each pass over a loader to {12 * accumulate} batches" in str(result)


@pytest.mark.parametrize(
    "edits",
    [
        [("score(held_out)", "score(data)")],
        [("EPOCHS * len(loader) // ACCUMULATE", "EPOCHS * len(data) // 8")],
        [
            ("EPOCHS * len(loader) // ACCUMULATE", "EPOCHS"),  # right for the whole run
            (", schedule.step()", "\n        if i % 1000 == 999: schedule.step()"),
        ],
    ],
    ids=["scores the training set", "sized by the dataset", "stepped at an interval"],
)
def test_no_rule_takes_the_cut_for_a_mistake(edited, edits):
    assert buglab.check(edited(BY_EPOCHS, *edits), short=True).findings == ()


def test_an_interval_of_the_batch_index_falls_inside_the_cut_pass(trace_of):
    saving = "        if i % 500 == 499: torch.save(i, 'i.pt')\n    assert i"
    trace = trace_of(BY_EPOCHS.replace("    assert i", saving), short=True, max_steps=11)
    assert [save.step for save in trace.of(Checkpoint)] == [6]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [("", [8] * 11 + [3]), ("drop_last=True", [8] * 12), ("num_workers=2", [8] * 11 + [3])],
)
def test_a_cut_pass_ends_in_a_short_batch_if_the_whole_one_does(trace_of, options, sizes):
    source = f"""
        import torch, warnings
        warnings.simplefilter("ignore")
        loader = torch.utils.data.DataLoader(torch.ones(803), 8, {options})
        print(len(loader), [len(batch) for batch in loader])
    """
    assert trace_of(source, short=True).output == f"12 {sizes}\n"


def test_a_function_that_is_sent_to_another_interpreter_still_runs(trace_of):
    source = """
        import cloudpickle, subprocess, sys
        sent = cloudpickle.dumps(lambda: print(5001 % 5000 == 1))
        code = "import pickle, sys; pickle.load(sys.stdin.buffer)()"
        subprocess.run([sys.executable, "-c", code], input=sent)
    """
    assert trace_of(source, short=True).output == "True\n"


def test_resuming_stops_at_the_end_of_a_cut_pass(edited):
    resumable = """\
start = 0
if os.path.exists("last.pt"):
    start, *states = torch.load("last.pt")
    for part, state in zip((model, optimizer, schedule), states): part.load_state_dict(state)
for epoch in range(start, EPOCHS):"""
    states = "[epoch + 1, *(part.state_dict() for part in (model, optimizer, schedule))]"
    edits = [
        ("import torch\n", "import os, torch\n"),
        ("for epoch in range(EPOCHS):", resumable),
        ("save(model.state_dict()", f"save({states}"),
    ]
    assert buglab.check(edited(BY_EPOCHS, *edits), short=True, resume_args=[]).clean
    forgetful = edited(BY_EPOCHS, *edits, ("schedule), states", "), states"))
    assert not buglab.check(forgetful, short=True, resume_args=[]).clean


def test_the_intervals_of_a_trainer_are_scaled_on_its_path_for_a_gpu(trace_of):
    source = """
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (4000, 4))]
        sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        arguments = TrainingArguments(
            "out", num_train_epochs=1, gradient_accumulation_steps=2, eval_strategy="steps",
            eval_steps=500, fp16=True, gradient_checkpointing=True, report_to=[],
        )
        model = LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes))
        (trainer := Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)).train()
        assert [log["step"] for log in trainer.state.log_history if "eval_loss" in log] == [6, 12]
    """
    trace = trace_of(source, short=True, as_gpu=True, device="cpu")
    assert trace.outcome.status == "finished", trace.outcome.traceback
    assert all(update.scale for update in trace.of(Update))
    assert {each.place for each in trace.intervals} == {"transformers.trainer_callback"}


def test_a_loader_that_the_script_needs_whole_is_left_whole(edited):
    aligned = ("outputs.square()", "(outputs - rows[:, :1]).square()")
    result = buglab.check(edited(BY_EPOCHS, aligned), short=True)
    assert result.clean and result.steps == 36 and "left loaders whole" in str(result)
    with pytest.raises(buglab.CannotJudge, match="NameError"):
        buglab.check(edited(BY_EPOCHS, ("outputs.square()", "output.square()")), short=True)


def test_an_iterator_that_is_never_renewed_does_not_run_out(edited):
    stream = "rows = iter(torch.utils.data.DataLoader(torch.randn(9999, 4), 8))\nfor step"
    script = edited(BY_STEPS, ("for step", stream), ("x = torch.randn(8, 4)", "x = next(rows)"))
    assert buglab.check(script, short=True, steps=60).evaluations == 1


@pytest.mark.parametrize(
    ("source", "edit", "why"),
    [
        (BY_STEPS, ("% 5000", "% 4000"), "interval has changed from 5,000 to 4,000"),
        (BY_EPOCHS, ("DataLoader(rows, 8)", "DataLoader(rows[:200], 8)"), "differ in length"),
        (BY_STEPS, ("step % 5000 == 0", "divmod(step, 5000)[1] == 0"), "in one of them alone"),
        (BY_EPOCHS, ("DataLoader(rows, 8)", "DataLoader(rows, 16)"), "another share"),
    ],
)
def test_diff_gives_no_verdict_that_rests_on_the_shortening(edited, source, edit, why):
    with pytest.raises(buglab.CannotJudge, match=why):
        buglab.diff(edited(source), edited(source, edit, name="new.py"), short=True, steps=60)


def test_a_baseline_remembers_the_flag(edited, tmp_path):
    script, short, whole = edited(BY_EPOCHS), tmp_path / "a.trace", tmp_path / "b.trace"
    assert buglab.record(script, short, short=True).steps == 36
    assert buglab.diff(short, script).same
    buglab.record(script, whole, steps=5)
    with pytest.raises(buglab.UsageError, match="recorded without --short"):
        buglab.diff(whole, script, short=True)
