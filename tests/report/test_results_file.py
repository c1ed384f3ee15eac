import json
import math

import pytest

from buglab.errors import UsageError
from buglab.mutation.catalogue import CATALOGUE
from buglab.report.results_file import dumps, load


def test_results_survive_a_round_trip(own_results, hostile, tmp_path):
    results = own_results(hostile)
    (tmp_path / "results.json").write_text(dumps(results))
    assert load(tmp_path) == load(tmp_path / "results.json") == results


@pytest.mark.parametrize("group", ["core", "control"])
def test_the_catalogue_keeps_the_names_and_order_that_a_release_stored(results_of, group):
    stored = dict.fromkeys(row.mutant for row in results_of().results if row.group == group)
    assert stored
    assert list(stored) == [name for name, entry in CATALOGUE.items() if entry.group == group]


def test_a_number_that_is_not_finite_is_stored_as_null(results_of, tmp_path):
    results = results_of("zero-grad-missing", loop="spiral")
    results.results[0].runs[0].measures.lr_sum = math.inf
    text = dumps(results)
    json.loads(text, parse_constant=pytest.fail)
    (tmp_path / "results.json").write_text(text)
    assert math.isnan(load(tmp_path).results[0].runs[0].measures.lr_sum)


def test_absent_fields_get_defaults_and_unknown_ones_are_passed_over(tmp_path):
    document = {"format": 1, "results": [{"verdict": "crash", "from_the_future": 1}]}
    (tmp_path / "results.json").write_text(json.dumps(document))
    (row,) = load(tmp_path).results
    assert (row.verdict, row.runs) == ("crash", [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b'{"format": 1, "resu', "damaged"),
        (b"\xff\x00\x80", "damaged"),
        (b"[1]", "does not hold the results"),
        (b'{"format": 2, "results": 7}', "has format 2.*upgrade"),
        (b'{"format": 1, "results": [{"line": "x"}]}', r"results\[0\].line should be an integer"),
        (b'{"format": 1, "results": [{"verdict": "fine"}]}', "unknown verdict 'fine'"),
        (b'{"format": 1, "results": [], "shards": [{"index": 3}]}', "no shard 3/1"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path)


def test_facts_that_format_1_kept_in_sentences_become_types(results_of):
    stored = results_of()
    skipped = [row for row in stored.results if row.verdict == "skipped"]
    assert {row.skip_reason for row in skipped} == {"not applicable", "no device"}
    assert all(row.exception in row.error for row in stored.results)
    assert "RuntimeError" in {row.exception for row in stored.results}
    shown = {change.shown for row in stored.results for change in row.changes}
    assert shown == {"values", "digests", "modes"}
