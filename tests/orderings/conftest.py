import textwrap

import pytest

from buglab.analysis.run import Run
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.lab.plan import Request
from buglab.orderings.block import find_block
from buglab.orderings.study import judge_orders
from buglab.source.script import Script

PRELUDE = """\
import torch
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
mse, clip = nn.functional.mse_loss, nn.utils.clip_grad_norm_
"""
FIVE = """
for _ in range(4):
    x = x.to("cpu")
    opt.zero_grad()
    guess = net(x)
    loss = mse(guess, y)
    loss.backward()
    clip(net.parameters(), 0.05)  # </script><img src=x onerror="window.hacked=1">
    opt.step()
    print(f"loss {loss.item():.6f}")
with torch.no_grad():
    print(mse(net(x), y).item())
"""


def write_loop(folder, loop):
    """The loop starts on line 9."""
    path = folder / "train.py"
    prelude = PRELUDE.replace("opt =", "# opt =") if "with no optimizer" in loop else PRELUDE
    path.write_text(prelude + textwrap.dedent(loop).lstrip("\n"), encoding="utf-8")
    return path


@pytest.fixture
def script(tmp_path):
    return lambda loop: write_loop(tmp_path, loop)


@pytest.fixture
def block_of(runner):
    def find(path, *chosen):
        target = script_target(path)
        trace = runner.run(Job(target))
        assert trace.outcome.completed, trace.outcome.traceback
        return find_block(Script(target.project.root, Run(trace)), chosen)

    return find


@pytest.fixture
def study(runner, script):
    def run(loop, *chosen, **options):
        request = Request(script_target(script(loop)), seeds=1)
        (result,) = judge_orders(request, runner, chosen, **options).loops.values()
        return result

    return run


@pytest.fixture(scope="session")
def five(runner, tmp_path_factory):
    """Every order of five statements, with clipping that binds."""
    path = write_loop(tmp_path_factory.mktemp("five"), FIVE)
    return judge_orders(Request(script_target(path), seeds=1), runner)


@pytest.fixture
def command(runner, run_commands_on, tmp_path, monkeypatch, cli):
    """`buglab orderings` in an empty project. Gives the exit code and both streams."""
    monkeypatch.chdir(tmp_path)
    run_commands_on(runner)
    return lambda *words: cli("orderings", *words)
