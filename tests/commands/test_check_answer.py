"""What `check` says beside its findings, and how severity, causes and time-outs shape it."""

import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest

import buglab
from buglab.commands.check import check_target
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.trace.experiments import Attempt, Experiment

pytestmark = pytest.mark.slow

NO_GUARD = ("with torch.no_grad():", "if True:")
NO_ZERO_GRAD = ("    optimizer.zero_grad()\n", "")
HANGS = ("    optimizer.step()\n", "    optimizer.step()\n    time.sleep(600 * (step == 5))\n")


def test_a_clean_run_says_what_it_did(cli, write_script):
    write_script("""
        import copy, torch
        from torch import nn

        model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 3), nn.Linear(3, 1))
        groups = [{"params": model[1].parameters()}, {"params": model[2].parameters(), "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups)
        for rate in (0.01, 0.04, 0.03, 0.02, 0.001):
            for group in optimizer.param_groups:
                group["lr"] = rate
            for _ in range(2):
                model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        model = copy.deepcopy(model)
        with torch.no_grad():
            print(sum(model(torch.randn(rows, 4)).sum().item() for rows in (8, 8, 5)))
    """)  # noqa: E501
    result = buglab.check("train.py")
    assert result.clean
    assert str(result).splitlines()[1:7] == [
        "  trained: 4 parameters (31 values)",
        "  frozen: 2 parameters (40 values, such as Sequential.0.weight)",
        "  decayed: 2 parameters (27 values), with 1 bias or scale among them",
        "  backward passes: 2 for each update",
        "  learning rate: 0.01 at first, 0.04 at update 2, 0.001 at last (AdamW)",
        "  rows evaluated: 21 in each evaluation",
    ]
    summary = cli("check", "train.py", "--format=json").json["summary"]
    assert summary["backward_passes"] == {"least": 2, "most": 2}


def test_a_warning_fails_unless_only_errors_are_to(cli, loop):
    loop(NO_GUARD)
    done = cli("check", "train.py", "--format=github")
    assert done.code == 1 and done.out.startswith("::warning file=train.py")
    done = cli("check", "train.py", "--fail-on=error", "--format=junit")
    suite = ElementTree.fromstring(done.out)
    assert (done.code, suite.get("failures")) == (0, "0")
    assert "graph-in-evaluation" in suite.find(".//testcase/system-out").text

    loop(NO_GUARD, NO_ZERO_GRAD)
    done = cli("check", "train.py", "--fail-on=error", "--format=json")
    assert done.code == 1
    assert [found["severity"] for found in done.json["findings"]] == ["error", "warning"]
    with pytest.raises(buglab.UsageError, match="fail_on"):
        buglab.check("train.py", fail_on="errors")


def test_a_run_that_times_out_reports_its_findings_and_never_passes(cli, loop):
    loop(HANGS, NO_ZERO_GRAD, before="import time\n")
    done = cli("check", "train.py", "--timeout=4")
    assert done.code == 1 and "gradient-reused" in done.out
    assert "ran for more than 4 s" in done.out

    loop(HANGS, before="import time\n")
    done = cli("check", "train.py", "--timeout=4")
    assert (done.code, done.out) == (3, "")
    assert "ran for more than 4 s" in done.err and "trained: 4 parameters" in done.err


def test_a_long_run_shows_its_updates(cli, loop, monkeypatch):
    monkeypatch.setattr("buglab.cli.output._SECONDS_BETWEEN_LINES", 0)
    loop(after="import time\ntime.sleep(1.5)\n")
    assert "running train.py ... 6 updates\n" in cli("check", "train.py").err


