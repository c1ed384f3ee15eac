import json
import re
import shlex

import pytest
from small_loop import LOOP, ZERO, edited, line_of

FEW = "zero-grad-missing,zero-grad-after-step,scheduler-before-step,unscale-missing"


def rows_of(out):
    return {row["mutant"]: row for row in json.loads(out)["results"] if row["device"] == "cpu"}


def test_a_users_script_gets_verdicts_and_is_left_untouched(cli, project):
    checkpoint = project.with_name("model.pt")
    checkpoint.write_bytes(b"precious")
    code, out, _ = cli("run", "train.py", "--only", FEW, "--out", "out", "--format", "json")
    rows = rows_of(out)
    assert code == 0
    assert {name: row["verdict"] for name, row in rows.items()} == {
        "zero-grad-missing": "silent",
        "scheduler-before-step": "warning",
        "unscale-missing": "skipped",
        "zero-grad-after-step": "equivalent",
    }
    silent = rows["zero-grad-missing"]
    assert (silent["file"], silent["line"]) == ("train.py", line_of(LOOP, ZERO))
    assert (silent["first_step"], silent["rules"]) == (2, ["gradient-reused"])
    assert rows["unscale-missing"]["reason"].startswith("not applicable: ")
    assert (project.read_text(), checkpoint.read_bytes()) == (LOOP, b"precious")
    written = {path.name for path in project.with_name("out").glob("[!.]*")}
    assert written == {"report.html", "results.json", "results.csv", "summary.md"}


@pytest.mark.slow
def test_a_rows_command_reproduces_it(cli, project):
    _, out, _ = cli("run", "train.py", "--only", FEW, "--seeds", 2, "--format", "json", "--", "a b")
    row = rows_of(out)["zero-grad-missing"]
    words = shlex.split(row["command"], comments=True)
    assert words[:4] == ["python", "-m", "buglab", "run"]
    _, out, _ = cli("run", "--format", "json", *words[4:])
    [again] = rows_of(out).values()
    assert (again["sentence"], again["effect"]) == (row["sentence"], row["effect"])
    assert again["effect"]["seeds"] == 2


def test_a_mutant_that_this_loop_cannot_show_is_dormant_with_the_observed_reason(cli, project):
    project.write_text(edited(("parameters(), 0.1", "parameters(), 100.0")))
    _, out, _ = cli(
        "run", "train.py", "--only", "clip-after-step", "--seeds", 1, "--format", "json"
    )
    row = rows_of(out)["clip-after-step"]
    assert row["verdict"] == "dormant" and "100" in row["reason"]


def test_without_a_validation_loss_looks_uses_the_training_loss_and_says_so(cli, project):
    project.write_text(edited(("F.cross_entropy(model(x[80:]), y[80:])", "model(x[80:]).mean()")))
    _, out, _ = cli("run", "train.py", "--only", "zero-grad-after-backward", "--format", "json")
    row = rows_of(out)["zero-grad-after-backward"]
    assert row["looks"] in ("worse", "broken") and "training loss" in row["sentence"]


def test_an_endless_script_is_capped(cli, project):
    project.write_text(edited(("range(4)", "range(10**9)")))
    words = "--only", "zero-grad-missing", "--steps", 7, "--seeds", 1, "--format", "json"
    _, out, _ = cli("run", "train.py", *words)
    assert rows_of(out)["zero-grad-missing"]["runs"][0]["measures"]["steps"] == 7


@pytest.mark.slow
def test_a_built_in_loop_lists_an_absent_gpu_as_skipped(cli, project, monkeypatch, runner):
    if runner.gpus().found:
        pytest.skip("this machine has a GPU")
    words = "--loop", "onecycle", "--only", "scheduler-per-epoch", "--seeds", 1
    _, out, _ = cli("run", *words, "--format", "json")
    cpu, cuda = json.loads(out)["results"]
    assert (cpu["verdict"], cuda["verdict"]) == ("silent", "skipped")
    assert cuda["runs"] == [] and cuda["reason"] == runner.gpus().why_none
    code, _, err = cli("run", *words, "--device", "cuda")
    assert code == 2 and runner.gpus().why_none in err


@pytest.mark.slow
def test_shards_add_up_to_the_whole_run_and_a_missing_one_is_named(cli, project):
    common = "run", "train.py", "--only", FEW, "--seeds", 1, "--format", "json"
    whole = rows_of(cli(*common)[1])
    parts = [rows_of(cli(*common, "--shard", f"{n}/2", "--out", f"part{n}")[1]) for n in (1, 2)]
    assert all(parts) and not parts[0].keys() & parts[1].keys()
    assert cli("report", "part1", "part2", "--out", "merged")[0] == 0
    merged = rows_of(project.with_name("merged").joinpath("results.json").read_text())
    assert {n: r["sentence"] for n, r in merged.items()} == {
        n: r["sentence"] for n, r in whole.items()
    }
    _, out, err = cli("report", "part1", "--out", "half")
    assert "2/2" in out + err


