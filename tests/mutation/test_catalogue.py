import pytest

from buglab.mutation.catalogue import CATALOGUE

TRAINING = """\
for x, y in loader:
    optimizer.zero_grad()
    criterion(model(x.to(next(model.parameters()).dtype)), y).backward()
    optimizer.step()
"""


@pytest.mark.parametrize("name", CATALOGUE)
def test_each_entry_turns_its_example_into_what_it_promises(subject, name):
    entry = CATALOGUE[name]
    rest = "" if "backward" in entry.before else TRAINING
    script = subject(entry.before + rest, nproc=2 if "init_process_group" in entry.before else 1)
    original = script.target.file.read_text()
    assert script.text(name) == original.replace(entry.before, entry.after) != original


def test_a_loop_that_cannot_show_a_mistake_says_why(subject):
    run = subject("""
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 50.0)
            optimizer.step()
            scheduler.step()
    """).run
    reasons = {name: entry.dormant(run) for name, entry in CATALOGUE.items()}
    largest = max(step.grad_norm for step in run.steps)
    assert reasons["clip-after-step"].endswith(f"norm is {largest:.3g}, the limit 50.0")
    assert reasons["scheduler-per-epoch"] == "the learning rate is the same on all 3 updates"
    assert "no dropout" in reasons["train-mode-missing"] == reasons["eval-mode-missing"]
    assert "disabled" in reasons["loss-not-scaled"]
    assert reasons["zero-grad-missing"] is reasons["inference-mode"] is None


def test_train_mode_is_dormant_while_nothing_has_left_it(subject):
    run = subject(TRAINING + "model.eval()\nmodel(x)\n").run
    assert "not put in eval mode" in CATALOGUE["train-mode-missing"].dormant(run)
    assert CATALOGUE["eval-mode-missing"].dormant(run) is None
