"""`fixtures/ranks.json.xz` is the results.json of a real run of the two `distributed` loops."""

import lzma
from pathlib import Path

import pytest

from buglab.report.outputs import write_outputs
from buglab.report.results_file import load

pytestmark = pytest.mark.slow

DRAWN = "e => e.data.map(line => [line.name, line.y])"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "results.json"
    path.write_bytes(
        lzma.decompress((Path(__file__).parent / "fixtures/ranks.json.xz").read_bytes())
    )
    return load(path)


def test_a_trial_shows_each_rank_and_how_far_the_replicas_diverge(open_page, results, tmp_path):
    (row,) = (r for r in results.results if r.mutant == "clip-on-one-rank" and r.runs)
    assert row.changes[0].ranks == [1]
    page = open_page(write_outputs(results, tmp_path))

    def drawn(title):
        chart = page.locator("#clip-on-one-rank .by-rank .chart", has_text=title)
        chart.scroll_into_view_if_needed()
        chart.locator("[data-drawn]").wait_for()
        return dict(chart.locator(".plot").evaluate(DRAWN))

    distance, own = drawn("Distance between replicas"), row.runs[0]
    assert set(distance["reference"]) == {0}
    assert distance["mutant"][-1] == own.measures.replica_distance > 0
    norms = drawn("Gradient norm of each rank, mutant")
    assert norms == {f"rank {n}": rank["grad_norm"].y for n, rank in enumerate(own.ranks)}
    assert max(norms["rank 0"]) <= own.measures.clip_limit < max(norms["rank 1"])
    sharded = page.locator("#clip-on-local-shards .by-rank figcaption").all_inner_texts()
    assert sharded and not any("replicas" in title for title in sharded)
    page.close()
