"""No verdict may depend on which jobs run beside it. Nothing here meets a GPU."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from execution.jobs import SETUP, eventually, let_write

from buglab.analysis.run import Run
from buglab.commands.diff import diff_sides
from buglab.commands.diff.sides import resolve_sides
from buglab.execution import hardware
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.scheduler import Scheduler
from buglab.execution.target import script_target
from buglab.experiment.options import RunOptions
from buglab.lab.curves import curves_of
from buglab.trace.model import Trace

pytestmark = pytest.mark.slow

# It stays until the other job has seen it.
NEIGHBOUR = """
import os, time
open("{here}", "w").close()
for _ in range(3000):
    if os.path.exists("{tried}"): break
    time.sleep(0.02)
time.sleep(0.3)
os.remove("{here}")
"""
CROWDED = """
import os, signal, time, torch
crowded = os.path.exists("{here}")
print("ran", file=open("{tried}", "a"), flush=True)
if crowded:
    {failure}
"""
FAILURES = {
    "GPU memory": "raise torch.OutOfMemoryError('CUDA out of memory')",
    "host memory": "bytearray(2**60)",
    "a kill": "os.kill(os.getpid(), signal.SIGKILL)",
    "a time-out": "time.sleep(99)",
}
# What the probe would learn from a GPU, given by the script instead.
PRETEND_GPU = """
from buglab.probe import accelerators
from buglab.trace.events import TF32, Forward
def describe(trace, modules):
    trace.gpu_share = {share}
    for forward in trace.of(Forward):
        forward.dtypes += (TF32,) * accelerators.allows_tf32(modules)
accelerators.uses_cuda, accelerators.describe_cuda = lambda: True, describe
"""
TRAINING = """
import torch
torch.manual_seed(0)
model, x = torch.nn.Conv1d(4, 4, 3), torch.randn(8, 4, 6)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    optimizer.zero_grad()
    (model(x).square().mean() * {factor}).backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def two_workers():
    """With a driver in sight, so that its jobs get what a job on a GPU does."""
    with pytest.MonkeyPatch.context() as patch, LocalRunner(2) as runner:
        patch.setattr(hardware, "may_have_gpu", lambda: True)
        yield runner


