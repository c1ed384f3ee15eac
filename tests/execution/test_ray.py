"""Real Ray, on this machine's loopback only."""

import ipaddress
import os
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from execution.jobs import SETUP, eventually, is_gone, let_write, tell, told, without_measurements
from repositories import commit_all

from buglab.errors import CannotJudge, UsageError
from buglab.execution import processes
from buglab.execution.cluster.ray_runner import RayRunner, local_only
from buglab.execution.job import Job
from buglab.execution.target import script_target

TRAIN = """
from engine import step, sys
print(__file__, open(sys.argv[1]).read(), open("data/rows.txt").read(), step(), step())
open("metrics.txt", "w").write(__file__)
"""


def ray_worker_above(pid):
    return next(p for p in psutil.Process(pid).parents() if p.cmdline()[0].startswith("ray::"))


class TestALocalInstance:
    @pytest.fixture(scope="class")
    @classmethod
    def on_ray(cls):
        with RayRunner(None, 1) as runner:
            yield runner
            (raylet,) = (p for p in psutil.Process().children() if p.name() == "raylet")
            family = [process.pid for process in raylet.children(recursive=True)]
            scratch = {cmdline(p)[-1] for p in family if "execution.server" in str(cmdline(p))}
        eventually(lambda: all(map(is_gone, family)), 30)
        assert not any(Path(folder).exists() for folder in scratch)

    def test_an_ignored_file_is_shipped_only_if_it_is_listed(
        self, on_ray, write_script, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(on_ray, "_ships", True)
        write_script("*.txt\n", "p/.gitignore")
        write_script('[tool.buglab]\nship = ["rows.txt"]\n', "p/pyproject.toml")
        write_script("1 2 3", "p/rows.txt")
        write_script("secret", "p/key.txt")
        monkeypatch.chdir(tmp_path / "p")
        commit_all()
        script = write_script("print(open('rows.txt').read())\nopen('key.txt')", "p/train.py")
        trace = on_ray.run(Job(script_target(script)))
        assert "1 2 3" in trace.output and trace.outcome.error == "FileNotFoundError"
        assert "not copied to Ray: key.txt; " in trace.outcome.traceback

    def test_a_project_that_the_worker_cannot_see_gives_the_local_traces(
        self, on_ray, runner, write_script, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(on_ray, "_ships", True)  # as to a cluster
        project = write_script("", "mon projet/pyproject.toml").parent
        write_script(SETUP, "mon projet/src/engine.py")
        rows = write_script("1 2 3", "mon projet/data/rows.txt")
        monkeypatch.chdir(project)
        monkeypatch.setenv("PYTHONPATH", "src")
        target = script_target(write_script(TRAIN, "mon projet/tools/train.py"), [str(rows)])
        mutant = {"src/engine.py": SETUP.replace("optimizer.zero_grad()", "pass").encode()}
        broken = {"src/engine.py": SETUP.replace("(8, 4)", "(8, 3)").encode()}
        reading = {"tools/train.py": b"from engine import step\nprint(__file__, step(), step())"}
        jobs = [
            Job(target),
            Job(target, files=mutant, witnesses=(("src/engine.py", 5),), seed=1),
            Job(target, files=broken, device="cpu"),
            # More ranks than the node has CPUs.
            Job(target, files=reading, nproc=2),
        ]
        expected = [without_measurements(runner.run(job)) for job in jobs]
        assert [trace.steps for trace in expected] == [2, 2, 0, 2]
        futures = [on_ray.submit(job) for job in jobs]
        project.rename(tmp_path / "gone")
        assert [without_measurements(future.result()) for future in futures] == expected

    def test_a_project_is_used_where_it_is_and_stays_unchanged(self, on_ray, write_script):
        os.truncate(data := write_script("", "project/.data/rows"), 2**30)  # too large to ship
        source = f"import os\nprint(os.path.getsize({str(data)!r}))\nos.remove(__file__)\n"
        script = write_script(source, "project/train.py")
        trace = on_ray.run(Job(script_target(script)))
        assert (trace.outcome.status, trace.output) == ("finished", f"{2**30}\n")
        assert script.read_text() == source

    def test_ray_does_not_upload_the_working_directory_under_uv(self, on_ray):
        from ray._private import ray_constants

        assert ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV is False

    def test_a_crash_is_not_retried_and_torch_stays_imported(self, on_ray, write_script, tmp_path):
        let_write(tmp_path / "project", log := tmp_path / "log")
        source = "import ctypes, os\n" + tell(log, "os.getppid()") + "ctypes.string_at(0)\n"
        job = Job(script_target(write_script(source, "project/train.py")))
        assert [on_ray.run(job).outcome.message for _ in range(2)] == ["was killed by SIGSEGV"] * 2
        first_server, second_server = told(log)
        assert first_server == second_server

    def test_a_job_whose_worker_is_killed_runs_again(self, on_ray, runner, write_script, tmp_path):
        let_write(tmp_path / "project", log := tmp_path / "log")
        pause = f"time.sleep(99 * (len(open('{log}').readlines()) == 1))\n"
        source = SETUP + "step()\n" + tell(log) + pause + "print(step())\n"
        job = Job(script_target(write_script(source, "project/train.py")))
        future = on_ray.submit(job)
        (first,) = eventually(lambda: told(log))
        ray_worker_above(first).kill()
        trace = future.result()
        assert len(told(log)) == 2 and is_gone(first)
        assert without_measurements(trace) == without_measurements(runner.run(job))

    def test_it_is_on_loopback_with_no_dashboard(self, on_ray):
        family = psutil.Process().children(recursive=True)
        ours = [p for p in family if "buglab-" in str(cmdline(p.pid))]
        assert not [p for p in ours if any(a.endswith("dashboard.py") for a in cmdline(p.pid)[:3])]
        sockets = [socket for process in ours for socket in process.net_connections()]
        hosts = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
        assert hosts
        assert all(ipaddress.ip_address(h.removeprefix("::ffff:")).is_loopback for h in hosts)

    def test_a_cuda_job_with_no_gpu_is_refused(self, on_ray, write_script):
        if on_ray.gpus().found:
            pytest.skip("this machine has a GPU")
        with pytest.raises(UsageError, match="no CUDA device"):
            on_ray.run(Job(script_target(write_script("pass\n")), device="cuda"))


def cmdline(pid):
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


STARVED_ONCE = """
if len(open({log!r}).readlines()) == 1:
    raise MemoryError
while open({log!r}).read():
    time.sleep(0.05)
"""


def assert_a_starved_job_runs_again_with_the_node_to_itself(on_ray, write_script, tmp_path):
    import ray

    let_write(tmp_path / "project", log := tmp_path / "log")
    source = "import os, time\n" + tell(log) + STARVED_ONCE.format(log=str(log))
    future = on_ray.submit(Job(script_target(write_script(source, "project/train.py"))))
    eventually(lambda: len(told(log)) == 2)
    eventually(lambda: ray.available_resources().get("CPU") == 1)  # the other node's
    log.write_text("")
    assert future.result().outcome.status == "finished"


@pytest.mark.slow
def test_a_cluster_uses_one_kind_of_node_even_when_that_kind_is_lost(
    write_script, monkeypatch, tmp_path
):
    job = Job(script_target(write_script("import os\nprint(os.getenv('ATEN_CPU_CAPABILITY'))\n")))
    small = {"object_store_memory": 100 * 2**20, "include_dashboard": False}
    with local_only(), tempfile.TemporaryDirectory(dir="/tmp") as folder:
        from ray.cluster_utils import Cluster

        monkeypatch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(num_cpus=1, **small)
            # Without vector instructions, torch really does round differently.
            other = cluster.add_node(
                num_cpus=2, env_vars={"ATEN_CPU_CAPABILITY": "default"}, **small
            )
            with RayRunner(cluster.address, None) as on_ray:
                assert (on_ray.workers, on_ray.run(job).output) == (2, "default\n")
                copies = Path(tempfile.gettempdir(), f"buglab-ray-{on_ray._run_name}")
                assert copies.is_dir()
                assert_a_starved_job_runs_again_with_the_node_to_itself(
                    on_ray, write_script, tmp_path
                )
                cluster.remove_node(other)
                with pytest.raises(CannotJudge, match="lost every node of the kind"):
                    on_ray.run(job)
            processes.remove_folder(copies)
        finally:
            cluster.shutdown()


@pytest.mark.slow
def test_a_wrong_address_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        for address, cause in ((closed, "refused"), ("train.py", "not a Ray address")):
            with pytest.raises(UsageError, match=cause), RayRunner(address, None):
                pass


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"\.\[ray\]"):
        RayRunner(None, None)


def test_a_ray_too_old_for_a_token_starts_no_local_instance(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.51.1")
    with pytest.raises(UsageError, match=r"Ray 2\.52"), local_only():
        pass
