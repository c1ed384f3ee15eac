"""Jobs of several ranks: how they start, what they share, and how they end."""

import os

import pytest
from execution.jobs import SETUP, is_gone, let_write, tell, told

from buglab.execution.job import Job
from buglab.execution.target import function_target
from buglab.trace import storage
from buglab.trace.events import Checkpoint, Printed, Update
from buglab.trace.watch import BlindSpot, Watch

pytestmark = pytest.mark.slow

JOINED = """\
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
DDP = """\
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""
SPAWNING = """\
import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
def train(rank, results):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(__name__, os.environ.get("RANK"), os.environ.get("GIVEN"), torch.rand(1).item())
    results.put(rank + 1)
    dist.destroy_process_group()
if __name__ == "__main__":
    os.environ["GIVEN"] = "late"
    results = mp.get_context("spawn").Queue()
    mp.spawn(train, (results,), nprocs=2)
    print("sum", results.get() + results.get())
"""


def printed(trace):
    return [event.text for event in trace.of(Printed)]


def stood(trace):
    return [(end.status, *(s.text.strip() for s in end.stack[-1:])) for end in trace.outcome.ranks]


def test_each_rank_has_its_variables_its_output_and_a_trace_that_repeats(trace_of):
    source = JOINED + DDP + "step(); step()\nprint(*(os.environ[n] for n in sys.argv[1:]))\n"
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
    trace, again = (trace_of(source, args=names, nproc=3) for _ in range(2))
    assert (trace.outcome.status, trace.notes) == ("finished", [])
    assert [(r.setup.rank, r.setup.world_size, r.steps, r.output) for r in trace.ranks] == [
        (rank, 3, 2, f"{rank} {rank} 3\n") for rank in range(3)
    ]
    assert [rank.events for rank in trace.ranks] == [rank.events for rank in again.ranks]
    assert storage.loads(storage.dumps(trace)) == trace


def test_one_rank_gets_the_variables_only_if_it_is_asked_for(trace_of):
    assert trace_of(JOINED + DDP + "step()", as_rank=True).steps == 1
    assert "RANK" in trace_of(JOINED).outcome.message


def test_ranks_agree_in_their_random_numbers_exactly_where_the_script_makes_them(trace_of):
    source = """\
import random, numpy as np, torch
def show():
    print(torch.rand(1).item(), np.random.rand(), random.random(), np.random.default_rng().random())
show()
torch.manual_seed(1), np.random.seed(1), random.seed(1)
show()
"""
    trace = trace_of(source, nproc=2, seed=3)
    (first, seeded), (other, seeded_other) = ([t.split() for t in printed(r)] for r in trace.ranks)
    assert not set(first) & set(other)
    assert seeded[:3] == seeded_other[:3] and seeded[3] != seeded_other[3]
    assert printed(trace) == printed(trace_of(source, seed=3))
    assert trace.notes == ["its processes joined no process group, so each ran by itself"]


def test_ranks_share_one_write_area_and_its_threads(trace_of, isolation, tmp_path):
    source = """\
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
if rank == 1:
    with open("log.txt", "w") as log:
        log.write("from 1")
dist.barrier()
print(open("log.txt").read(), torch.get_num_threads())
"""
    trace = trace_of(JOINED + "dist.destroy_process_group()\n" + source, nproc=2, threads=5)
    assert (trace.output, trace.files) == ("from 1 2\n", {"log.txt": "from 1"})
    assert os.listdir(tmp_path) == ["train.py"]


def test_every_rendezvous_listens_on_loopback_only_and_nccl_becomes_gloo(trace_of):
    source = """\
import os, psutil, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
rank = int(os.environ["RANK"])
place = dict(rank=rank, world_size=2)
for join in (
    lambda: dist.init_process_group("nccl"),
    lambda: dist.init_process_group("cpu:gloo,cuda:nccl"),
    lambda: dist.init_process_group("gloo", "tcp://127.0.0.1:29500", **place),
    lambda: dist.init_process_group(store=dist.TCPStore("127.0.0.1", 29501, 2, rank == 0), **place),
    lambda: init_device_mesh("cpu", (2,)),
):
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
    join()
    dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="nccl"))
    print(total.item(), {each.laddr.ip for each in psutil.Process().net_connections()})
    dist.destroy_process_group()
"""
    trace = trace_of(source, nproc=2, device="cpu")
    assert [printed(rank) for rank in trace.ranks] == [["2.0 {'127.0.0.1'}"] * 5] * 2
    assert trace.notes == ["gloo stood in for NCCL, because there is no GPU"]


