"""The processes around the jobs: how they start, and that none is left behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from execution.jobs import SETUP, eventually, is_gone, let_write, tell, told, without_measurements

from buglab.errors import CannotJudge, UsageError
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.scheduler import Scheduler
from buglab.execution.status import Status, Topic
from buglab.execution.target import script_target

pytestmark = pytest.mark.slow

PARENT = """
import signal, sys
from buglab.execution.job import Job
from buglab.execution.runner import LocalRunner
from buglab.execution.target import script_target

signal.signal(signal.SIGINT, signal.default_int_handler)
with LocalRunner(1) as runner:
    job = Job(script_target(sys.argv[1]), nproc=int(sys.argv[2]))
    for future in [runner.submit(job) for _ in range(3)]:
        future.result()
"""


def test_no_signal_to_the_parent_leaves_a_process_or_a_folder(write_script, tmp_path):
    cases = [("fork", 2, signal.SIGINT), ("fork", 1, signal.SIGTERM), ("spawn", 1, signal.SIGKILL)]
    parents = []
    let_write(tmp_path, *(tmp_path / f"log{index}" for index in range(len(cases))))
    try:
        for index, (method, ranks, _) in enumerate(cases):
            (temp := tmp_path / f"temp{index}").mkdir()
            source = (
                "import os, subprocess, time\n"
                "subprocess.Popen(['sleep', '99'], start_new_session=True)\n"
                + tell(tmp_path / f"log{index}")
                + "if os.environ.get('RANK') == '1': os.setsid(), time.sleep(99)\n"
                + "sum(range(10**15))\n"
            )
            script = write_script(source, f"train{index}.py")
            command = [sys.executable, "-c", PARENT, script, str(ranks)]
            environment = os.environ | {"TMPDIR": str(temp), "BUGLAB_START_METHOD": method}
            parents.append(psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL))
        for index, (parent, (_, ranks, number)) in enumerate(zip(parents, cases, strict=True)):
            log = tmp_path / f"log{index}"
            eventually(lambda log=log, ranks=ranks: len(told(log)) == ranks)
            family = [process.pid for process in parent.children(recursive=True)]
            assert set(told(log)) <= set(family) and list(tmp_path.glob(f"temp{index}/buglab-*"))
            parent.send_signal(number)
            parent.wait(60)
            eventually(lambda family=family: all(map(is_gone, family)), 30)
            assert not list(tmp_path.glob(f"temp{index}/buglab-*"))
    finally:
        for parent in parents:
            if parent.poll() is None:
                parent.kill()
                parent.wait()


def test_leaving_while_torch_is_being_imported_leaves_nothing(write_script, tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temp))
    with LocalRunner(1) as runner:
        future = runner.submit(Job(script_target(write_script("pass\n"))))
        eventually(lambda: list(temp.glob("*/*/job")))
    assert future.exception() is not None
    assert not list(temp.glob("buglab-*"))
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(temp) in str(p.info["cmdline"])]


def test_a_job_whose_server_is_killed_runs_again_on_a_new_one(runner, write_script, tmp_path):
    let_write(tmp_path, log := tmp_path / "log")
    source = (
        "import os, time\n" + tell(log) + f"time.sleep(99 * (len(open('{log}').readlines()) < 2))"
    )
    future = runner.submit(Job(script_target(write_script(source))))
    (worker,) = eventually(lambda: told(log))
    psutil.Process(worker).parent().kill()
    assert future.result().outcome.status == "finished"
    assert len(told(log)) == 2 and is_gone(worker)


def test_a_spawned_worker_gives_the_trace_of_a_forked_one(runner, write_script, monkeypatch):
    source = """
import warnings
warnings.warn("odd")
print({"a", "b", "c"}, sys.path[0])
for batch in torch.utils.data.DataLoader(torch.randn(16, 4), 8, shuffle=True, num_workers=1):
    print(step(batch), file=open("log.txt", "a"))
torch.save(model.state_dict(), "best.pt")
step(torch.ones(3))
"""
    job = Job(script_target(write_script(SETUP + source)), seed=2)
    monkeypatch.setenv("BUGLAB_START_METHOD", "spawn")
    with LocalRunner(1) as spawning:
        spawned, forked = spawning.submit(job), runner.run(job)
        assert without_measurements(spawned.result()) == without_measurements(forked)
    assert (forked.steps, forked.outcome.status) == (2, "raised")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_broken_torch_is_no_verdict_on_the_script(write_script, monkeypatch, method):
    broken = write_script("raise ImportError('libtorch is missing')\n", "lib/torch.py")
    monkeypatch.setenv("PYTHONPATH", str(broken.parent))
    monkeypatch.setenv("BUGLAB_START_METHOD", method)
    with LocalRunner(1) as runner, pytest.raises(CannotJudge, match="libtorch is missing"):
        runner.run(Job(script_target(write_script("pass\n"))))


def test_an_unknown_start_method_is_refused(monkeypatch):
    monkeypatch.setenv("BUGLAB_START_METHOD", "thread")
    with pytest.raises(UsageError, match="fork or spawn"):
        LocalRunner()


def test_a_cuda_job_with_no_gpu_is_refused_with_the_reason(runner, trace_of):
    if runner.gpus().found:
        pytest.skip("this machine has a GPU")
    with pytest.raises(UsageError) as refusal:
        trace_of("pass\n", device="cuda")
    assert str(refusal.value) == runner.gpus().why_none != ""


def test_a_job_may_take_the_memory_that_the_others_leave(write_script):
    scheduler, job = Scheduler(workers=4, memory=4000), Job(script_target(write_script("pass")))
    with scheduler.turn(job, []) as small:
        with scheduler.turn(job, []) as large:
            assert scheduler.memory_limit(small, 100) == 4000
            assert scheduler.memory_limit(large, 4000) == 3900
            assert scheduler.memory_limit(small, 100) == 1000
        assert scheduler.memory_limit(small, 100) == 4000


def test_the_status_log_keeps_every_entry_of_writers_that_overlap(tmp_path):
    source = """
import sys
from buglab.execution.status import Status, Topic
for number in range(300):
    Status(sys.argv[1]).add(Topic.NOTE, [sys.argv[2], number, "\\n\\udcff" * number])
"""
    status = Status(tmp_path)
    writers = [subprocess.Popen([sys.executable, "-c", source, tmp_path, name]) for name in "abc"]
    while any(writer.poll() is None for writer in writers):
        status.values(Topic.NOTE)
    expected = [[name, number, "\n\udcff" * number] for name in "abc" for number in range(300)]
    assert sorted(status.values(Topic.NOTE)) == expected
    assert not status.is_aborted()
