"""What `make cuda` does around its parts. Nothing here meets a GPU."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from buglab.lab import expectations

ROOT = Path(__file__).parents[1]
HEADER = "loop,mutant,device,precision,verdict,catalogue\n"


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.cuda")


def test_with_no_gpu_it_exits_2_and_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = [sys.executable, "-m", "benchmarks.cuda"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "CUDA_VISIBLE_DEVICES hides every GPU" in done.stderr


@pytest.mark.parametrize("whole", [True, False])
def test_a_part_replaces_its_own_verdicts_alone(command, tmp_path, whole):
    others = "amp,a,cpu,fp16,silent,id\namp,a,cuda,bf16,silent,id\n"
    not_run, new = "amp,b,cuda,fp16,silent,id\n", "amp,a,cuda,fp16,crash,id\n"
    (path := tmp_path / "v.csv").write_text(f"{HEADER}{others}amp,a,cuda,fp16,silent,id\n{not_run}")
    command._store_verdicts(path, HEADER + new, whole=whole)
    assert path.read_text() == HEADER + others + not_run * (not whole) + new


def test_a_part_replaces_its_own_section_alone(command, tmp_path):
    place = SimpleNamespace(title="Title", summary=tmp_path / "summary.md")
    for part, text in (("probe", "slow"), ("tests", "one\n\ntwo"), ("probe", "fast")):
        command._store_section(place, part, text)
    summary = place.summary.read_text()
    assert "## tests\n\none\n\ntwo\n\n## fp32\n\nNot run.\n" in summary
    assert summary.endswith("## probe\n\nfast\n")


@pytest.mark.slow
def test_a_part_that_is_cut_short_keeps_its_verdicts_and_resumes(
    command, tmp_path, monkeypatch, capsys, runner, run_commands_on
):
    run_commands_on(runner)
    files = tmp_path, tmp_path / "summary.md", tmp_path / "v.csv"
    place = command.Place("cpu", "Title", "the CPU", "", (1, 1), *files)
    only = ["zero-grad-after-step", "inference-mode"]
    options = SimpleNamespace(loop=["onecycle"], only=only, jobs=None, resume=False)
    store_section = command._store_section

    def interrupt(*args):
        store_section(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "_store_section", interrupt)
        command.run_lab(place, "fp32", options)
    assert list(expectations.read(place.verdicts).verdicts.values()) == ["equivalent"]
    assert "**Not finished.**" in place.summary.read_text()

    options.resume = True
    assert "2 trials" in command.run_lab(place, "fp32", options).text
    assert list(expectations.read(place.verdicts).verdicts.values()) == ["equivalent"] * 2
    assert re.search(r"resumed: [78] of 8 jobs were done", capsys.readouterr().err)