@pytest.mark.slow
def test_shards_of_other_arguments_or_other_source_make_no_whole(cli, project):
    common = "run", "train.py", "--only", "zero-grad-missing,clip-after-step", "--seeds", 1
    cli(*common, "--shard", "1/2", "--out", "first")
    cli(*common, "--shard", "2/2", "--out", "shorter", "--steps", 4)
    assert cli("report", "first", "shorter", "--out", "merged")[0] == 0
    summary = project.with_name("merged").joinpath("summary.md").read_text()
    assert re.search(r"Shard 2/2 of .*seeds 1\W+ is missing. Shard 1/2 of .*steps 4", summary)

    project.write_text(LOOP + "print('edited')\n")
    cli(*common, "--shard", "2/2", "--out", "edited")
    code, _, err = cli("report", "first", "edited", "--out", "merged")
    assert code == 2 and "1/2 and 2/2 ran different versions of train.py" in err


def test_a_failed_run_leaves_the_previous_report_whole(cli, project):
    cli("run", "train.py", "--only", "zero-grad-missing", "--seeds", 1, "--out", "out")
    before = {path: path.read_bytes() for path in project.with_name("out").glob("[!.]*")}
    project.write_text(LOOP + "raise ValueError('broken today')\n")
    code, _, err = cli("run", "train.py", "--out", "out")
    assert code == 3 and "ValueError: broken today" in err
    assert len(before) == 4 and {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--loop", "spirl"], "spiral"),
        (["--only", "zero-grad-mising"], "zero-grad-missing"),
        (["--precision", "fp61"], "fp16"),
        (["--device", "gpu"], "cuda"),
        (["--loop", "spiral", "--precision", "fp16"], "fp32 only"),
        (["train.py", "--loop", "amp"], "built-in loops"),
        (["--seeds", "0"], "--seeds"),
        (["--shard", "3/2"], "I/N"),
        (["--out", "train.py"], "it is a file"),
        (["--out", "train.py/below"], "cannot write"),
        (["--expect", "absent.csv"], "absent.csv"),
    ],
)
def test_bad_usage_is_refused_before_any_training(
    cli, project, runner, monkeypatch, words, message
):
    monkeypatch.setattr(runner, "submit", lambda job: pytest.fail("a job was started"))
    code, _, err = cli("run", *words)
    assert code == 2 and message in err and "Traceback" not in err
    assert not project.with_name("reports").exists()


@pytest.mark.slow
def test_a_leak_really_runs_out_of_memory_under_a_cap_that_its_reference_meets(cli, project):
    only = "--only", "no-grad-missing-retained", "--precision", "fp32", "--device", "cpu"
    _, out, _ = cli("run", "--loop", "amp", *only, "--seeds", 1, "--steps", 24, "--format", "json")
    row = rows_of(out)["no-grad-missing-retained"]
    assert row["cap_trial"]["reference_completed"] and row["cap_trial"]["mutant_ran_out"]
    leak = row["runs"][0]["measures"]["leak"]
    assert leak["per"] == "evaluation batch" and leak["slope"] > 10_000


@pytest.mark.slow
def test_a_classifier_of_points_gets_its_decision_boundary(cli, project):
    only = "--only", "zero-grad-after-backward", "--device", "cpu", "--seeds", 1, "--steps", 30
    results = json.loads(cli("run", "--loop", "spiral", *only, "--format", "json")[1])
    learning = results["experiments"][0]["references"][0]["boundary"]
    stuck = results["results"][0]["runs"][0]["boundary"]
    assert learning["steps"] == stuck["steps"] == [10, 20, 30]
    assert (len(set(learning["grids"])), len(set(stuck["grids"]))) == (3, 1)


@pytest.mark.slow
def test_a_script_that_no_longer_repeats_is_silent_and_its_row_does_repeat(cli, project):
    words = "run", "train.py", "--only", "seed-missing", "--seeds", 2, "--format", "json"
    first, second = (rows_of(cli(*words)[1])["seed-missing"] for _ in range(2))
    assert (first["verdict"], first["changes"][0]["cause"]) == ("silent", "repeatability")
    assert (first["looks"], first["sentence"]) == (second["looks"], second["sentence"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("open(os.path.abspath('best.pt'))", "No such file or directory: 'best.pt'"),
        ("raise ValueError", "ValueError"),
        ("raise NameError(os.path.abspath('best.pt'))", "(NameError: best.pt)"),
    ],
)
def test_a_rows_reason_names_the_error_and_no_folder(cli, project, failure, reason):
    project.write_text(
        f"import os, warnings\n{LOOP}if model.training:\n"
        f"    warnings.warn(os.path.abspath('stale.pt'))\n    {failure}\n"
    )
    words = "--only", "eval-mode-missing", "--seeds", 1, "--format", "json"
    row = rows_of(cli("run", "train.py", *words)[1])["eval-mode-missing"]
    assert row["reason"].endswith(reason)
    assert str(project.parent) not in json.dumps(row)