@pytest.mark.parametrize(
    "model",
    [
        "DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))",
        "nn.Sequential(DDP(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))), nn.Linear(4, 1))",
        "DDP(nn.Sequential(nn.Linear(4, 4), Summed(), nn.Linear(4, 1)))",
    ],
    ids=["buffers", "inside", "by hand"],
)
def test_the_experiments_of_check_make_no_collective(trace_of, model):
    source = f"""\
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
class Summed(nn.Module):
    def forward(self, x):
        dist.all_reduce(total := torch.ones(1))
        return x / total
model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    print(model(torch.randn(8, 4)).sum(), dist.group.WORLD._get_sequence_number_for_group())
"""
    plain, checked = (trace_of(JOINED + source, nproc=2, experiments=on) for on in (False, True))
    assert (checked.steps, checked.output) == (3, plain.output)


BACKWARD = "model(torch.randn(8, 4)).square().mean().backward()"


@pytest.mark.parametrize(
    ("fault", "status", "own_end"),
    [
        ("1 / 0", "raised", "raised"),
        ("sys.exit(4)", "exited", "exited"),
        ("os.abort()", "died", "died"),
        ("dist.barrier()", "deadlock", "waiting"),
    ],
)
def test_a_rank_that_fails_ends_the_job_and_each_says_where_it_stood(
    trace_of, fault, status, own_end
):
    source = f"step(); step()\nif rank == 2:\n    {fault}\nstep()\n"
    trace = trace_of(JOINED + DDP + source, nproc=3)
    assert (trace.outcome.status, trace.outcome.rank, trace.steps) == (status, 2, 2)
    assert stood(trace) == [("waiting", BACKWARD), ("waiting", BACKWARD), (own_end, fault)]


def test_a_rank_that_ends_early_is_at_fault(trace_of):
    source = "if rank == 1:\n    dist.all_reduce(torch.ones(1), async_op=True).wait()\n"
    trace = trace_of(JOINED + source, nproc=2)
    assert (trace.outcome.status, trace.outcome.rank) == ("deadlock", 0)
    assert [end.status for end in trace.outcome.ranks] == ["finished", "waiting"]


def test_a_rank_that_spins_behind_a_collective_on_its_gpu_is_seen_to_wait(trace_of):
    """NCCL's flight recorder is made up here, in the form that torch's headers give."""
    source = """\
import gc, pickle
from buglab.probe.process_groups import ProcessGroups
record = {"entries": [{"record_id": 7, "state": "started"}]}
torch._C._distributed_c10d._dump_nccl_trace = lambda **options: pickle.dumps(record)
dist.distributed_c10d._abort_process_group = lambda: print("aborted")
for groups in gc.get_objects():
    if type(groups) is ProcessGroups:
        groups.has_nccl = True
while rank == 1: pass
"""
    trace = trace_of(JOINED + source, nproc=2)
    assert (trace.outcome.status, trace.outcome.rank) == ("deadlock", 0)
    assert trace.outcome.ranks[1].status == "waiting" and trace.peers[0].output == "aborted\n"


def test_looking_out_for_a_hang_keeps_nothing_of_the_scripts_alive(trace_of):
    source = """\
import time, weakref
from buglab.execution.worker import ranks
ranks.read_counter = lambda file: time.sleep(0.1)  # a slow disk
def pause():
    local = set()
    time.sleep(0.03)
    return weakref.ref(local)
print(all(pause()() is None for _ in range(8)))
"""
    assert [rank.output for rank in trace_of(source, nproc=2).ranks] == ["True\n"] * 2


def test_waiting_for_a_slow_rank_is_no_deadlock(trace_of):
    trace = trace_of(JOINED + "time.sleep(2.5 * rank)\ndist.barrier()\n", nproc=2)
    assert trace.outcome.status == "finished"


