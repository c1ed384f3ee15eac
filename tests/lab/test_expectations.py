import unicodedata
from pathlib import Path

import pytest

from buglab.errors import UsageError
from buglab.lab import expectations
from buglab.lab.expectations import Expected
from buglab.lab.plan import LOOPS
from buglab.lab.results import Experiment, Results, Row

TABLE = "loop,mutant,device,precision,verdict\nspirál,a,cpu,fp32,silent\nspirál,a,cuda,fp32,crash\n"
EXPECTED = {("spirál", "a", "cpu", "fp32"): "silent", ("spirál", "a", "cuda", "fp32"): "crash"}


def results_with(*rows):
    absent = Experiment("spirál", "cuda", "fp32", skipped="no CUDA device")
    return Results(experiments=[absent], results=[Row("spirál", *row) for row in rows])


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode(),
        unicodedata.normalize("NFD", TABLE).encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode("cp1252"),
        ("sep=;\n" + TABLE.replace(",", ";") + ";;;;\n").encode(),
        TABLE.replace(",", "\t").encode("utf-16"),
        ('"' + TABLE.replace(",", '","').replace("\n", '",""\n"')[:-1]).encode(),
        TABLE.replace("silent", " Silent ").replace("loop", "Loop").encode(),
    ],
)
def test_the_file_still_reads_after_a_spreadsheet_has_saved_it(tmp_path, saved):
    (tmp_path / "v.csv").write_bytes(saved)
    assert expectations.read(tmp_path / "v.csv").verdicts == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "columns"),
        (TABLE.partition("\n")[0], "no verdicts"),
        (TABLE.replace("silent", "silnt"), "v.csv:2: unknown verdict 'silnt'"),
        (TABLE.removesuffix(",crash\n"), "v.csv:3: the row has no verdict"),
        (TABLE.replace("cuda", "cpu"), "twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "v.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=message):
        expectations.read(tmp_path / "v.csv")


def test_rows_of_an_absent_device_are_not_checked():
    results = results_with(("a", "cpu", "fp32", "silent"), ("a", "cuda", "fp32", "skipped"))
    outcome = expectations.check(results, Expected(EXPECTED), is_partial=False)
    assert (outcome.checked, outcome.changed) == (1, [])
    assert outcome.not_checked == ["1 not checked: no CUDA device"]


def test_a_machine_without_the_device_keeps_its_rows_and_a_file_without_them_says_so():
    results = results_with(("a", "cpu", "fp32", "silent"), ("a", "cuda", "fp32", "skipped"))
    assert "cuda" not in expectations.to_csv(results)
    assert "a,cuda,fp32,crash" in expectations.to_csv(results, Expected(EXPECTED))
    results.experiments = []
    cpu_only = Expected({("spirál", "a", "cpu", "fp32"): "silent"})
    (line,) = expectations.check(results, cpu_only, is_partial=False).not_checked
    assert "has no rows for cuda" in line


def test_a_script_is_the_same_however_its_accent_is_spelt():
    row = Row(unicodedata.normalize("NFD", "spirál"), "a", "cpu", "fp32", "silent")
    outcome = expectations.check(Results(results=[row]), Expected(EXPECTED), is_partial=True)
    assert (outcome.checked, outcome.changed) == (1, [])


def test_a_row_that_appears_or_vanishes_is_a_change_unless_it_was_left_out():
    results = results_with(("b", "cpu", "fp32", "silent"))
    assert len(expectations.check(results, Expected(EXPECTED), is_partial=False).changed) == 2
    assert expectations.check(results, Expected(EXPECTED), is_partial=True).changed == [
        "b on spirál (cpu, fp32): expected no such row, got silent"
    ]


def test_a_changed_verdict_exits_1_and_names_the_row(cli, project):
    words = "run", "train.py", "--only", "zero-grad-missing", "--seeds", 1
    assert cli(*words, "--write-verdicts", "v.csv")[0] == 0
    assert cli(*words, "--expect", "v.csv", "--resume")[0] == 0
    table = project.with_name("v.csv")
    table.write_text(table.read_text().replace("silent", "crash"))
    code, out, _ = cli(*words, "--expect", "v.csv", "--resume")
    assert code == 1
    assert "zero-grad-missing on train.py (cpu, fp32): expected crash, got silent" in out


RELEASED = Path(__file__).with_name("fixtures") / "verdicts-unnumbered.csv"


def run_like_the_released_file(changes):
    """`changes` gives a mutant of the spiral loop another verdict, or None for no row."""
    verdicts = expectations.read(RELEASED).verdicts
    verdicts |= {("spiral", name, "cpu", "fp32"): verdict for name, verdict in changes.items()}
    return Results(results=[Row(*key, verdict) for key, verdict in verdicts.items() if verdict])


