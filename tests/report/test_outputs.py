import csv
import io
import os
import re
import signal
from pathlib import Path

import pytest
from rich.console import Console

from buglab.errors import UsageError
from buglab.lab.results import Results
from buglab.report import outputs
from buglab.report.markdown import summary_markdown
from buglab.report.outputs import as_csv
from buglab.report.terminal import print_table
from buglab.report.wording import Tally

FILES = ["report.html", "results.csv", "results.json", "summary.md"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def printed(results, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_table(results, console)
    return console.file.getvalue()


def test_even_an_empty_run_leaves_four_files(tmp_path):
    page = outputs.write_outputs(Results(), tmp_path / "new")
    assert sorted(contents(page.parent)) == FILES
    assert "No mistake was run." in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failure_while_writing_leaves_the_previous_report(tmp_path, monkeypatch, error):
    outputs.write_outputs(Results(), tmp_path)
    before, write = contents(tmp_path), Path.write_bytes

    def fail_on_the_page(path, data):
        write(path, data[:100])
        if data.lstrip().startswith(b"<!doctype"):
            raise error

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_page)
    with pytest.raises((KeyboardInterrupt, UsageError)):
        outputs.write_outputs(Results(command="another"), tmp_path)
    assert contents(tmp_path) == before


def test_ctrl_c_between_two_renames_waits_for_the_rest(tmp_path, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *p: (replace(*p), signal.raise_signal(signal.SIGINT)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            outputs.write_outputs(Results(), tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(contents(tmp_path)) == FILES


def test_mistakes_are_counted_once_and_controls_never(results_of):
    results = results_of(
        "zero-grad-missing", "zero-grad-after-backward", "scheduler-before-step", "inference-mode"
    )
    control = next(row for row in results.results if row.group == "control")
    control.verdict, control.looks = "silent", "normal"
    tally = Tally(results)
    assert (tally.mistakes, tally.silent, tally.hidden, tally.trials) == (3, 2, 1, 15)
    assert tally.of_controls.endswith(", inference-mode changed the run.")


def test_the_csv_has_every_row_and_no_formula(own_results, hostile):
    results = own_results(hostile)
    lines = list(csv.DictReader(io.StringIO(as_csv(results))))
    assert [line["verdict"] for line in lines] == [row.verdict for row in results.results]
    assert all(line["loop"].startswith("'=</script>") for line in lines)
    assert {line["steps"] for line in lines} == {"144"}


def test_the_summary_keeps_text_as_text_and_leaves_out_paths(own_results, hostile):
    results = own_results(hostile)
    results.environment["python"] = "3.11 at /home/ada/venv/bin/python"
    summary = summary_markdown(results)
    assert "3.11 at python" in summary
    assert "<img" not in summary.replace("\\<", "") and "\x1b" not in summary
    table = [line.replace("\\|", "") for line in summary.splitlines() if line.startswith("|")]
    assert {line.count("|") for line in table} == {4}


@pytest.mark.parametrize("width", [60, 80, 140])
def test_the_terminal_table_fits_and_cuts_no_verdict_short(results_of, width):
    results = results_of("zero-grad-after-backward", "convert-after-optimizer-overwrite")
    table, _, rest = printed(results, width).partition("2 of 2 mistakes were silent")
    assert "…" not in table and max(map(len, table.splitlines())) <= width
    assert table.count("crash") == 2
    assert "cuda skipped: no CUDA device" in rest


def test_the_terminal_names_each_further_mistake_once_under_its_verdict(results_of):
    results = results_of()
    for row in results.results:
        row.group = "further" if row.group == "core" else row.group
    listing = next(part for part in printed(results).split("\n\n") if "silent better" in part)
    mistakes = {row.mutant for row in results.results if row.runs and row.group != "control"}
    words = listing.replace(",", " ").split()
    assert sorted(word for word in words if "-" in word) == sorted(mistakes)
    hidden = re.findall(r"silent (?:better|normal) +(\d+)", listing)
    assert sum(map(int, hidden)) == Tally(results).hidden


def test_the_terminal_leaves_out_what_was_not_applicable_anywhere(results_of):
    text = printed(results_of("unscale-missing", "clip-after-step", loop="spiral"))
    assert "clip-after-step" in text and "unscale-missing" not in text


def test_the_terminal_lists_each_miss_and_keeps_time_outs_apart(own_results, hostile):
    text = printed(own_results(hostile))
    assert "caught 1 of 3 mutants (33%), and never reached 1." in text
    assert text.count("missed: ") == text.count("-gone(") == text.count("def test_it") == 1
    assert "harm: No error and no warning" in text and ":cell 3:" in text
    assert "timed out: eval-mode-missing@" in text
    assert "not reached: scheduler-before-step@" in text
    assert "[bold]" in text and "\x1b" not in text