PIPELINE = """\
layer = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    if rank == 0:
        dist.send((hidden := layer(torch.randn(2, 4))).detach(), 1)
        dist.recv(gradient := torch.empty(2, 4), 1)
        hidden.backward(gradient)
    else:
        dist.recv(hidden := torch.empty(2, 4), 0)
        layer(hidden.requires_grad_()).square().mean().backward()
        dist.send(hidden.grad, 0)
    optimizer.step()
"""
LOCAL_SGD = """\
for number in range(1, 100):
    step(), time.sleep(0.1 * rank)
    if number % 4 == 0:
        dist.all_reduce(model.weight.data)
"""


@pytest.mark.parametrize(
    "loop",
    [DDP + "while True: step()", PIPELINE, SETUP + LOCAL_SGD],
    ids=["ddp", "stages", "local"],
)
def test_the_cap_stops_all_ranks_at_the_same_update(trace_of, loop):
    trace = trace_of(JOINED + loop, nproc=2, max_steps=6)
    assert [(rank.outcome.status, rank.steps) for rank in trace.ranks] == [("capped", 6)] * 2


def test_a_time_out_keeps_every_ranks_updates_and_leaves_no_process(trace_of, tmp_path):
    let_write(tmp_path, log := tmp_path / "pids")
    source = tell(log) + "step()\nif rank:\n    time.sleep(99)\ndist.barrier()\n"
    trace = trace_of(JOINED + DDP + source, nproc=2, timeout=4)
    assert [(rank.outcome.status, rank.steps) for rank in trace.ranks] == [("timeout", 1)] * 2
    assert stood(trace) == [("waiting", "dist.barrier()"), ("stopped", "time.sleep(99)")]
    assert len(told(log)) == 2 and all(map(is_gone, told(log)))


def test_spawned_processes_are_ranks_that_begin_as_new_interpreters_do(trace_of):
    trace = trace_of(SPAWNING)
    assert [(r.setup.rank, r.setup.nproc, r.steps) for r in trace.ranks] == [
        (0, None, 3),
        (1, None, 3),
    ]
    (first, last), (other,) = map(printed, trace.ranks)
    assert first.startswith("__mp_main__ None late") and first != other
    assert (last, trace.outcome.status, trace.notes) == ("sum 3", "finished", [])


def test_what_the_caller_of_spawn_and_a_second_call_print_and_save_is_in_the_trace(trace_of):
    source = """\
import torch
def train(rank):
    optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
    weight.backward(), optimizer.step()
    torch.save(torch.ones(2), "early.pt"), torch.save(torch.ones(2), "late.pt")
if __name__ == "__main__":
    print("before"), torch.save(torch.ones(1), "early.pt")
    torch.multiprocessing.spawn(train)
    torch.multiprocessing.spawn(print, ("tested",))
    torch.save(torch.ones(3), "late.pt")
"""
    trace = trace_of(source, watch=Watch(state=True))
    assert sorted(printed(trace)) == ["0 tested", "before"]
    assert {e.name: e.contents[1] for e in trace.of(Checkpoint)} == {"early.pt": 2, "late.pt": 3}
    shapes = {path: held.arrays[""][0].shape for path, held in trace.contents.items()}
    assert shapes == {"early.pt": (2,), "late.pt": (3,)}


def test_forked_processes_are_ranks_that_inherit_their_parents_generator(trace_of):
    forking = 'mp.start_processes(lambda r: train(r, results), nprocs=2, start_method="fork")'
    trace = trace_of(SPAWNING.replace("mp.spawn(train, (results,), nprocs=2)", forking))
    assert [rank.steps for rank in trace.ranks] == [3, 3]
    assert printed(trace) == [*printed(trace.peers[0]), "sum 3"]


def test_spawned_ranks_end_the_job_though_the_script_waits_for_their_results(trace_of):
    source = SPAWNING.replace("nprocs=2", "nprocs=2, join=False")
    assert [r.outcome.status for r in trace_of(source, max_steps=2).ranks] == ["capped"] * 2
    outcome = trace_of(source.replace("rank + 1", "1 / rank")).outcome
    assert (outcome.error, outcome.rank) == ("ZeroDivisionError", 0)


def test_a_spawn_that_cannot_start_raises_in_the_script(trace_of):
    trace = trace_of(SPAWNING.replace("mp.spawn(train,", "mp.spawn(lambda *_: None,"))
    assert (trace.outcome.error, trace.peers) == ("PicklingError", [])


