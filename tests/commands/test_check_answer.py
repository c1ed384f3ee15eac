"""What `check` says beside its findings, and how severity, causes and time-outs shape it."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

import buglab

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
