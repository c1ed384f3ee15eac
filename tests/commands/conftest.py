import pytest
from edits import replaced

LOOP = """\
import torch
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    score = nn.functional.mse_loss(model(x), y).item()
print(f"score {score:.4f}")
"""


class CountingRunner:
    def __init__(self, runner):
        self.runner, self.jobs = runner, []

    def submit(self, job):
        self.jobs.append(job)
        return self.runner.submit(job)


@pytest.fixture(autouse=True)
def jobs(runner, run_commands_on, tmp_path, monkeypatch):
    """Work in an empty project, through the session's runner. Gives the jobs that were started."""
    counting = CountingRunner(runner)
    run_commands_on(counting)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    return counting.jobs


@pytest.fixture
def loop(write_script):
    """Write a correct loop, with each (old, new) edit applied to it."""

    def write(*edits, name="train.py", before="", after=""):
        return write_script(before + replaced(LOOP, edits) + after, name)

    return write


@pytest.fixture
def faulty(loop):
    """Write a loop that clips after the update, on line 13."""

    def write(*edits, comment="", **options):
        clip = f"    nn.utils.clip_grad_norm_(model.parameters(), 0.01){comment}\n"
        return loop(("model.eval()\n", f"{clip}model.eval()\n"), *edits, **options)

    return write
