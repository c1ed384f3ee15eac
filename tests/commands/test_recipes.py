"""The recipes of docs/diff.md, run as they are written there."""

import re
import shlex
from pathlib import Path

import pytest
from edits import replaced

import buglab

pytestmark = pytest.mark.slow

DOC = (Path(__file__).parents[2] / "docs" / "diff.md").read_text(encoding="utf-8")
SCRIPT = """\
import argparse
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--log-every", type=int, default=2)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
print(args)

torch.manual_seed(0)
x = torch.randn(256, 6)
y = (x[:, 0] > x[:, 1]).long()
model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if args.compile:
    model = torch.compile(model, backend="eager")
for index, rows in enumerate(torch.arange(256).split(args.batch_size), 1):
    with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
    (loss / args.accumulate).backward()
    if index % args.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
DOUBLING = "lambda graph, inputs: lambda *given: [2 * out for out in graph(*given)]"


@pytest.fixture
def recipe(cli, write_script):
    """Run the commands under a question's heading, on the script with some edits."""

    def run(question, *edits, between=lambda: None):
        write_script(replaced(SCRIPT, edits))
        block = re.search(rf"### {question}.*?```\n(.*?)```", DOC, re.DOTALL)[1]
        *first, last = (shlex.split(line)[1:] for line in re.findall("(?m)^buglab .*", block))
        assert all(cli(*words).code == 0 for words in first)
        between()
        return cli(*last)

    return run


def test_a_setting_changes_training_only_if_training_depends_on_it(recipe):
    assert recipe("Does this setting").code == 0
    done = recipe("Does this setting", ("lr=0.1", "lr=0.1 / args.log_every"))
    assert done.code == 1 and "differs from train.py --log-every 10" in done.out


def test_accumulation_is_the_large_batch_only_if_the_loss_is_divided(recipe):
    done = recipe("Is batch 8")
    assert done.code == 0, done.out + done.err
    assert recipe("Is batch 8", ("loss / args.accumulate", "loss")).code == 1


def test_bf16_is_fp32_up_to_rounding_unless_it_has_a_bug(recipe, cli):
    done = recipe("Is my bf16")
    assert done.code == 0, done.out + done.err
    assert cli("diff", "train.py", "--new-args=--bf16").code == 1
    assert recipe("Is my bf16", ("y[rows])", "y[rows], label_smoothing=0.2 * args.bf16)")).code == 1


def test_compiled_code_really_runs_only_when_asked(recipe, cli):
    done = recipe("Does `torch.compile`", ('"eager"', DOUBLING))
    assert done.code == 1 and "really compiled" in done.out
    done = cli("diff", "train.py", "--new-args=--compile")
    assert done.code == 0 and "ran eagerly" in done.out


def test_a_compiled_step_is_observed_with_its_dropout(loop):
    step = "def one_step():\n    optimizer.zero_grad()\n"
    call = "    optimizer.step()\nfor _ in range(6):\n    one_step()\n"
    edits = (
        ("for step in range(6):\n    optimizer.zero_grad()\n", step),
        ("    optimizer.step()\n", call),
    )
    loop(*edits, name="old.py")
    compiled = ("def one_step", "@torch.compile(backend='eager')\ndef one_step")
    loop(*edits, compiled, name="new.py")
    result = buglab.diff("old.py", "new.py", compile=True)
    assert result.same and result.steps == 6, str(result)
    assert not [note for note in result.notes if "could not observe" in note]


def test_a_library_upgrade_is_named_beside_what_it_changed(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries") / "site-packages"
    folder.mkdir()
    library = folder / "rates.py"
    library.write_text("__version__ = '1.0'\nDEFAULT = 0.1\n")
    done = recipe(
        "Did a library",
        ("import torch\n", f"import sys, torch\nsys.path.append({str(folder)!r})\nimport rates\n"),
        ("lr=0.1", "lr=rates.DEFAULT"),
        between=lambda: library.write_text("__version__ = '2.0'\nDEFAULT = 0.25\n"),
    )
    assert done.code == 1 and "versions have changed: rates from 1.0 to 2.0\n" in done.out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train.py", "one script with --against, --old-args, --new-args or"),
        ("train.py train.py --against HEAD", "but got train.py, train.py"),
        ("train.py --new-args=\\'", "No closing quotation"),
        ("train.py train.py --ignore print", "the nearest is printed"),
        ("old.trace train.py --old-args=x", "no arguments can be added"),
    ],
)
def test_a_badly_put_question_is_refused_before_anything_runs(cli, loop, jobs, words, said):
    loop()
    stored = Path(__file__).parents[1] / "trace" / "fixtures" / "format-1.trace"
    Path("old.trace").write_bytes(stored.read_bytes())
    done = cli("diff", *shlex.split(words))
    assert (done.code, jobs) == (2, []) and said in done.err
