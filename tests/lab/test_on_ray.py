"""Real Ray, on this machine's loopback only."""

import json

import pytest

pytestmark = pytest.mark.slow


def test_a_run_on_ray_gives_the_verdicts_of_a_local_run(cli, project):
    pytest.importorskip("ray")
    only = "zero-grad-missing,zero-grad-after-step"
    words = "run", "train.py", "--only", only, "--seeds", 1, "--steps", 6, "--format", "json"

    def verdicts(*more):
        code, out, err = cli(*words, *more)
        assert code == 0, err
        return [(row["verdict"], row["sentence"]) for row in json.loads(out)["results"]]

    local = verdicts()
    assert verdicts("--jobs", 1, "--ray") == local
    assert [verdict for verdict, _ in local] == ["silent", "equivalent"]
