import copy
import dataclasses

import pytest

from buglab.cli import main
from buglab.lab.results import Shard
from buglab.report.results_file import dumps, load, merge, missing_shards


def with_devices_swapped(results):
    swapped = copy.deepcopy(results)
    for item in (*swapped.experiments, *swapped.results):
        item.device = {"cpu": "cuda", "cuda": "cpu"}[item.device]
    return swapped


def saved(results, folder):
    folder.mkdir()
    (folder / "results.json").write_text(dumps(results))
    return str(folder)


@pytest.mark.parametrize("order", [1, -1])
def test_a_measured_row_beats_a_skipped_one_in_either_order(results_of, order):
    results = results_of("zero-grad-missing", loop="onecycle")
    merged = merge([results, with_devices_swapped(results)][::order])
    assert sorted((row.device, row.verdict) for row in merged.results) == [
        ("cpu", "silent"),
        ("cuda", "silent"),
    ]
    assert not any(experiment.skipped for experiment in merged.experiments)


def test_a_row_keeps_the_reference_that_it_was_judged_against(results_of):
    here, there = (results_of(n, loop="onecycle") for n in ("zero-grad-missing", "clip-after-step"))
    there.experiments[0].references[0].measures.weights_digest = "another machine"
    there.environment["torch"] = "2.11.0"
    merged = merge([here, there])
    rows = {row.mutant: row for row in merged.results if row.runs}
    assert rows["zero-grad-missing"].reference == here.experiments[0].references[0]
    assert rows["clip-after-step"].reference is None
    assert merged.environment["torch"] == f"{here.environment['torch']}; 2.11.0"


def test_shards_merge_into_the_whole_run(results_of):
    whole = results_of("zero-grad-missing", "clip-after-step", "inference-mode", loop="onecycle")
    shards = [
        dataclasses.replace(whole, shards=[Shard(i + 1, 3)], results=whole.results[i::3])
        for i in (2, 0, 1)
    ]
    merged = merge(shards)
    assert len(merged.results) == len(whole.results)
    assert [row for row in merged.results if row.runs] == [row for row in whole.results if row.runs]
    assert missing_shards(merged) == ""


def test_missing_shards_are_named_everywhere(results_of, tmp_path, capsys):
    folders = []
    for index, name in ((1, "zero-grad-missing"), (3, "clip-after-step")):
        shard = dataclasses.replace(results_of(name, loop="onecycle"), shards=[Shard(index, 4)])
        folders.append(saved(shard, tmp_path / name))
    out = tmp_path / "out"
    assert main(["report", *folders, "--out", str(out)]) == 0
    files = [(out / name).read_text(encoding="utf-8") for name in ("report.html", "summary.md")]
    for text in (capsys.readouterr().out, *files):
        assert "Shards 2/4 and 4/4 are missing" in text
    assert load(out).shards == [Shard(1, 4), Shard(3, 4)]


def test_one_run_is_rendered_in_place_and_its_results_are_left_alone(results_of, tmp_path):
    folder = tmp_path / "run"
    saved(results_of("zero-grad-missing", loop="onecycle"), folder)
    text = (folder / "results.json").read_text().replace("{", '{"later": 1,', 1)
    (folder / "results.json").write_text(text)
    assert main(["report", str(folder)]) == 0
    assert "zero-grad-missing" in (folder / "report.html").read_text(encoding="utf-8")
    assert (folder / "results.json").read_text() == text


def test_a_missing_run_exits_2_and_writes_nothing(stored, tmp_path, capsys):
    assert main(["report", str(stored), str(tmp_path / "no"), "--out", str(tmp_path / "out")]) == 2
    assert "does not exist" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