def test_a_released_file_does_not_check_what_it_could_not_know():
    results = run_like_the_released_file(
        {
            "new-mistake": "silent",
            "unscale-missing": "silent",  # it was skipped
            "clip-missing": None,
            "clip-missing@a": "crash",
            "clip-missing@b": "silent",
        }
    )
    results.results.append(Row("new-loop", "clip-missing", "cpu", "fp32", "silent"))
    outcome = expectations.check(results, expectations.read(RELEASED), is_partial=False)
    assert (outcome.changed, outcome.checked) == ([], len(results.results) - 4)
    assert [line[:13] for line in outcome.not_checked] == ["1 not checked", "3 not checked"]


@pytest.mark.parametrize(
    "changes",
    [
        {"clip-missing": "crash"},
        {"clip-missing": "skipped"},
        {"clip-missing": None},
        {"clip-missing": None, "clip-missing@a": "crash", "clip-missing@b": "dormant"},
    ],
)
def test_a_released_file_still_holds_a_run_to_what_it_knew(changes):
    results = run_like_the_released_file(changes)
    (change,) = expectations.check(results, expectations.read(RELEASED), is_partial=False).changed
    assert "expected silent" in change


def test_a_new_file_is_strict_until_a_mutant_or_a_loop_is_added(tmp_path, monkeypatch):
    path = tmp_path / "v.csv"
    path.write_text(expectations.to_csv(run_like_the_released_file({})))
    later = run_like_the_released_file({"clip-after-step@b": "silent", "unscale-missing": "silent"})
    assert len(expectations.check(later, expectations.read(path), is_partial=False).changed) == 2
    for names in ("CATALOGUE", "LOOPS"):
        with monkeypatch.context() as patch:
            patch.setattr(expectations, names, {**getattr(expectations, names), "new": None})
            assert not expectations.check(later, expectations.read(path), is_partial=False).changed


@pytest.mark.parametrize(("now", "changes"), [("silent", 0), ("crash", 1)])
def test_a_released_file_follows_the_site_that_is_left_when_dead_code_loses_its_own(now, changes):
    listed = {"clip-missing@unused": "skipped", "clip-missing@used": "silent"}
    file = {("train.py", name, "cpu", "fp32"): verdict for name, verdict in listed.items()}
    results = Results(results=[Row("train.py", "clip-missing", "cpu", "fp32", now)])
    outcome = expectations.check(results, Expected(file, is_current=False), is_partial=False)
    assert (outcome.checked, len(outcome.changed)) == (1, changes)


WITH_CATALOGUE = RELEASED.with_name("verdicts-with-catalogue.csv")  # all of release 0.1's


@pytest.mark.parametrize("released", [RELEASED, WITH_CATALOGUE], ids=lambda path: path.stem)
def test_the_default_run_passes_a_released_file(released):
    """CI holds the default run to the committed verdicts, so those stand for it here."""
    committed = expectations.read(Path(__file__).parents[2] / "mutants" / "verdicts.csv").verdicts
    left_out = {name: loop.left_to_all() for name, loop in LOOPS.items()}
    results = Results(
        experiments=[
            Experiment(loop, device, precision, left_out=left_out[loop])
            for loop, device, precision in {(key[0], *key[2:]) for key in committed}
        ],
        results=[
            Row(*key, verdict)
            for key, verdict in committed.items()
            if key[1].partition("@")[0] not in left_out[key[0]]
        ],
    )
    outcome = expectations.check(results, expectations.read(released), is_partial=False)
    assert outcome.changed == [] and outcome.checked > 20


def test_a_real_run_passes_the_file_of_the_last_release(cli, project):
    only = "--loop", "onecycle", "--only", "zero-grad-missing,loss-logged", "--device", "cpu"
    code, out, error = cli("run", *only, "--seeds", 1, "--expect", WITH_CATALOGUE)
    assert code == 0 and "2 checked, 0 changed" in out + error


@pytest.mark.parametrize(("verdict", "changes"), [("silent", 0), ("crash", 1)])
def test_the_false_warning_of_the_last_release_is_not_held_against_a_run(verdict, changes):
    results = Results(results=[Row("amp", "autocast-around-loop", "cpu", "bf16", verdict)])
    outcome = expectations.check(results, expectations.read(WITH_CATALOGUE), is_partial=True)
    assert len(outcome.changed) == outcome.checked == changes
    assert any("wrongly reported a warning" in line for line in outcome.not_checked) == (
        not changes
    )
