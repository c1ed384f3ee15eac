import importlib.metadata
import json

import pytest

from buglab.execution.hardware import Gpu, Gpus
from buglab.lab.plan import Request, subjects_of

pytestmark = pytest.mark.slow

RULES = {
    "unwrapped-model-trained": ["gradients-not-averaged"],
    "clip-on-one-rank": ["replicas-drift"],
    "every-rank-writes-checkpoint": ["ranks-write-one-file"],
    "ranks-share-batches": ["ranks-share-data"],
    "set-epoch-missing": ["sampler-epoch-stuck"],
    "same-noise-on-every-rank": ["ranks-share-noise"],
    "loss-by-local-token-count": [],
    "metric-from-one-shard": ["metric-from-one-rank"],
    "validation-row-repeated": ["metric-counts-repeats"],
    "optimizer-before-fully-shard": ["optimizer-before-sharding"],
    "clip-on-local-shards": ["clip-on-shards"],
}


def test_each_mistake_of_several_ranks_is_silent_and_names_its_rule(cli, project):
    words = "--loop", "distributed,distributed-fsdp", "--device", "cpu", "--seeds", 1
    results = json.loads(cli("run", *words, "--format", "json")[1])
    rows = {row["mutant"]: row for row in results["results"]}
    assert {name: row["rules"] for name, row in rows.items()} == RULES
    assert {row["verdict"] for row in rows.values()} == {"silent"}
    apart = {name for name, row in rows.items() if row["runs"][0]["measures"]["replica_distance"]}
    assert apart == {"unwrapped-model-trained", "clip-on-one-rank"}
    replicated, sharded = (each["references"][0] for each in results["experiments"])
    assert set(replicated["curves"]["replica_distance"]["y"]) == {0}
    assert "replica_distance" not in sharded["curves"]
    first, second = (rank["loss"] for rank in replicated["ranks"])
    assert first == replicated["curves"]["loss"] != second


def test_a_gpu_skips_the_loops_of_several_ranks():
    gpus = Gpus(found=(Gpu("0", "A card", True),))
    request = Request(loops=("spiral", "distributed"), devices=("cuda",))
    spiral, distributed = subjects_of(request, gpus)
    assert not spiral.skipped and "needs a GPU for each" in distributed.skipped


def test_a_loop_that_needs_a_later_torch_is_left_out(cli, project, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        "importlib.metadata.version", lambda name: "2.5.1" if name == "torch" else version(name)
    )
    why = "it needs torch 2.6, and this is 2.5.1"
    request = Request(loops=("distributed", "distributed-fsdp"), devices=("cpu",))
    assert [each.skipped for each in subjects_of(request, Gpus())] == ["", why]
    code, out, error = cli("mutants", "--loop", "tagger,distributed-fsdp", "--out", "patches")
    assert code == 0 and why in out + error
    assert [each.name for each in project.with_name("patches").iterdir()] == ["tagger"]
    code, _, error = cli("mutants", "--only", "clip-on-local-shards", "--loop", "distributed-fsdp")
    assert code == 2 and why in error.splitlines()[-1]


def test_what_cannot_take_several_ranks_says_so(cli, project):
    code, _, error = cli("orderings", "--loop", "distributed")
    assert code == 2 and "`orderings` judges one process" in error
    code, _, error = cli("run", "--nproc", 2)
    assert code == 2 and "--nproc is for your own script" in error
