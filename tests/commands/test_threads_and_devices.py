import pytest

from buglab.execution import hardware
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target
from buglab.trace import storage
from buglab.trace.events import Update

# Indexing's backward pass is shared among threads, and the loader forks after that.
INDEXING = """
import torch
table = torch.nn.Parameter(torch.randn(8, 64))
optimizer = torch.optim.SGD([table], lr=0.1)
for epoch in range(2):
    for rows in torch.utils.data.DataLoader(torch.randint(8, (2, 4096)), num_workers=1):
        optimizer.zero_grad()
        (table[rows] * torch.randn(1, 4096, 64)).sum().backward()
        optimizer.step()
print(torch.get_num_threads())
"""


@pytest.fixture
def machine(monkeypatch):
    def pretend(physical, xdist_workers=None):
        monkeypatch.setattr(hardware, "usable_cores", lambda: 2 * physical)
        monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: physical)
        monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
        if xdist_workers:
            monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", str(xdist_workers))

    return pretend


@pytest.mark.parametrize(
    ("physical", "workers", "limit", "each"),
    [(1, None, "", 1), (16, None, "", 8), (16, 4, "", 2), (16, 16, "", 1), (16, None, "3", 3)],
)
def test_two_jobs_share_the_cores(machine, monkeypatch, physical, workers, limit, each):
    machine(physical, workers)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert hardware.threads_for_each(2) == each


def test_check_sets_no_count_unless_asked_or_among_other_tests(cli, loop, jobs, machine):
    machine(4)
    assert cli("check", loop()).code == 0
    assert (jobs[0].threads, jobs[0].device) == (None, None)
    assert cli("check", loop(), "--threads", 2, "--device", "cpu").code == 0
    assert (jobs[-1].threads, jobs[-1].device) == (2, "cpu")
    machine(4, xdist_workers=4)
    assert cli("check", loop()).code == 0
    assert jobs[-1].threads == 1


def test_a_baseline_keeps_its_count_on_another_machine(cli, loop, jobs, machine, monkeypatch):
    machine(4)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert cli("record", loop(), "--out", "old.trace", "--device", "cpu").code == 0
    machine(1)
    assert cli("diff", "old.trace", loop(), "--exact").code == 0
    assert {(job.threads, job.device) for job in jobs} == {(2, "cpu")}
    again = cli("record", loop(), "--out", "old.trace", "--device", "cpu", "--format", "json")
    assert not again.json["changed"]
    assert storage.load(jobs[0].target.cwd / "old.trace").setup.threads == 2
    assert "threads 2 and 1: rounding" in cli("diff", "old.trace", loop(), "--threads", 1).out


@pytest.mark.slow
def test_a_job_has_the_scripts_own_threads_and_repeats_on_several(write_script, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    target = script_target(write_script(INDEXING))
    with LocalRunner(1) as runner:
        own, *fixed = (runner.run(Job(target, threads=n, timeout=120)) for n in (None, 3, 3))
        asking = write_script(f"import os\nos.environ['OMP_NUM_THREADS'] = '1'{INDEXING}", "one.py")
        assert runner.run(Job(script_target(asking), threads=None)).output == "1\n"
    assert (own.output, fixed[0].output) == (f"{min(2, hardware.usable_cores())}\n", "3\n")
    first, second = ([update.digest for update in trace.of(Update)] for trace in fixed)
    assert first == second and len(set(first)) == 4


@pytest.mark.parametrize(
    ("words", "error"),
    [(("--threads", 0), "threads must be"), (("--device", "gpu"), "unknown device 'gpu'")],
)
def test_a_bad_count_or_device_is_refused(cli, loop, words, error):
    done = cli("check", loop(), *words)
    assert done.code == 2 and error in done.err


def test_a_probe_that_fails_does_not_blame_the_script(cli, loop):
    breaking = (
        "from buglab.probe import updates\n"
        "from buglab.probe.observers import optimizers\n"
        "updates.Update = optimizers.Update = None\n"
    )
    done = cli("record", loop(("print(", "str("), before=breaking), "--out", "old.trace")
    assert done.code == 3 and "did no training" not in done.err
    assert "probe failed" in done.err and "TypeError" in done.err