def test_ranks_that_are_new_interpreters_give_the_same_trace(trace_of, write_script):
    """Ranks are forked from a fresh copy of the worker only if the script speaks of spawning."""
    single = SPAWNING.replace("=2", "=1").replace(" + results.get()", "")  # each imports torch
    write_script(single.replace('if __name__ == "__main__":', "def main():"), "helper.py")
    source = 'import helper\nif __name__ == "__main__":\n    helper.main()\n'
    new, forked = trace_of(source), trace_of(source + "# spawn")
    assert new.steps == 3 and new.notes == []
    assert [(r.events, r.output) for r in new.ranks] == [(r.events, r.output) for r in forked.ranks]


def test_a_function_can_be_every_rank(runner):
    def train():
        return int(os.environ["RANK"]) + 5

    trace = runner.run(Job(function_target(train), nproc=2))
    assert [rank.files for rank in trace.ranks] == [{"<returned>": f"result = {n}"} for n in (5, 6)]


OTHER_PYTHON = """\
import venv
venv.create("other", symlinks=True)
path = os.pathsep.join([os.environ["PYTHONPATH"], os.path.dirname(torch.__path__[0])])
assert not os.system(f"PYTHONPATH={path} other/bin/python helper.py")
"""


@pytest.mark.parametrize(
    "elsewhere",
    [
        "torch.multiprocessing.start_processes(lambda _: step(), nprocs=2, start_method='fork')",
        "os.system(sys.executable + ' helper.py')",
        "import subprocess; subprocess.run([sys.executable, 'helper.py'], env={})",
        "os.system(sys.executable + ' -I helper.py')",
        OTHER_PYTHON,
    ],
)
def test_training_in_a_process_that_is_not_examined_is_a_blind_spot(
    trace_of, write_script, elsewhere
):
    write_script("import torch\ntorch.ones(1, requires_grad=True).backward()", "helper.py")
    trace = trace_of(f"{SETUP}{elsewhere}\nstep()")
    assert next(trace.of(Update)) and trace.blind_spots == [BlindSpot.OTHER_PROCESS]


@pytest.mark.parametrize("environment", ["{}", "os.environ.update(PYTHONPATH='.')"])
def test_a_subprocess_that_only_uses_torch_is_no_blind_spot(trace_of, environment):
    command = "[sys.executable, '-c', 'import torch; print(torch.ones(1))']"
    start = f"subprocess.run({command}, env={environment})"
    trace = trace_of(f"{SETUP}import subprocess\n{start}\nstep()")
    assert "tensor([1.])" in trace.output and not trace.blind_spots


BY_HAND = """\
import torch.distributed as dist, multiprocessing as mp
place = ("gloo", "tcp://127.0.0.1:29500", None, 2, 0)
mp.Process(target=dist.init_process_group, args=place).start()
mp.active_children()[0].join()
"""


@pytest.mark.parametrize(
    ("source", "nproc", "why"),
    [
        (SPAWNING, 2, "leave out --nproc"),
        (SPAWNING.replace('__name__ == "__main__"', "True"), 1, "guard the call"),
        (SPAWNING.replace("nprocs=2", "nprocs=0"), 1, "number of GPUs"),
        (SPAWNING.replace("nprocs=2", "nprocs=1"), 1, "join a process group of 2"),
        (BY_HAND, 1, "2 ranks as processes of its own"),
    ],
    ids=["twice", "unguarded", "none", "too few", "by hand"],
)
def test_ranks_that_cannot_be_run_are_refused_with_the_cause(trace_of, source, nproc, why):
    outcome = trace_of(source, nproc=nproc).outcome
    assert outcome.status == "unsupported" and why in outcome.message


def test_lightning_and_accelerate_run_as_ranks(trace_of):
    """In one script, which forks its ranks, so that each library is imported once."""
    source = """\
import accelerate, lightning, torch
rows = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2)
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
def count_batches():
    accelerator = accelerate.Accelerator(cpu=True)
    assert (accelerator.num_processes, len(accelerator.prepare(rows))) == (2, 4)
accelerate.debug_launcher(count_batches, num_processes=2)
options = dict(accelerator="cpu", devices=2, strategy="ddp_fork", max_epochs=1, barebones=True)
lightning.Trainer(**options).fit(Task(), rows)
"""
    trace = trace_of(source)
    assert (trace.outcome.status, [rank.steps for rank in trace.ranks]) == ("finished", [4, 4])