def test_the_page_shows_findings_and_curves_and_replaces_only_a_page(cli, faulty, jobs, open_page):
    source = faulty(comment="  # <b>bold</b>").read_text()
    assert cli("check", "train.py", "--out", "train.py").code == 2
    assert (Path("train.py").read_text(), jobs) == (source, [])

    assert cli("check", "train.py", "--out", "run.html").code == 1
    page = open_page(Path("run.html").resolve())
    assert "# <b>bold</b>" in page.inner_text("#findings")
    assert "0.1 throughout (SGD)" in page.inner_text("#overview")
    page.locator(".large .plot").scroll_into_view_if_needed()
    chart = page.wait_for_selector(".large .plot[data-drawn]")
    assert chart.evaluate("plot => plot.data[0].x") == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def answer_to(runner, write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def answer(source):
        source = "import sys, torch\nfrom torch import nn\n" + textwrap.dedent(source)
        return check_target(script_target(write_script(source)), RunOptions(), runner=runner)

    return answer


def test_a_sample_with_no_batch_dimension_is_one_row(answer_to):
    result = answer_to("""
        model = torch.jit.script(nn.Linear(5, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(70):
            optimizer.zero_grad()
            model(torch.randn(8, 5)).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            print(sum(model(row).item() for row in torch.randn(3, 5)))
    """)
    assert "rows evaluated: 3 in each evaluation" in str(result)
    assert "inside TorchScript are not seen" in str(result)
    # The evaluation comes too late for its experiments, but those on ranks could never apply.
    assert "ended before the first evaluation" in str(result)
    assert "rank" not in str(result) and "distributed" not in str(result)


@pytest.mark.parametrize("penalty", [0, 3])
def test_the_loss_line_begins_with_the_whole_loss(answer_to, penalty):
    result = answer_to(f"""
        model, x = nn.Linear(5, 1), torch.randn(16, 5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            error = nn.functional.mse_loss(model(x), x[:, :2].sum(1, keepdim=True))
            (error + {penalty} * model.weight.abs().sum()).backward()
            optimizer.step()
    """)
    assert f"loss: {result.updates.loss[0]:.3g} at first" in str(result)
    assert ("mse_loss alone" in str(result)) == bool(penalty)


def test_models_that_take_turns_are_told_apart(answer_to):
    result = answer_to("""
        models = nn.ModuleDict({"critic": nn.Linear(5, 1), "actor": nn.Linear(5, 1)})
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in models.values()]
        for _ in range(4):
            for model, optimizer, scale in zip(models.values(), optimizers, (1, -1)):
                optimizer.zero_grad()
                (scale * model(torch.randn(8, 5)).sigmoid().mean()).backward()
                optimizer.step()
    """)
    assert result.summary.loss.last > 0 and "critic" in result.summary.loss.trains
    assert "(SGD, which updates ModuleDict.actor.weight)" in str(result)


def test_a_progress_bar_does_not_hide_a_later_printed_mean(answer_to):
    result = answer_to(r"""
        model, batches = nn.Linear(5, 1), torch.randn(5, 8, 5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(3):
            total = 0.0
            for done, x in enumerate(batches, 1):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                optimizer.step()
                total += loss.item()
                sys.stdout.write(f"loss {total / done:.4f}" + ("\r" if done < 5 else "\n"))
    """)
    assert result.clean and Attempt(Experiment.SHARES) in result.summary.experiments


TRAINED = """
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(96, 4)
for epoch in range(3):
    for batch in x[:64].split(16):
        optimizer.zero_grad()
        F.mse_loss(model(batch), batch).backward()
        optimizer.step()
    with torch.no_grad():
        {}
"""
VALIDATES = "print(sum((model(b) - b).abs().sum() for b in x[64:].split(8)))"
GENERATES = "s = x[:2]; [s := model(s).tanh() for _ in range(10)]; print(s)"
ACTS = "s = 0; [s := model(torch.randn(1, 4) + s).argmax().item() for _ in range(10)]"


@pytest.mark.parametrize(
    ("passes", "evaluations", "rows"), [(GENERATES, 0, "none"), (f"{VALIDATES}; {ACTS}", 3, "32")]
)
def test_sampling_and_rollouts_are_no_evaluations(answer_to, passes, evaluations, rows):
    result = answer_to(TRAINED.format(passes))
    assert result.evaluations == evaluations
    assert f"rows evaluated: {rows} " in str(result) and "not counting 30 calls" in str(result)


def test_evaluations_count_although_no_update_is_made(answer_to):
    result = answer_to(
        TRAINED.format("model(x[64:]); print(epoch)").replace("optimizer.step()", "pass")
    )
    assert "in 0 updates and 3 evaluations" in str(result) and "no evaluation" not in str(result)


def test_an_experiment_with_nothing_to_test_is_not_listed(answer_to):
    ran = {
        e.experiment
        for e in answer_to(TRAINED.format("pass")).summary.experiments
        if not e.obstacle
    }
    assert Experiment.GRADIENT in ran
    assert not ran & {Experiment.PRECISION, Experiment.SHARED_DRAWS, Experiment.OUTPUT_RANGE}


def test_a_correct_accuracy_at_chance_is_no_finding(answer_to):
    """In the first batch, the least likely class is right as often as the likeliest."""
    result = answer_to("""
        torch.manual_seed(0)
        model, x = nn.Linear(4, 3), torch.randn(40, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            optimizer.zero_grad()
            model(x[:24]).square().mean().backward()
            optimizer.step()
        scores = nn.functional.linear(x[24:], model.weight, model.bias)
        y = torch.cat([scores[:4].argmin(1), scores[4:].argmax(1)])
        with torch.no_grad():
            guesses = torch.cat([model(rows).argmax(1) for rows in x[24:].split(8)])
        print(f"accuracy {(guesses == y).float().mean():.3f}")
    """)
    assert result.findings == () and Attempt(Experiment.METRICS) in result.summary.experiments
