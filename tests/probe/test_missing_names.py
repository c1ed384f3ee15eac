"""A private name that a new torch has dropped costs an observer and a note, not the job."""

from dataclasses import replace

import pytest
import torch
from small_loop import LOOP

from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.probe.ranks.collectives import _OPERATORS

ANOTHER_TORCH = """
import sys
if "buglab.execution.server" in " ".join(sys.orig_argv):
    import torch, torch._dynamo
    del torch.utils.data.dataloader._BaseDataLoaderIter
    del torch.nn.modules.dropout._DropoutNd
    del torch.nn.Module._apply
"""


@pytest.mark.slow
def test_training_is_still_seen(write_script, tmp_path, monkeypatch):
    write_script(ANOTHER_TORCH, "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    with LocalRunner(1) as runner:
        trace = runner.run(Job(script_target(write_script(LOOP)), max_steps=3))
    assert (trace.outcome.status, trace.steps) == ("capped", 3)
    assert [note.split(":")[0] for note in trace.notes] == [
        "could not observe _apply",
        "could not observe DataLoaders",
    ]


WITHOUT_RANK_NAMES = """
import sys
if "buglab.execution.server" in " ".join(sys.orig_argv):
    import torch, torch._dynamo
    del torch.distributed.distributed_c10d._new_process_group_helper
    del torch._C._dispatch_keyset_full_after
    del torch.utils.data._utils.fetch._MapDatasetFetcher
"""


@pytest.mark.slow
def test_the_names_that_only_ranks_need_stop_no_job(write_script, tmp_path, monkeypatch):
    write_script(WITHOUT_RANK_NAMES, "site/sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    job = Job(script_target(write_script(LOOP)), max_steps=3)
    with LocalRunner(1) as runner:
        alone, ranks = runner.run(job), runner.run(replace(job, nproc=2))
    assert [(each.outcome.status, each.steps) for each in (alone, ranks)] == [("capped", 3)] * 2
    assert any("could not observe process groups" in note for note in alone.notes)
    assert any("could not observe allreduce_" in note for note in ranks.notes)


def test_every_collective_of_this_torch_is_known():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    offered = {name for space, _, name in names if space == "c10d"} - {"check_for_nan"}
    assert offered and offered <= {name for each in _OPERATORS.values() for name in each}
