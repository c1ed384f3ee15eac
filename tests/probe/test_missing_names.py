"""A private name that a new torch has dropped costs an observer and a note, not the job."""

from small_loop import LOOP

from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target

ANOTHER_TORCH = """
import sys
if "buglab.execution.server" in " ".join(sys.orig_argv):
    import torch, torch._dynamo
    del torch.utils.data.dataloader._BaseDataLoaderIter
    del torch.nn.modules.dropout._DropoutNd
    del torch.nn.Module._apply
"""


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
