"""`check --resume-args`, on real processes."""

import shutil
from pathlib import Path

import pytest

from buglab import loops
from buglab.cli import main
from buglab.commands.check import check_target
from buglab.commands.targets import resolve
from buglab.errors import CannotJudge, UsageError
from buglab.experiment.options import RunOptions

pytestmark = pytest.mark.slow

SCRIPT = """
import copy, os, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(64, 4)
y = x.sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
ema = copy.deepcopy(model).eval()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
first = 0
if os.path.exists("runs/latest"):
    saved = torch.load("runs/latest/state.pt")
    model.load_state_dict(saved["model"])
    ema.load_state_dict(saved["ema"])
    optimizer.load_state_dict(saved["optimizer"])
    schedule.load_state_dict(saved["schedule"])
    scaler.load_state_dict(saved["scaler"])
    torch.set_rng_state(saved["rng"])
    first = saved["step"]
for step in range(first, 12):
    rows = slice(4 * step, 4 * step + 4)
    optimizer.zero_grad()
    scaler.scale(nn.functional.mse_loss(model(x[rows]), y[rows])).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    with torch.no_grad():
        for mine, theirs in zip(ema.parameters(), model.parameters()):
            mine.lerp_(theirs, 0.1)
    if step % 3 == 2:
        with torch.no_grad():
            print(nn.functional.mse_loss(ema(x[48:]), y[48:]).item())
        parts = dict(model=model, ema=ema, optimizer=optimizer, schedule=schedule, scaler=scaler)
        state = {name: part.state_dict() for name, part in parts.items()}
        os.makedirs(f"runs/{step}", exist_ok=True)
        torch.save(state | {"step": step + 1, "rng": torch.get_rng_state()}, "runs/new.pt")
        os.replace("runs/new.pt", f"runs/{step}/state.pt")
        os.symlink(str(step), "runs/new")
        os.replace("runs/new", "runs/latest")
"""


@pytest.fixture
def check(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, resume_args=(), **options):
        target = resolve(write_script(source))
        options = RunOptions(threads=1, **options)
        return check_target(target, options, resume_args=resume_args, runner=runner)

    return run


@pytest.mark.parametrize("level", ["overlay", "landlock", "python"])
def test_a_correct_resume_is_quiet_and_changes_no_file(check, tmp_path, monkeypatch, level):
    monkeypatch.setenv("BUGLAB_ISOLATION", level)
    (tmp_path / "runs/5").mkdir(parents=True)
    (tmp_path / "runs/5/state.pt").write_text("mine")
    result = check(SCRIPT)
    assert result.findings == ()
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert files == ["runs", "runs/5", "runs/5/state.pt", "train.py"]
    assert (tmp_path / "runs/5/state.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "lost"),
    [
        ('optimizer.load_state_dict(saved["optimizer"])', "the optimizer's state"),
        ('schedule.load_state_dict(saved["schedule"])', "the learning-rate schedule"),
        ('scaler.load_state_dict(saved["scaler"])', "the scaler's loss scale"),
        ('torch.set_rng_state(saved["rng"])', "the state of torch's random generator"),
        ('first = saved["step"]', "the position in the data"),
        (
            'ema.load_state_dict(saved["ema"])',
            "a buffer or a copy of the model that evaluation uses",
        ),
    ],
)
def test_the_lost_state_is_named_at_the_load(check, line, lost):
    (finding,) = check(SCRIPT.replace(line, "pass")).findings
    assert finding.rule == "resume-loses-state"
    assert finding.seen.endswith(f"lost: {lost}")
    assert "saved after update 6" in finding.seen
    assert ".load_state_dict" in SCRIPT.splitlines()[finding.location.line]


@pytest.mark.parametrize(
    ("line", "added", "lost"),
    [
        ('first = saved["step"]', "model[2].bias.data += 1", "7 on; lost: the weights"),
        (
            "rows = slice(4 * step, 4 * step + 4)",
            "import random; rows = random.sample(range(48), 4)",
            "7 on; lost: the position in the data, or a generator",
        ),
        (
            "schedule.step()",
            "model[2].bias.data += step == first + 8",
            "10 on; lost: something that the loss or the update depends on",
        ),
        (
            "schedule.step()",
            "step == first + 1 and torch.save(x, 'best.pt')",
            "8 on; lost: what decides when to save",
        ),
    ],
)
def test_other_lost_state_is_named_with_its_first_update(check, line, added, lost):
    (finding,) = check(SCRIPT.replace(line, f"{line}; {added}")).findings
    assert f"it differs from update {lost}" in finding.seen


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("torch.manual_seed(0)", "torch.seed()", "does not repeat"),
        ("step % 3 == 2", "step == 11", "no checkpoint was saved"),
        ('os.path.exists("runs/latest")', "False", "did not load"),
        ('saved["step"]', 'saved["epoch"]', "KeyError"),
    ],
)
def test_what_was_not_examined_does_not_pass(check, old, new, reason):
    with pytest.raises(CannotJudge, match=f"(?s)unexamined.*{reason}"):
        check(SCRIPT.replace(old, new))


def test_a_capped_run_is_compared_up_to_its_cap(check):
    assert check(SCRIPT, steps=8).findings == ()


def test_one_string_is_refused_as_arguments(check):
    with pytest.raises(UsageError, match="resume_args"):
        check(SCRIPT, "--resume")


def test_the_transformer_resumes_exactly(runner, run_commands_on, tmp_path, monkeypatch, capsys):
    run_commands_on(runner)
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(loops.__file__).with_name("transformer.py"), tmp_path)
    assert main(["check", "transformer.py", "--threads=1", "--resume-args=--resume"]) == 0
    assert "stopping and resuming" in capsys.readouterr().out
