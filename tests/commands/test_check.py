import dataclasses
import json

import pytest

from buglab.rules import RULES


def test_a_correct_loop_passes_and_says_how_much_was_seen(cli, loop):
    loop()
    done = cli("check", "train.py")
    assert done.code == 0
    assert "train.py: no findings in 6 updates and 1 evaluation" in done.out


def test_a_finding_shows_its_place_source_evidence_and_fix(cli, faulty):
    faulty()
    done = cli("check", "train.py")
    assert done.code == 1
    assert done.out.startswith("train.py:13: clip-after-step: ")
    assert "   13 | nn.utils.clip_grad_norm_(model.parameters(), 0.01)\n" in done.out
    assert "\n  seen: " in done.out and "\n  fix:  " in done.out


def test_files_are_named_from_the_working_directory(cli, faulty, tmp_path, monkeypatch):
    faulty(name="src/train.py")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir("docs")
    report = cli("check", "../src/train.py", "--format", "json").json
    assert report["steps"] == 6
    assert [(f["file"], f["line"]) for f in report["findings"]] == [("../src/train.py", 13)]


def test_a_notebook_finding_gives_the_cell_and_the_line_in_it(cli, faulty, tmp_path):
    setup, start, rest = faulty().read_text().partition("for step")
    cells = [{"cell_type": "code", "source": source} for source in (setup, start + rest)]
    (tmp_path / "train.ipynb").write_text(json.dumps({"cells": cells}))
    (finding,) = cli("check", "train.ipynb", "--format", "json").json["findings"]
    assert (finding["file"], finding["cell"], finding["line"]) == ("train.ipynb", 2, 6)


def test_a_module_gets_the_arguments_after_the_dashes(cli, loop):
    loop(("range(6)", "range(int(sys.argv[2]))"), name="pkg/train.py", before="import sys\n")
    assert cli("check", "-m", "pkg.train", "--format=json", "--", "--steps", "3").json["steps"] == 3


def test_an_endless_loop_stops_at_the_cap_and_says_so(cli, loop):
    loop(("for step in range(6):", "while True:"))
    done = cli("check", "train.py", "--steps", "4")
    assert done.code == 0
    assert "stopped at the cap of 4 updates" in done.out
    assert "not reached: no evaluation" in done.out


def test_a_loop_that_never_steps_gets_a_finding(cli, loop):
    loop(("optimizer.step()", "optimizer.step"))
    done = cli("check", "train.py", "--format", "json")
    assert (done.code, done.json["steps"]) == (1, 0)


@pytest.mark.parametrize(
    ("start", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")]
)
def test_crlf_a_bom_a_coding_line_and_accents_in_paths_work(cli, faulty, start, encoding):
    path = faulty(name="mes essais/entraîné.py", comment="  # é  # buglab: ignore[clip-after-step]")
    path.write_bytes((start + path.read_text("utf-8")).replace("\n", "\r\n").encode(encoding))
    done = cli("check", "mes essais/entraîné.py")
    assert done.code == 0
    assert "1 finding suppressed" in done.out


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def load():\n    1 / 0\nload()\n", "line 2, in load"),
        ("import sys\nprint('loss is NaN')\nsys.exit(4)\n", "exited with code 4"),
        ("import os\nprint('last words', flush=True)\nos._exit(9)\n", "last words"),
        ("print('usage: give --train')\n", "did no training"),
        ("import torch\ntorch.multiprocessing.spawn(print, nprocs=2)\n", "guard the call with"),
    ],
)
def test_a_script_that_fails_or_never_trains_cannot_be_judged(cli, write_script, source, said):
    write_script(source)
    done = cli("check", "train.py")
    assert (done.code, done.out) == (3, "")
    assert said in done.err
    assert "buglab/" not in done.err


def test_a_script_that_hangs_is_shown_where_it_waited(cli, write_script):
    write_script("import time\ntime.sleep(600)\n")
    done = cli("check", "train.py", "--timeout", "1.5")
    assert done.code == 3
    assert "ran for more than 1.5 s" in done.err and "train.py:2" in done.err


def test_a_rule_that_fails_neither_ends_the_command_nor_passes(cli, loop, faulty, monkeypatch):
    broken = dataclasses.replace(RULES["graph-kept"], detect=lambda run: 1 / 0)
    monkeypatch.setitem(RULES, broken.name, broken)
    loop()
    done = cli("check", "train.py")
    assert done.code == 3 and "graph-kept failed with ZeroDivisionError" in done.err
    assert "Traceback" not in done.err
    assert cli("check", "train.py", "--ignore", "graph-kept").code == 0

    faulty()
    done = cli("check", "train.py")
    assert done.code == 1 and "clip-after-step" in done.out and "graph-kept failed" in done.out
