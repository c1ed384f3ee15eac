"""Ranks on one GPU: two share it over gloo, and a single one really uses NCCL."""

import pytest

from buglab.analysis.endings import last_words
from buglab.trace.events import Printed

pytestmark = pytest.mark.cuda

TRAIN = """\
import os, psutil, torch, torch.distributed as dist
def train(rank, size):
    torch.cuda.set_device(device := rank % torch.cuda.device_count())
    place = dict(rank=rank, world_size=size, device_id=torch.device("cuda", device))
    dist.init_process_group("nccl", "tcp://127.0.0.1:29500", **place)
    model = torch.nn.Linear(4, 1).cuda()
    model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[device])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 4, device="cuda")).square().mean().backward()
        optimizer.step()
    listening = {each.laddr.ip for each in psutil.Process().net_connections()}
    print(dist.get_backend(), listening <= {"127.0.0.1", "::1"}, model.module.weight.tolist())
    dist.destroy_process_group()
"""
AS_RANK = 'train(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))\n'
SPAWNED = """\
if __name__ == "__main__":
    torch.ones(1).cuda()  # after which no fork of this process could use the GPU
    torch.multiprocessing.spawn(train, (2,), nprocs=2)
"""


def last_lines(trace):
    assert trace.outcome.status == "finished", last_words(trace)
    return [list(rank.of(Printed))[-1].text for rank in trace.ranks]


@pytest.mark.parametrize(("start", "nproc"), [(AS_RANK, 2), (SPAWNED, 1)], ids=["flag", "spawn"])
def test_two_ranks_share_one_gpu_over_gloo_and_repeat(gpu_trace_of, start, nproc):
    trace, again = (gpu_trace_of(TRAIN + start, nproc=nproc) for _ in range(2))
    first, second = last_lines(trace)
    assert first == second == last_lines(again)[0] and first.startswith("gloo True")
    assert "gloo stood in for NCCL, because NCCL needs a GPU for each of the 2 ranks" in trace.notes
    assert all(rank.steps == 4 and "gpu" in rank.environment for rank in trace.ranks)


def test_one_rank_keeps_nccl_on_loopback(gpu_trace_of):
    trace = gpu_trace_of(TRAIN + AS_RANK, as_rank=True)
    assert last_lines(trace)[0].startswith("nccl True") and trace.notes == []


def test_the_cap_stops_both_ranks(gpu_trace_of):
    trace = gpu_trace_of(TRAIN + AS_RANK, nproc=2, max_steps=2)
    assert [(rank.outcome.status, rank.steps) for rank in trace.ranks] == [("capped", 2)] * 2


def test_a_rank_that_leaves_the_other_in_its_backward_pass_ends_the_job(gpu_trace_of):
    trace = gpu_trace_of(TRAIN.replace("range(4)", "range(4 - rank)") + AS_RANK, nproc=2)
    assert (trace.outcome.status, trace.outcome.rank) == ("deadlock", 1)


def test_a_rank_that_asks_for_a_second_gpu_is_told_how_to_share(trace_of):
    source = TRAIN.replace(" % torch.cuda.device_count()", "") + AS_RANK
    trace = trace_of(source, nproc=2, device="cuda")
    assert trace.outcome.rank == 1 and "Ranks share a GPU" in last_words(trace)