@pytest.fixture
def job_of(write_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source, name="train.py", **options: Job(
        script_target(write_script(source, name)), **options
    )


@pytest.fixture
def beside_a_neighbour(two_workers, job_of, tmp_path):
    (folder := tmp_path / "shared").mkdir()
    let_write(tmp_path, folder)
    paths = {"here": folder / "here", "tried": folder / "tried"}

    def run(failure, **options):
        neighbour = two_workers.submit(job_of(NEIGHBOUR.format(**paths), "other.py"))
        eventually(paths["here"].exists)
        job = job_of(CROWDED.format(**paths, failure=failure), **options)
        # Not knowing what the neighbour needs of the GPU, the runner would hold the job back.
        scheduler = two_workers._scheduler
        scheduler.leave_gpu(scheduler._running[0])
        trace = two_workers.run(job)
        assert neighbour.result().outcome.completed
        return trace, paths["tried"].read_text().count("ran")

    return run


@pytest.mark.parametrize("failure", FAILURES)
def test_a_job_that_a_neighbour_starves_runs_again_alone(beside_a_neighbour, failure):
    trace, runs = beside_a_neighbour(FAILURES[failure], timeout=2 if "time" in failure else 60)
    assert (trace.outcome.status, runs) == ("finished", 2)


def test_a_job_that_the_shared_budget_stops_runs_again_alone(
    beside_a_neighbour, two_workers, monkeypatch
):
    def memory_limit(turn, used):
        has_grown = turn.had_company and used > 700 * 2**20
        return 1 if has_grown else 2**40

    monkeypatch.setattr(two_workers._scheduler, "memory_limit", memory_limit)
    trace, runs = beside_a_neighbour(
        "kept = b'x' * 700 * 2**20; time.sleep(99)", memory_limit=2**32
    )
    assert (trace.outcome.status, runs) == ("finished", 2)


def test_a_scripts_own_error_is_not_run_again(beside_a_neighbour):
    trace, runs = beside_a_neighbour("1 / 0")
    assert (trace.outcome.error, runs) == ("ZeroDivisionError", 1)


@pytest.mark.parametrize(
    ("gpus", "share", "peak", "at_once"),
    [
        *(("0", 0.4, 1, 2), ("0", 0.5, 1, 1), ("01", 0.5, 1, 2), ("0", 0.0, 30, 3)),
        *(("0", None, 1, 1), ("0", 0.01, 1, 4), ("0", 0.0, 1, 5)),
    ],
)
def test_as_many_variants_start_as_the_reference_left_room_for(job_of, gpus, share, peak, at_once):
    scheduler, job = Scheduler(workers=5, memory=100), job_of("pass\n")
    if share is not None:
        with scheduler.turn(job, gpus) as turn:
            scheduler.learn(turn, Trace(gpu_share=share, peak_rss=peak))
    started, done = [], threading.Event()

    def run(number):
        with scheduler.turn(replace(job, files={"train.py": b"%d" % number}), gpus) as turn:
            started.append(turn)
            done.wait(60)

    threads = [threading.Thread(target=run, args=(number,)) for number in range(5)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(started) >= at_once)
    threads[-1].join(0.1)
    seen = len(started)
    done.set()
    for thread in threads:
        thread.join()
    assert (seen, len(started)) == (at_once, 5)


def test_small_jobs_do_not_overtake_one_that_waits_for_room_for_its_ranks(job_of):
    scheduler, job, started = Scheduler(workers=2, memory=100), job_of("pass\n"), []

    def run(nproc):
        with scheduler.turn(replace(job, nproc=nproc), []):
            started.append(nproc)

    threads = [threading.Thread(target=run, args=(nproc,)) for nproc in (16, 1)]
    with scheduler.turn(job, []):
        for count, thread in enumerate(threads, 1):
            thread.start()
            eventually(lambda count=count: len(scheduler._waiting) == count, 10)
    for thread in threads:
        thread.join()
    assert sorted(started) == [1, 16]


def test_a_script_on_the_cpu_gives_the_gpu_up_at_its_first_pass(two_workers, job_of, tmp_path):
    let_write(tmp_path, met := tmp_path / "met")
    source = SETUP + (
        f"import time\nstep(torch.ones(2, 4))\nprint('here', file=open('{met}', 'a'), flush=True)\n"
        f"while len(open('{met}').readlines()) < 2: time.sleep(0.02)\n"
    )
    pending = [two_workers.submit(job_of(source, name, timeout=60)) for name in ("a.py", "b.py")]
    assert [future.result().outcome.status for future in pending] == ["finished"] * 2
    assert met.read_text() == "here\n" * 2


def test_determinism_is_strict_unless_torch_refuses_and_benchmarking_stays_off(two_workers, job_of):
    source = PRETEND_GPU.format(share=0) + (
        "import torch\ntorch.backends.cudnn.benchmark = True\n"
        "print(torch.is_deterministic_algorithms_warn_only_enabled())\n"
        "with torch.backends.cudnn.flags(benchmark=True): print(torch.backends.cudnn.benchmark)\n"
    )
    strict = two_workers.run(job_of(source))
    assert strict.output.split()[:2] == ["False", "False"]
    assert len(strict.notes) == 1 and "benchmark was held off" in strict.notes[0]
    refused = source + "torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))\n"
    lenient = two_workers.run(job_of(refused))
    assert (lenient.outcome.status, lenient.output.split()[:2]) == ("finished", ["True", "False"])
    assert "no deterministic put_," in lenient.notes[-1]


@pytest.mark.parametrize(
    "catching", ["try:\n    {}\nexcept Exception:\n    pass", "with suppress(RuntimeError): {}"]
)
def test_an_operator_does_its_work_even_if_the_script_would_hide_torchs_refusal(
    two_workers, job_of, write_script, catching
):
    put = catching.format("x.put_(torch.tensor([0]), torch.ones(1))")
    write_script(f"import torch\nfrom contextlib import *\nx = torch.zeros(1)\n{put}", "part.py")
    trace = two_workers.run(job_of(f"{PRETEND_GPU.format(share=0)}import part\nprint(part.x)"))
    assert "tensor([1.])" in trace.output and "no deterministic put_," in trace.notes[-1]


@pytest.mark.parametrize(
    ("share", "factor", "same", "note"),
    [
        (0.6, 1.0003, True, "do not fit on one GPU"),
        (0.1, 1.0003, True, "TF32"),
        (0.1, 1.1, False, ""),
    ],
)
def test_diff_allows_for_tf32_and_says_when_lockstep_has_no_room(
    two_workers, job_of, share, factor, same, note
):
    for name, scale in (("old.py", 1), ("new.py", factor)):
        job_of(PRETEND_GPU.format(share=share) + TRAINING.format(factor=scale), name)
    sides = resolve_sides("old.py", "new.py", RunOptions())
    result = diff_sides(*sides, runner=two_workers)
    assert result.same == same and note in " ".join(result.notes), str(result)
    assert ("lockstep could not run" in str(result)) == (share > 0.5)


def test_a_driver_file_is_no_gpu_for_a_torch_without_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_DRIVER_FILES", (__file__,))
    assert "cuda" in hardware._torch_build()
    for cuda, reason in ((None, "no CUDA device: torch 2 is built without CUDA"), ("13.0", "")):
        monkeypatch.setattr(hardware, "_torch_build", {"cuda": cuda, "__version__": "2"}.copy)
        assert hardware._why_surely_none() == reason


@pytest.mark.parametrize(("answer", "may_fork"), [(3, True), (0, False)])
def test_gpu_jobs_fork_only_while_the_driver_is_not_initialised(monkeypatch, answer, may_fork):
    driver = SimpleNamespace(cuDeviceGetCount=lambda count: answer)
    monkeypatch.setattr(hardware.ctypes, "CDLL", lambda name: driver)
    assert hardware.driver_is_untouched() == may_fork


def test_memory_that_grows_on_the_gpu_and_on_the_host_is_told_apart(two_workers, job_of):
    source = SETUP + (
        "from buglab.probe import accelerators\n"
        "kept, accelerators.cuda_bytes = [], lambda: 50_000 * len(kept)\n"
        "for _ in range(25):\n    step(torch.ones(2, 4))\n    kept.append(torch.zeros(50_000))\n"
    )
    curves = curves_of(Run(two_workers.run(job_of(source, measure_memory=True))), None)
    grown = [curves[name].y[-1] / 24 for name in ("device_memory", "host_memory", "memory")]
    assert grown == pytest.approx([50_000, 200_000, 250_000], rel=0.1)
