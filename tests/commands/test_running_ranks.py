"""What the commands say about starting ranks, and about how they ended."""

import shlex

import pytest
from execution.test_ranks import DDP, JOINED

import buglab


@pytest.mark.parametrize(
    ("pasted", "answer"),
    [
        (
            "check torchrun --standalone --nproc_per_node=4 train.py --lr 1",
            "check --nproc 4 train.py -- --lr 1",
        ),
        ("torchrun --nproc-per-node 3 --master-port 1 train.py", "check --nproc 3 train.py"),
        ("check torchrun train.py", "check --nproc 1 train.py"),
        (
            "check --steps 5 -- torchrun --nproc-per-node gpu -m a.b x",
            "check --steps 5 --nproc 2 -m a.b -- x",
        ),
        ("run 'accelerate launch --cpu --num_processes 3 train.py'", "run --nproc 3 train.py"),
        ("check accelerate launch --config_file a.yaml train.py", "check --nproc 2 train.py"),
        (
            "check python -m torch.distributed.run --nproc_per_node 2 t.py 'a b'",
            "check --nproc 2 t.py -- 'a b'",
        ),
        ("check -m torch.distributed.launch -- --nproc_per_node 2 t.py", "check --nproc 2 t.py"),
    ],
)
def test_a_pasted_launcher_gets_the_matching_command(cli, pasted, answer):
    done = cli(*shlex.split(pasted))
    assert done.code == 2 and f"  buglab {answer}\n" in done.err


def test_a_launchers_name_among_a_scripts_arguments_is_left_alone(cli, loop):
    assert cli("check", loop(), "--", "--launcher", "torchrun").code == 0


@pytest.mark.parametrize(
    ("command", "flag", "count"),
    [("check", "nproc", 0), ("check", "nproc", 17), ("diff", "old_nproc", 17)],
)
def test_too_many_or_too_few_ranks_are_refused_before_any_job(
    cli, loop, jobs, command, flag, count
):
    done = cli(command, loop(), f"--{flag.replace('_', '-')}", count)
    assert (done.code, jobs) == (2, [])
    assert f"{flag} must be a whole number from 1 to 16" in done.err


def test_a_failure_names_the_rank_and_where_each_stood(cli, write_script):
    script = write_script(JOINED + DDP + "step()\nassert rank == 0\ndist.barrier()\n")
    done = cli("check", script.name, "--nproc", 2)
    assert done.code == 3
    assert "rank 1 of train.py raised AssertionError after update 1" in done.err
    assert "rank 0 waited at train.py:12 | dist.barrier()" in done.err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [((), "Add --nproc 2"), (("--nproc", 2), "needs a real GPU")],
)
def test_a_script_that_needs_a_launcher_or_a_gpu_is_told_so(cli, write_script, flags, advice):
    script = write_script(JOINED + "torch.cuda.CUDAGraph().capture_begin()\n")
    done = cli("check", script, "--device", "cpu", *flags)
    assert done.code == 3 and advice in done.err


def test_training_in_another_process_is_no_pass(loop):
    script = loop(
        after="child = torch.multiprocessing.Process(target=optimizer.step)\n"
        "child.start(), child.join()\n"
    )
    for judge in (buglab.check, lambda script: buglab.diff(script, script)):
        with pytest.raises(buglab.CannotJudge, match="or may train, in a"):
            judge(script)


FOR_GPUS = """\
import os, torch, torch.distributed as dist
rank = int(os.environ["LOCAL_RANK"])
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
torch.cuda.set_device(device := f"cuda:{rank}")
torch.manual_seed(rank), torch.cuda.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(4, 4).cuda(), torch.nn.Linear(4, 1).to(rank))
model = torch.nn.parallel.DistributedDataParallel(layers, device_ids=[rank], output_device=rank)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x = torch.randn(8, 4).pin_memory().to(device, non_blocking=True)
    y = torch.randn(8, 1, device=torch.device(torch.cuda.current_device()))
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    torch.cuda.synchronize()
if rank == 0:
    torch.save(layers.state_dict(), "last.pt")
    torch.load("last.pt", map_location=device)
dist.barrier(device_ids=[rank])
"""


@pytest.mark.slow
def test_the_cpu_stands_in_for_the_gpus_that_a_script_insists_on(write_script):
    def check(source):
        return buglab.check(write_script(source), nproc=2, device="cpu")

    result = check(FOR_GPUS)
    assert result.clean and any("the CPU stood in" in note for note in result.notes)
    faulty = check(FOR_GPUS.replace("optimizer.zero_grad()", "pass"))
    assert [finding.rule for finding in faulty.findings] == ["gradient-reused"]
    with pytest.raises(buglab.CannotJudge, match="GPU and the CPU different seeds"):
        check(FOR_GPUS.replace("torch.manual_seed(rank)", "torch.manual_seed(0)"))
