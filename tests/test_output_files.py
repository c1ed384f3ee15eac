"""buglab replaces or deletes only what buglab wrote."""

import lzma
from pathlib import Path

import pytest
from repositories import commit_all
from small_loop import LOOP

from buglab.cli import main
from buglab.output_files import Output, replace_outputs

TESTS = Path(__file__).parent
RUN = "run train.py --only zero-grad-missing --seeds 1 --steps 3"
ORDERINGS = "orderings train.py --statements backward,step --steps 3"
HAND_MADE = (
    "diff --git a/train.py b/train.py\n--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-a\n+b\n"
)


class NoTraining:
    def submit(self, job):
        pytest.fail("a job was started")


@pytest.fixture(autouse=True)
def project(write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script(LOOP)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("command", "name", "text"),
    [
        (f"{RUN} --out .", "results.csv", "loop,loss\n"),
        (f"{RUN} --out .", "results.json", '{"format":1,"loss":2}'),
        (f"{RUN} --out .", "summary.md", "# Results\n"),
        (f"{RUN} --out .", "report.html", "<!doctype html><title>buglab notes</title>"),
        (f"{RUN} --out .", ".jobs/manifest.json", "{}"),
        (f"{RUN} --out .", ".jobs", "a file"),
        (f"{RUN} --write-verdicts v.csv", "v.csv", "loop,mutant,device,precision,verdict,why\n"),
        (f"{ORDERINGS} --out .", "orderings.json", "[]"),
        (f"{ORDERINGS} --out .", "orderings.html", "<p>mine"),
        ("diff train.py train.py --out index.html", "index.html", "<p>mine"),
        ("record train.py --out profile.trace", "profile.trace", '{"traceEvents": []}'),
        ("mutants train.py --out p", "p/clip-missing.patch", HAND_MADE),
        ("mutants --loop spiral --out p", "p/spiral/clip-missing@main.patch", HAND_MADE),
    ],
)
def test_a_file_of_the_users_ends_the_command_before_any_training(
    command, name, text, write_script, run_commands_on, capsys
):
    run_commands_on(NoTraining())
    write_script(text, name)
    before = contents()
    assert main(command.split()) == 2
    assert Path(name).name in capsys.readouterr().err
    assert contents() == before


def test_each_command_replaces_its_own_files_and_leaves_those_beside_them(
    write_script, run_commands_on, runner
):
    run_commands_on(runner)
    commands = [
        f"{RUN} --out out --write-verdicts out/verdicts.csv",
        "report out",
        f"{ORDERINGS} --out out",
        "diff train.py train.py --steps 3 --out out/diff.html",
        "record train.py --steps 3 --out out/train.trace",
        "mutants train.py --steps 3 --out out",
    ]
    assert [main(command.split()) for command in commands] == [0] * len(commands)
    patch = Path("out/clip-missing.patch").read_text()
    copies = ["clip-missing_mine", "clip-missing (copy)", "clip-missing.v2", "clip-missing-2"]
    mine = [write_script(patch, f"out/{name}.patch") for name in copies]
    mine.append(write_script("echo", "out/.jobs/mine.sh"))
    stale = write_script(patch, "out/unscale-missing@main.patch")
    assert [main(command.split()) for command in commands] == [0] * len(commands)
    assert all(path.exists() for path in mine) and not stale.exists()
    assert [path.name for path in Path("out").glob("kept-*")] == [f"kept-1.{stale.name}"]

    names = [
        "report.html",
        "summary.md",
        "results.csv",
        "verdicts.csv",
        "orderings.html",
        "diff.html",
    ]
    edited = {name: Path("out", name).read_text() + "\n" for name in (*names, "clip-missing.patch")}
    for name, text in edited.items():
        Path("out", name).write_text(text)
    assert [main(command.split()) for command in commands] == [0] * len(commands)
    assert {name: Path("out", f"kept-1.{name}").read_text() for name in edited} == edited
    assert not list(Path("out").glob("kept-2.*"))


def test_an_edit_is_kept_each_time_unless_git_has_it(capsys):
    page = Path("page.html")
    for edit in ("first", "second", "committed"):
        page.write_text(edit)
        if edit == "committed":
            commit_all()
        replace_outputs({page: "new"})
        replace_outputs({page: "newer"})
    assert [path.read_text() for path in sorted(Path().glob("kept-*"))] == ["first", "second"]
    assert "kept as kept-2.page.html" in capsys.readouterr().err


@pytest.fixture
def released_results(tmp_path):
    packed = (TESTS / "report/fixtures/format-1.json.xz").read_bytes()
    (tmp_path / "results.json").write_bytes(lzma.decompress(packed))
    return tmp_path / "results.json"


def test_report_leaves_a_summary_of_the_users(released_results, write_script, capsys):
    write_script("# Mine", "summary.md")
    before = contents()
    assert main(["report", "."]) == 2 and "summary.md" in capsys.readouterr().err
    assert contents() == before


def test_the_files_of_the_first_release_are_recognised(released_results, write_script):
    assert Output.RESULTS.describes(released_results)
    baseline = TESTS / "trace/fixtures/format-1.trace"
    assert Output.BASELINE.describes(baseline)
    assert Output.BASELINE.describes(write_script(f"<<<<<<< HEAD\n{baseline.read_text()}", "m"))


def test_report_says_what_to_do_with_a_baseline(capsys):
    assert main(["report", str(TESTS / "trace/fixtures/format-1.trace")]) == 2
    assert "is a baseline" in (said := capsys.readouterr().err) and "buglab diff" in said
