"""The probe under sharded weights and optimizers."""

import pytest
from parallel_loop import PARALLEL

from buglab.analysis.ranks import make_norms_whole
from buglab.analysis.run import Run
from buglab.rules import apply_rules
from buglab.trace.events import Clip, OptimizerBuilt, Printed, Update
from buglab.trace.model import Trace
from buglab.trace.watch import Watch

pytestmark = pytest.mark.slow

# Runs train.py as ranks with no probe, and prints what each has printed, in their order.
PLAIN_RANKS = """\
import functools, os, runpy, sys
import torch.distributed as dist
import torch.distributed.fsdp

size, folder = int(sys.argv.pop(1)), os.path.dirname(__file__)
ranks = []
for rank in range(size):
    ranks.append(os.fork())
    if not ranks[-1]:
        try:
            os.chdir(folder)
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
            join = dict(init_method=f"file://{folder}/store", rank=rank, world_size=size)
            dist.init_process_group = functools.partial(dist.init_process_group, **join)
            sys.stdout = open(f"{rank}.out", "w", buffering=1)
            kept = runpy.run_path("train.py")
        finally:
            os._exit(0)
for rank, pid in enumerate(ranks):
    os.waitpid(pid, 0)
    print(open(f"{folder}/{rank}.out").read(), end="")
"""
EVERYTHING = Watch(state=True, gradients=True, layers_at=1)


@pytest.fixture
def ranks_of(trace_of):
    def run(nproc, args):
        trace = trace_of(PARALLEL, args=args, nproc=nproc, experiments=True, watch=EVERYTHING)
        assert (trace.outcome.status, trace.notes, trace.blind_spots) == ("finished", [], [])
        make_norms_whole(trace)
        return Run(trace)

    return run


@pytest.mark.parametrize(
    ("nproc", "style"), [(3, "fsdp accumulate"), (2, "tensor"), (2, "zero view")]
)
def test_the_probe_adds_no_collective_changes_nothing_and_sees_the_whole_gradient(
    nproc, style, ranks_of, run_plainly, write_script
):
    clip = ["clip"] * (style != "tensor")  # torch cannot clip DTensors and plain ones together
    args = (*style.split(), "count", *clip)
    run = ranks_of(nproc, args)
    printed = [event.text for event in run.of_all_ranks(Printed)]
    plain = run_plainly(write_script(PLAIN_RANKS, "plain.py"), (str(nproc), *args))
    assert sum(line.startswith("collectives") for line in printed) == nproc
    assert printed == plain.splitlines()
    assert apply_rules(run).findings == []

    single = ranks_of(1, clip)
    for rank in run.ranks:
        assert len(rank.of(OptimizerBuilt)) == 1
        for kind, field in ((Update, "grad_norm"), (Clip, "before")):
            norms = [[getattr(event, field) for event in each.of(kind)] for each in (rank, single)]
            assert norms[0] == pytest.approx(norms[1], rel=1e-5)
    if "fsdp" in style:
        shards = [dict(rank.shards) for rank in run.trace.ranks]
        rows = [each["FSDPSequential.0.weight"].slices[0] for each in shards]
        assert rows == [slice(0, 3), slice(3, 6), slice(6, 8)]
        assert [each["FSDPSequential.4.weight"].is_empty for each in shards] == [False, True, True]


def test_an_all_reduce_by_hand_does_not_hide_a_late_clip(ranks_of):
    [finding] = apply_rules(ranks_of(2, ("by-hand", "clip-late"))).findings
    assert (finding.rule, finding.ranks) == ("clip-after-step", (0, 1))


def test_a_loss_of_a_dtensor_is_said_to_be_unexamined(trace_of):
    source = """\
import torch, torch.distributed.tensor
mesh = torch.distributed.init_device_mesh("cpu", (1,))
torch.nn.functional.mse_loss(*[torch.distributed.tensor.ones(2, device_mesh=mesh)] * 2)
"""
    [note] = trace_of(source, as_rank=True).notes
    assert note == "mse_loss was given a DTensor, so that loss was not examined"


def test_norms_are_made_whole_once_even_if_a_rank_stopped_early():
    def rank(*norms):
        updates = [Update(step, (), grad_norm=norm) for step, norm in enumerate(norms, 1)]
        return Trace(events=updates, norms_shared_by=(0, 1))

    job = rank(3.0, 1.0)
    job.peers = [rank(4.0)]
    for _ in range(2):
        make_norms_whole(job)
    norms = [update.grad_norm for each in job.ranks for update in each.events]
    assert norms == pytest.approx([5.0, 2**0.5, 5.0])
